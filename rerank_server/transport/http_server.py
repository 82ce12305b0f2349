"""The HTTP server, on a thread beside gRPC's."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from urllib.parse import urlsplit

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from rerank_server.core.server_settings import ServerConfig, is_loopback, join_address
from rerank_server.transport.access import NO_TOKEN, bind, has_token, tls_context
from rerank_server.transport.failures import AccessError, Failure
from rerank_server.transport.http_json import json_response, json_route
from rerank_server.transport.http_rerank import rerank_routes
from rerank_server.transport.http_score import score_route
from rerank_server.transport.service import DRAIN_SECONDS, Service
from rerank_server.transport.telemetry import Counts, Exposition

READY = "/ready"
MAX_CONNECTIONS = 1024


def _app(service: Service, all_counts: Callable[[], Mapping[int, Counts]]) -> ASGIApp:
    async def ready(_: Request) -> Response:
        return json_response({"ready": True})

    def metrics(_: Request) -> Response:
        return Response(generate_latest(Exposition(all_counts())), media_type=CONTENT_TYPE_LATEST)

    routes = [
        Route(READY, ready),
        Route("/metrics", metrics),
        *rerank_routes(service),
        score_route(service),
        json_route(service, "/v1/events", lambda body: {"n_stored": service.store_events(body)}),
    ]
    return guarded(Starlette(routes=routes), service.settings, [READY], partial(service.fail, "http"))


def guarded(
    app: ASGIApp, settings: ServerConfig, public: Collection[str], fail: Callable[[Exception], Failure]
) -> ASGIApp:
    """Put all but the `public` paths behind the server's access rules."""

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        objection = None if scope["path"] in public else _objection(settings, Headers(scope=scope))
        await (json_response(fail(AccessError(objection))) if objection else app)(scope, receive, send)

    return guard


def _objection(settings: ServerConfig, headers: Headers) -> str | None:
    """Without a token, any page open in a browser on this machine could call a loopback port."""
    if settings.token:
        return None if has_token(settings, headers.get("authorization", "")) else NO_TOKEN
    host = headers.get("host", "localhost")
    if "origin" in headers and headers["origin"].partition("//")[2] != host:
        return "A page of another site may not call this server. Send its requests through your application."
    try:
        is_local = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        is_local = False
    if not (is_local or settings.checks_callers):
        return "Call this server as localhost or 127.0.0.1, or set server.token to use another name."
    return None


def http_listening(
    service: Service, all_counts: Callable[[], Mapping[int, Counts]]
) -> AbstractContextManager[str]:
    return listening(_app(service, all_counts), service.settings, "--http-port")


@contextmanager
def listening(app: ASGIApp, settings: ServerConfig, port_flag: str) -> Iterator[str]:
    """Serve, and yield the URL. Leaving drains the requests."""
    tls = settings.tls
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        limit_concurrency=MAX_CONNECTIONS,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    config.load()
    config.ssl = tls_context(tls) if tls else None
    with bind(settings.host, settings.http_port or 0, port_flag, shared=settings.workers > 1) as bound:
        bound.listen(config.backlog)
        url = f"{'https' if tls else 'http'}://{join_address(settings.host, bound.getsockname()[1])}"
        server = uvicorn.Server(config)
        (thread := threading.Thread(target=server.run, args=([bound.dup()],), name="http")).start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()
