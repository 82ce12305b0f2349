"""What an experiment keeps, and what it asks of the place that keeps it."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, Protocol, TypeVar

import msgspec

from rerank_server.core.errors import RerankError
from rerank_server.core.events import Event

# Of every record and snapshot. A store refuses what a later release wrote.
FORMAT_VERSION = 1
FOREVER_MS = 2**62

Kind = Literal["impressions", "events", "losses"]
T = TypeVar("T")


class StoreError(RerankError):
    """The event store cannot be used just now."""


class Impression(msgspec.Struct, omit_defaults=True, gc=False):
    """One page of results, as the user saw it.

    Attributes:
        user: A keyed hash of the user's id, or of the query id if the search is `anonymous`.
        key: A keyed hash of user and query, by which a later page finds its first.
        page_of: On a later page, the first one's query id.
        left_out: The request chose its own model, arm or weights.
        weights: As `spell_weights` gives them.
        probability: The chance that these weights had.
        context: The signals that the arm's policy read.
        shown: Document ids, from rank `offset` on.
        teams: For each of them, the interleaved arm that picked it: a, b, or - for both.
        ild: Intra-list distance.
        fallback: Why the user saw the engine's order.
    """

    query_id: str
    time_ms: int
    user: int
    key: int
    query: str
    anonymous: bool = False
    page_of: str = ""
    left_out: bool = False
    experiment: str = ""
    phase: int = 0
    arm: str = ""
    model: str = ""
    model_version: str = ""
    weights: str = ""
    probability: float = 1.0
    context: dict[str, str] | None = None
    offset: int = 0
    shown: list[str] | None = None
    teams: str = ""
    ild: float | None = None
    latency_us: int = 0
    fallback: str = ""


class Loss(msgspec.Struct):
    """Searches that a server or a node had no room to keep."""

    time_ms: int
    n_searches: int


class Batch(NamedTuple):
    """Records as JSON Lines."""

    stored_ms: int
    lines: bytes


class Snapshot(NamedTuple):
    """Revision 0 stands for none."""

    revision: int = 0
    content: bytes = b""

    def decoded(self, schema: type[T]) -> T | None:
        return msgspec.json.decode(self.content, type=schema) if self.revision else None


class EventStore(Protocol):
    """Shared by threads and processes. A write is durable on return, and a failure is a `StoreError`."""

    def secret(self) -> bytes:
        """Return the key that hides users' ids. All writers get the same one, and the records lack it."""

    def add_impressions(self, impressions: Sequence[Impression]) -> None: ...

    def add_events(self, events: Sequence[Event]) -> None: ...

    def add_loss(self, loss: Loss) -> None: ...

    def first_page(self, key: int) -> Impression | None:
        """Return the latest first page with this `key`, or with this `user` if it is anonymous.

        Fallbacks and left-out searches do not count. After an hour it may no longer be found.
        """

    def read(self, kind: Kind, after_ms: int = -1, until_ms: int = FOREVER_MS) -> Iterator[Batch]:
        """Yield what was stored after one time and up to another, oldest first."""

    def settled_ms(self) -> int:
        """Return a recent time up to which `read` will never find anything new."""

    def snapshot(self, name: str) -> Snapshot: ...

    def publish(self, name: str, content: bytes, replacing: int) -> bool:
        """Store the next revision, unless another writer has already replaced that one."""

    def expire(self, before_ms: int) -> None: ...

    def close(self) -> None: ...
