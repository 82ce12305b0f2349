"""The gRPC service, with health checks and reflection."""

import logging
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from rerank_server.api.v1 import rerank_pb2, rerank_pb2_grpc
from rerank_server.core.errors import FeatureMismatchError, RerankError, UnknownModelError
from rerank_server.core.wire import MAX_MESSAGE_BYTES, decode_request, encode_ranking
from rerank_server.reranker import Reranker

SERVICE = rerank_pb2.DESCRIPTOR.services_by_name["RerankService"].full_name
DRAIN_SECONDS = 5
# Error text travels as metadata, and too much of that turns into another error.
MAX_ERROR_CHARACTERS = 1000

_STATUS = {
    UnknownModelError: grpc.StatusCode.NOT_FOUND,
    FeatureMismatchError: grpc.StatusCode.FAILED_PRECONDITION,
}
_log = logging.getLogger(__name__)


class _Service(rerank_pb2_grpc.RerankServiceServicer):
    def __init__(self, reranker: Reranker) -> None:
        self._reranker = reranker

    def Rerank(
        self, request: rerank_pb2.RerankRequest, context: grpc.ServicerContext
    ) -> rerank_pb2.RerankResponse:
        try:
            return encode_ranking(self._reranker.rank(decode_request(request)))
        except RerankError as error:
            context.abort(
                _STATUS.get(type(error), grpc.StatusCode.INVALID_ARGUMENT), str(error)[:MAX_ERROR_CHARACTERS]
            )
        except Exception:
            _log.exception("A request failed")
            context.abort(grpc.StatusCode.INTERNAL, "The server failed. Its log has the cause.")


@contextmanager
def serving(reranker: Reranker, *, host: str = "127.0.0.1", port: int = 0, threads: int = 4) -> Iterator[str]:
    """Warm up, serve, and yield the address as host:port. Port 0 takes a free one. Leaving drains calls."""
    options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)]
    with ThreadPoolExecutor(threads, thread_name_prefix="rerank") as pool:
        server, checks = grpc.server(pool, options=options), health.HealthServicer()
        rerank_pb2_grpc.add_RerankServiceServicer_to_server(_Service(reranker), server)
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        _check_free(host, port)
        reranker.warm_up()
        name = f"[{host}]" if ":" in host else host
        try:
            address = f"{name}:{server.add_insecure_port(f'{name}:{port}')}"
        except RuntimeError as error:
            raise RerankError(f"Cannot listen on {name}:{port}. Choose another with --grpc-port.") from error
        server.start()
        try:
            yield address
        finally:
            checks.enter_graceful_shutdown()
            server.stop(DRAIN_SECONDS).wait()


def _check_free(host: str, port: int) -> None:
    """gRPC would log its own lines and not say why it failed."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise RerankError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another with --host or --grpc-port."
        ) from error
