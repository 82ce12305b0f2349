"""Calls a rerank server over gRPC. Importing it does not load numba."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

import grpc

from rerank_server.api.v1.rerank_pb2 import ReloadRequest, SendEventsRequest
from rerank_server.api.v1.rerank_pb2_grpc import AdminServiceStub, EventServiceStub, RerankServiceStub
from rerank_server.core.document_fields import to_json
from rerank_server.core.documents import build_request
from rerank_server.core.errors import FeatureMismatchError, RerankError, UnknownModelError
from rerank_server.core.limits import MAX_MESSAGE_BYTES, PING_EVERY_MS
from rerank_server.core.request import Ranking, RankRequest
from rerank_server.core.wire import decode_ranking, encode_request

_REFUSALS = {
    grpc.StatusCode.INVALID_ARGUMENT: RerankError,
    grpc.StatusCode.NOT_FOUND: UnknownModelError,
    grpc.StatusCode.FAILED_PRECONDITION: FeatureMismatchError,
}
File = str | os.PathLike[str]


class NoAnswerError(RerankError):
    """The call did not reach a server that could answer it. The same call may work later."""


class _Connection:
    """Close it, or use it in a `with` block.

    Args:
        token: The server's `server.token`.
        tls: True to trust the usual public authorities, or a file of the ones to trust.
        client_cert: The files of a certificate and its key, for mutual TLS.
    """

    _api: ClassVar[Any]

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        timeout_ms: float = 5000,
        token: str | None = None,
        tls: bool | File = False,
        client_cert: tuple[File, File] | None = None,
    ) -> None:
        self.address, self.timeout_ms = address, timeout_ms
        if token and not (token.isascii() and token.isprintable()):  # gRPC's own complaint would quote it
            raise RerankError("The token holds a line break or a character outside ASCII.")
        self._metadata = (("authorization", f"Bearer {token}"),) if token else None
        options = {
            "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
            "grpc.max_reconnect_backoff_ms": 1000,  # the default grows to two minutes
            "grpc.use_local_subchannel_pool": 1,  # or a new client would inherit another's backoff
            "grpc.enable_http_proxy": 0,  # a proxy for the web cannot reach a server on this network
            # Without pings, a connection whose other end has vanished would be used for many minutes.
            "grpc.keepalive_time_ms": PING_EVERY_MS,
            "grpc.keepalive_timeout_ms": PING_EVERY_MS,
            "grpc.http2.ping_timeout_ms": PING_EVERY_MS,
            "grpc.http2.max_pings_without_data": 0,
        }
        if tls or client_cert:
            cert, key = client_cert or (None, None)
            credentials = grpc.ssl_channel_credentials(*map(_read, (tls, key, cert)))
            self._channel = self._api.secure_channel(address, credentials, list(options.items()))
        else:
            self._channel = self._api.insecure_channel(address, list(options.items()))
        self._stub, self._events = RerankServiceStub(self._channel), EventServiceStub(self._channel)

    @contextmanager
    def _calling(self, method: Callable[..., Any], message: Any) -> Iterator[Any]:
        """Yield the call's result, and word its failure."""
        try:
            yield method(message, timeout=self.timeout_ms / 1000, metadata=self._metadata)
        except grpc.RpcError as error:
            if refusal := _REFUSALS.get(error.code()):
                raise refusal(error.details()) from None
            raise NoAnswerError(
                f"The rerank server at {self.address} gave {error.code().name}: {error.details()}"
            ) from error


class Client(_Connection):
    """One connection, safe to share between threads."""

    _api: ClassVar[Any] = grpc

    def rerank(
        self, query: str, documents: Sequence[Mapping[str, Any]] | None = None, **options: Any
    ) -> Ranking:
        """The same call as `Reranker.rerank`."""
        return self.rank(build_request(query, documents, **options))

    def rank(self, request: RankRequest) -> Ranking:
        with self._calling(self._stub.Rerank, encode_request(request)) as reply:
            return decode_ranking(reply, request.ids)

    def send_events(self, events: Sequence[Mapping[str, Any]]) -> None:
        """The same call as `Reranker.send_events`."""
        with self._calling(self._events.SendEvents, SendEventsRequest(events_json=to_json(events))):
            pass

    def reload(self) -> dict[str, str]:
        """Have the server load its config and models again, and return the models' versions."""
        with self._calling(AdminServiceStub(self._channel).Reload, ReloadRequest()) as reply:
            return dict(reply.model_versions)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """`Client` for asyncio. Make it on the event loop that uses it."""

    _api: ClassVar[Any] = grpc.aio

    async def rerank(
        self, query: str, documents: Sequence[Mapping[str, Any]] | None = None, **options: Any
    ) -> Ranking:
        request = build_request(query, documents, **options)
        with self._calling(self._stub.Rerank, encode_request(request)) as call:
            return decode_ranking(await call, request.ids)

    async def send_events(self, events: Sequence[Mapping[str, Any]]) -> None:
        with self._calling(self._events.SendEvents, SendEventsRequest(events_json=to_json(events))) as call:
            await call

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _read(path: File | bool | None) -> bytes | None:
    try:
        return None if path is None or isinstance(path, bool) else Path(path).read_bytes()
    except OSError as error:
        raise RerankError(f"{path}: cannot read it for TLS: {error.strerror}.") from error
