"""How each kind of failure is told to a caller."""

from typing import NamedTuple

from grpc import StatusCode

from rerank_server.core.errors import DeadlineError, FeatureMismatchError, RerankError, UnknownModelError
from rerank_server.core.limits import TooLargeError
from rerank_server.experiments.store import StoreError
from rerank_server.transport.admission import OverloadedError

# gRPC sends error text as metadata, and too much of that turns into another error.
MAX_ERROR_CHARACTERS = 1000


class AccessError(RerankError):
    """The caller may not use this server."""


class Failure(NamedTuple):
    reason: str
    grpc_status: StatusCode
    http_status: int
    message: str = "The server failed. Its log has the cause."


_KINDS = {
    UnknownModelError: Failure("unknown_model", StatusCode.NOT_FOUND, 404),
    FeatureMismatchError: Failure("feature_mismatch", StatusCode.FAILED_PRECONDITION, 422),
    OverloadedError: Failure("overloaded", StatusCode.RESOURCE_EXHAUSTED, 429),
    DeadlineError: Failure("expired", StatusCode.DEADLINE_EXCEEDED, 504),
    AccessError: Failure("unauthenticated", StatusCode.UNAUTHENTICATED, 401),
    TooLargeError: Failure("too_large", StatusCode.INVALID_ARGUMENT, 413),
    StoreError: Failure("store_unavailable", StatusCode.UNAVAILABLE, 503),
    RerankError: Failure("bad_request", StatusCode.INVALID_ARGUMENT, 400),
}
INTERNAL = Failure("internal", StatusCode.INTERNAL, 500)


def failure_of(error: Exception) -> Failure:
    """The text of an unforeseen error stays on the server."""
    for kind, failure in _KINDS.items():
        if isinstance(error, kind):
            return failure._replace(message=str(error)[:MAX_ERROR_CHARACTERS])
    return INTERNAL
