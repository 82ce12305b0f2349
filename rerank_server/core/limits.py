"""How much one request may hold. Each limit lies far above real use."""

from rerank_server.core.errors import RerankError

MAX_MESSAGE_BYTES, MAX_BODY_BYTES = 64 * 2**20, 16 * 2**20
MAX_CANDIDATES = MAX_FEATURES = MAX_FIELDS = 10_000
# A value takes two bytes on the wire, and up to a hundred once it is parsed.
MAX_VALUES = 1_000_000
MAX_JSON_DEPTH = 64
MAX_QUERY_CHARACTERS = 100_000
MAX_NAME_CHARACTERS = 1000
MAX_CONTEXT_KEYS = 1000
# A client may ask this often whether a silent connection still works.
PING_EVERY_MS = 10_000


class TooLargeError(RerankError):
    """A request is past a limit."""


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise TooLargeError(f"The request has {count:,} {what}; the limit is {limit:,}.")
