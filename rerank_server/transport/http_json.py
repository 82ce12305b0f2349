"""JSON endpoints: the limits on a body, and the shape of an error."""

import asyncio
from collections.abc import Callable
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from rerank_server.core.errors import RerankError
from rerank_server.core.limits import MAX_BODY_BYTES, TooLargeError
from rerank_server.transport.admission import BUSY, OverloadedError
from rerank_server.transport.failures import Failure
from rerank_server.transport.service import Service

UPLOAD_SECONDS = 30


def json_route(service: Service, path: str, handle: Callable[[bytes], Any]) -> Route:
    """Return a POST route. `handle` runs on the service's pool, and returns the reply or a `Failure`."""

    async def endpoint(request: Request) -> Response:
        try:
            reply = await _on_pool(service, handle, await read_body(request))
        except Exception as error:
            reply = service.fail("http", error)
        return json_response(reply)

    return Route(path, endpoint, methods=["POST"])


async def _on_pool(service: Service, handle: Callable[[bytes], Any], body: bytes) -> Any:
    if service.pool.is_full:
        raise OverloadedError(BUSY)
    return await asyncio.wrap_future(service.pool.submit(handle, body))


def json_response(reply: Any) -> Response:
    content, status = (
        ({"message": reply.message}, reply.http_status) if isinstance(reply, Failure) else (reply, 200)
    )
    return Response(msgspec.json.encode(content), status, media_type="application/json")


async def read_body(request: Request) -> bytes:
    chunks, size = [], 0
    too_large = TooLargeError(
        f"A body may hold {MAX_BODY_BYTES // 2**20} MiB. Send fewer or shorter documents."
    )
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for chunk in request.stream():
                if (size := size + len(chunk)) > MAX_BODY_BYTES:
                    raise too_large
                chunks.append(chunk)
    except (TimeoutError, ClientDisconnect):
        raise RerankError(f"The body did not arrive whole within {UPLOAD_SECONDS} seconds.") from None
    return b"".join(chunks)
