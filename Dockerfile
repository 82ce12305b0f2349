# The rerank server, without torch. It runs without root, and on a read-only file system.
ARG PYTHON_IMAGE=docker.io/library/python:3.11-slim

FROM ${PYTHON_IMAGE} AS build
WORKDIR /source
COPY . .
RUN python3 -m venv /opt/rerank && /opt/rerank/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM ${PYTHON_IMAGE}
COPY --from=build /opt/rerank /opt/rerank
# A volume here keeps the event log and the compiled kernels. Without one, each start compiles them again.
RUN install -d -o 65532 -g 65532 -m 700 /var/lib/rerank
ENV PATH=/opt/rerank/bin:$PATH NUMBA_CACHE_DIR=/var/lib/rerank/kernels XDG_CACHE_HOME=/var/lib/rerank/cache
USER 65532:65532
# Mount the folder of rerank.yaml here.
WORKDIR /project
EXPOSE 50051 8080
ENTRYPOINT ["rerank"]
# On this address the server refuses to start without RERANK_TOKEN or mutual TLS.
CMD ["serve", "--host", "0.0.0.0", "--http-port", "8080"]
