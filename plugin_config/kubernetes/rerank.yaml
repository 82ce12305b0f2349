# The config of the replicas in replicas.yaml. `rerank deploy` publishes it, with its models.
opensearch:
  url: "${OPENSEARCH_URL}"
  index: products
  username: "${OPENSEARCH_USERNAME}"
  password: "${OPENSEARCH_PASSWORD}"
releases: "${RERANK_RELEASES}"
features:
  price: {field: price}
models:
  ltr: models/ltr
server: {workers: 2}          # as many as a pod has cores
pipeline:
  server_address: [rerank-0.search.svc:50051, rerank-1.search.svc:50051, rerank-2.search.svc:50051]
events:
  store: {index: rerank-log, key: "${RERANK_LOG_KEY}"}
experiment:
  name: first-model
  arms:
    engine: {share: 0.5, model: first_stage}
    ltr: {share: 0.5, model: ltr}
