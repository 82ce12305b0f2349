# One OpenSearch node with the plugin, and a rerank server, to try on one machine. See docs/containers.md.
services:
  rerank:
    build: .
    image: localhost/rerank-server
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    environment:
      RERANK_TOKEN: ${RERANK_TOKEN:?set it to a secret of 16 characters or more}
      OPENSEARCH_URL: http://opensearch:9200
    volumes:
      - ${RERANK_PROJECT:?set it to the folder of rerank.yaml}:/project:ro
      - rerank:/var/lib/rerank
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8080/ready')"]
      interval: 10s
      start_period: 2m
    restart: unless-stopped

  opensearch:
    image: ${OPENSEARCH_IMAGE:-docker.io/opensearchproject/opensearch:3.5.0}
    environment:
      RERANK_TOKEN: ${RERANK_TOKEN}
      RERANK_PIPELINE: ${RERANK_PIPELINE:?set it to the pipeline's name, such as products-rerank}
      OPENSEARCH_JAVA_OPTS: -Xms1g -Xmx1g
    working_dir: /usr/share/opensearch
    # This node asks for no password, so its port is on loopback alone.
    entrypoint:
      - bash
      - -ec
      - |
        rm -rf plugins/opensearch-security
        [ -d plugins/grpc-rerank ] || bin/opensearch-plugin install --batch file:///dist/grpc-rerank-3.5.0.zip
        bin/opensearch-keystore add --stdin --force "grpc_rerank.servers.$$RERANK_PIPELINE.token" <<<"$$RERANK_TOKEN"
        exec bin/opensearch -Ediscovery.type=single-node "$$@"
      - opensearch
    command: [-Ehttp.host=0.0.0.0]
    volumes:
      - ./dist:/dist:ro
      - opensearch:/usr/share/opensearch/data
    ports: ["127.0.0.1:9200:9200"]

volumes:
  rerank:
  opensearch:
