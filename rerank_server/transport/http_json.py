"""JSON endpoints: the limits on a body, and the shape of an error."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from rerank_server.core.errors import RerankError
from rerank_server.transport.admission import BUSY, OverloadedError
from rerank_server.transport.failures import Failure, TooLargeError
from rerank_server.transport.service import Service

MAX_BODY_BYTES, MAX_VALUES, UPLOAD_SECONDS = 16 * 2**20, 1_000_000, 30
T = TypeVar("T")


def json_route(service: Service, path: str, handle: Callable[[bytes], Any]) -> Route:
    """Return a POST route. `handle` runs on the service's pool, and returns the reply or a `Failure`."""

    async def endpoint(request: Request) -> Response:
        try:
            body = await _read(request)
            if service.pool.is_full:
                raise OverloadedError(BUSY)
            reply = await asyncio.wrap_future(service.pool.submit(handle, body))
        except Exception as error:
            reply = service.fail("http", error)
        return json_response(reply)

    return Route(path, endpoint, methods=["POST"])


def json_response(reply: Any) -> Response:
    content, status = (
        ({"message": reply.message}, reply.http_status) if isinstance(reply, Failure) else (reply, 200)
    )
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def parse_json(body: bytes, schema: type[T]) -> T:
    # A value takes two bytes here and up to a hundred once parsed, so they are counted first.
    if len(body) > MAX_VALUES and sum(map(body.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise TooLargeError(f"The body holds over {MAX_VALUES:,} values. Send only the fields that are read.")
    try:
        return msgspec.json.decode(body, type=schema)
    except RecursionError:
        raise RerankError("The body is nested too deeply.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RerankError(f"Cannot read the body: {error}.") from None


async def _read(request: Request) -> bytes:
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
