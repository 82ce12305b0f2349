"""The gRPC server, with health checks and reflection."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from rerank_server.api.v1 import rerank_pb2
from rerank_server.core.errors import RerankError
from rerank_server.core.limits import MAX_MESSAGE_BYTES, PING_EVERY_MS
from rerank_server.core.server_settings import ServerConfig, join_address
from rerank_server.reranker import Reranker
from rerank_server.transport.access import NO_TOKEN, bind, check_exposure, has_token
from rerank_server.transport.admission import BUSY, OverloadedError
from rerank_server.transport.failures import AccessError
from rerank_server.transport.grpc_services import Reload, add_services
from rerank_server.transport.service import DRAIN_SECONDS, Service

SERVICE = rerank_pb2.DESCRIPTOR.services_by_name["RerankService"].full_name
_HEALTH = f"/{health.SERVICE_NAME}/"


class _Door(grpc.ServerInterceptor):
    """Turns a call away before its message is read, and before it can join the queue."""

    def __init__(self, service: Service, side_pool: ThreadPoolExecutor) -> None:
        self._service = service
        self._unknown = _refusal(service, AccessError(NO_TOKEN), side_pool)
        self._busy = _refusal(service, OverloadedError(BUSY), side_pool)

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        settings = self._service.settings
        if not details.method.startswith(_HEALTH):
            if settings.token and not has_token(
                settings, dict(details.invocation_metadata).get("authorization", "")
            ):
                return self._unknown
            if self._service.pool.is_full:
                return self._busy
        return continuation(details)


def _refusal(service: Service, error: RerankError, pool: ThreadPoolExecutor) -> Any:
    def refuse(_: object, context: grpc.ServicerContext) -> None:
        failure = service.fail("grpc", error)
        context.abort(failure.grpc_status, failure.message)

    refuse.experimental_thread_pool = pool  # type: ignore[attr-defined]
    return grpc.stream_unary_rpc_method_handler(refuse)  # which, unlike a unary one, waits for no message


class _Health(health.HealthServicer):
    """Answers on a thread of its own, however long the queue of requests is."""

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        super().__init__(experimental_thread_pool=pool)

        def check(request: object, context: grpc.ServicerContext) -> object:
            return health.HealthServicer.Check(self, request, context)

        check.experimental_thread_pool = pool  # type: ignore[attr-defined]
        self.Check = check


@contextmanager
def grpc_listening(service: Service, reload: Reload | None = None) -> Iterator[str]:
    """Serve, and yield the address as host:port. Leaving drains the calls."""
    settings = service.settings
    backlog = max(settings.threads + settings.queue, 256)
    options = {
        "grpc.so_reuseport": int(settings.workers > 1),
        "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
        "grpc.http2.min_ping_interval_without_data_ms": PING_EVERY_MS // 2,
        # gRPC's core holds back its own refusals, as of a message that is too large, by up to a second.
        "grpc.http.tarpit_min_duration_ms": 1,
        "grpc.http.tarpit_max_duration_ms": 10,
        # If calls come faster than Python can even refuse them, gRPC's core cancels those past this backlog.
        "grpc.server.max_pending_requests": backlog,
        "grpc.server.max_pending_requests_hard_limit": 2 * backlog,
    }
    with ThreadPoolExecutor(1) as refusals, ThreadPoolExecutor(1) as health_pool:
        server = grpc.server(
            service.pool, interceptors=[_Door(service, refusals)], options=[*options.items()]
        )
        health_pb2_grpc.add_HealthServicer_to_server(checks := _Health(health_pool), server)
        checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        names = [*add_services(server, service, reload), health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, server)
        address = join_address(settings.host, _open_port(server, settings))
        server.start()
        try:
            yield address
        finally:
            checks.enter_graceful_shutdown()
            server.stop(DRAIN_SECONDS).wait()


def _open_port(server: grpc.Server, settings: ServerConfig) -> int:
    # gRPC would log its own lines, and not say why it failed.
    bind(settings.host, settings.grpc_port, "--grpc-port", shared=settings.workers > 1).close()
    address = join_address(settings.host, settings.grpc_port)
    try:
        if not (tls := settings.tls):
            return server.add_insecure_port(address)
        pair = (tls.key.read_bytes(), tls.cert.read_bytes())
        client_ca = tls.client_ca.read_bytes() if tls.client_ca else None
        return server.add_secure_port(
            address, grpc.ssl_server_credentials([pair], client_ca, bool(client_ca))
        )
    except RuntimeError as error:
        raise RerankError(f"Cannot listen on {address}. Choose another with --grpc-port.") from error


@contextmanager
def serving(reranker: Reranker, *, port: int = 0, **settings: Any) -> Iterator[str]:
    """Serve over gRPC from this process, with the given `server` settings. Port 0 takes a free one."""
    check_exposure(server_settings := ServerConfig(grpc_port=port, **settings))
    reranker.warm_up()
    service = Service(reranker, server_settings)
    with service.pool, grpc_listening(service) as address:
        yield address
