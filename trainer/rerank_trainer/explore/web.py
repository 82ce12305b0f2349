"""The page for trying queries. Its files are public, and its data is behind the server's access rules."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from rerank_server.core.errors import RerankError
from rerank_server.core.server_settings import ServerConfig
from rerank_server.transport.failures import failure_of
from rerank_server.transport.http_json import json_response, read_body
from rerank_server.transport.http_server import guarded
from rerank_server.transport.screening import parse_json
from rerank_trainer.experiments.analysis import analyse
from rerank_trainer.experiments.page import render_page
from rerank_trainer.explore.comparing import Comparer

_HERE = Path(__file__).parent
_FILES = {
    "/": _HERE / "static" / "page.html",
    "/page.js": _HERE / "static" / "page.js",
    "/page.css": _HERE / "static" / "page.css",
    "/base.css": _HERE.parent / "reports" / "templates" / "report.css",
}
# The report, in its frame, inherits this policy and has styles of its own.
_POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'self' 'unsafe-inline'; "
    "frame-ancestors 'none'"
)


class _Search(msgspec.Struct):
    query: Annotated[str, msgspec.Meta(max_length=1000)]
    context: Annotated[dict[str, str], msgspec.Meta(max_length=100)] = {}
    weights: dict[str, float] = {}


def page_app(comparer: Comparer, settings: ServerConfig, first_query: str = "") -> ASGIApp:
    config = comparer.config

    def setup(_: bytes) -> dict[str, Any]:
        return {
            "index": config.require("opensearch").index,
            "query": first_query,
            "weights": {
                name: (config.weights or {"relevance": 1}).get(name, 0) for name in comparer.objectives
            },
            "experiment": config.experiment and config.experiment.name,
        }

    def search(body: bytes) -> dict[str, Any]:
        asked = parse_json(body, _Search)
        return comparer.compare(
            asked.query, asked.context, asked.weights if any(asked.weights.values()) else None
        )

    async def file(request: Request) -> Response:
        return FileResponse(_FILES[request.url.path], headers={"content-security-policy": _POLICY})

    calls = {"setup": setup, "search": search, "report": lambda _: {"html": render_page(analyse(config))}}
    routes = [*(Route(path, file) for path in _FILES), *(_route(name, call) for name, call in calls.items())]
    return guarded(Starlette(routes=routes), settings, _FILES, failure_of)


def _route(name: str, call: Callable[[bytes], Any]) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            return json_response(await run_in_threadpool(call, await read_body(request)))
        except RerankError as error:
            return json_response(failure_of(error))

    return Route(f"/api/{name}", endpoint, methods=["POST"])
