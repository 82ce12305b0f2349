"""Calls a rerank server over gRPC. Importing it does not load numba."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import grpc

from rerank_server.api.v1.rerank_pb2_grpc import EventServiceStub, RerankServiceStub
from rerank_server.core.documents import build_request
from rerank_server.core.errors import FeatureMismatchError, RerankError, UnknownModelError
from rerank_server.core.events import read_events
from rerank_server.core.request import Ranking, RankRequest
from rerank_server.core.wire import MAX_MESSAGE_BYTES, decode_ranking, encode_events, encode_request

_REFUSALS = {
    grpc.StatusCode.INVALID_ARGUMENT: RerankError,
    grpc.StatusCode.NOT_FOUND: UnknownModelError,
    grpc.StatusCode.FAILED_PRECONDITION: FeatureMismatchError,
}


class Client:
    """One connection, safe to share between threads. Close it, or use it in a `with` block."""

    def __init__(self, address: str = "127.0.0.1:50051", *, timeout_ms: float = 5000) -> None:
        self.address, self.timeout_ms = address, timeout_ms
        options = {
            "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
            "grpc.max_reconnect_backoff_ms": 1000,  # the default grows to two minutes
            "grpc.use_local_subchannel_pool": 1,  # or a new client would inherit another's backoff
        }
        self._channel = grpc.insecure_channel(address, options=list(options.items()))
        self._stub, self._events = RerankServiceStub(self._channel), EventServiceStub(self._channel)

    def rerank(
        self, query: str, documents: Sequence[Mapping[str, Any]] | None = None, **options: Any
    ) -> Ranking:
        """The same call as `Reranker.rerank`."""
        return self.rank(build_request(query, documents, **options))

    def rank(self, request: RankRequest) -> Ranking:
        return decode_ranking(self._call(self._stub.Rerank, encode_request(request)), request.ids)

    def send_events(self, events: Sequence[Mapping[str, Any]]) -> None:
        """The same call as `Reranker.send_events`."""
        self._call(self._events.SendEvents, encode_events(read_events(events)))

    def _call(self, method: Callable[..., Any], message: Any) -> Any:
        try:
            return method(message, timeout=self.timeout_ms / 1000)
        except grpc.RpcError as error:
            if refusal := _REFUSALS.get(error.code()):
                raise refusal(error.details()) from None
            raise RerankError(
                f"The rerank server at {self.address} gave {error.code().name}: {error.details()}"
            ) from error

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
