"""What an experiment keeps, and what it asks of the place that keeps it."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, TypeVar

import msgspec

from rerank_server.core.errors import RerankError
from rerank_server.core.events import Event
from rerank_server.core.request import KeptScores
from rerank_server.experiments.chores import Chore

# Of every record and snapshot. A store refuses what a later release wrote.
FORMAT_VERSION = 1
FOREVER_MS, FIRST_PAGE_MS = 2**62, 3_600_000
SECRET_CHARACTERS = 32

Kind = Literal["impressions", "events", "losses"]
T = TypeVar("T")


class StoreError(RerankError):
    """The event store cannot be used just now."""


class UnreachableError(StoreError):
    """The store's cluster is down or too busy, which may pass by itself."""


def new_secret() -> bytes:
    return secrets.token_hex(SECRET_CHARACTERS // 2).encode()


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
        design: That of its phase, in place of a number that the store could not be asked for.
        shortened: A deadline cut a text model or a cascade short.
        scores: Such a model's, for the later pages.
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
    design: str = ""
    shortened: bool = False
    scores: dict[str, KeptScores] | None = None


def first_page_keys(impression: Impression) -> tuple[int, ...]:
    if impression.page_of or impression.left_out or impression.fallback:
        return ()
    return (impression.key, impression.user) if impression.anonymous else (impression.key,)


class Loss(msgspec.Struct):
    """Searches that a server or a node had no room to keep."""

    time_ms: int
    n_searches: int


class Batch(NamedTuple):
    """Records as JSON Lines."""

    stored_ms: int
    lines: bytes


class Only(NamedTuple):
    """The records that a reader needs. A store may leave out the others, and yield these in any order if
    `query_ids` are given. `amendments` are later pages and fallbacks."""

    arm: str = ""
    amendments: bool = False
    query_ids: Iterable[str] | None = None


EVERYTHING = Only()


class Snapshot(NamedTuple):
    """Revision 0 stands for none."""

    revision: int = 0
    content: bytes = b""

    def decoded(self, schema: type[T]) -> T | None:
        return msgspec.json.decode(self.content, type=schema) if self.revision else None


class Replica(NamedTuple):
    """A running server. `n_waiting` counts the writes in its spool, and `settings` has hashes by key."""

    name: str
    sent_until_ms: int
    n_waiting: int
    settings: dict[str, str]


class EventStore(Protocol):
    """Shared by threads and processes. A write is durable on return, and a failure is a `StoreError`.

    Readers find a write once the writer's `chores` have run, or it has closed.
    """

    @property
    def now_ms(self) -> Callable[[], int]:
        """The clock on which all writers agree."""

    def secret(self) -> bytes:
        """Return the key that hides users' ids. All writers get the same one, and the records lack it."""

    def known_secret(self) -> bytes:
        """Return the key as this machine last knew it, or else the one that it will propose."""

    def add_impressions(self, impressions: Sequence[Impression]) -> None: ...

    def add_events(self, events: Sequence[Event]) -> None: ...

    def add_loss(self, loss: Loss) -> None: ...

    def first_page(self, key: int) -> Impression | None:
        """Return the latest first page with this `key`, or with this `user` if it is anonymous.

        Fallbacks and left-out searches do not count. It may take a second or two to be found, and after an
        hour it may no longer be.
        """

    def read(
        self, kind: Kind, after_ms: int = -1, until_ms: int = FOREVER_MS, only: Only = EVERYTHING
    ) -> Iterator[Batch]:
        """Yield what was stored after one time and up to another, oldest first."""

    def settled_ms(self) -> int:
        """Return a recent time up to which `read` will never find anything new."""

    def sent_until_ms(self) -> int:
        """Return a recent time up to which readers can find all that this machine wrote."""

    def snapshot(self, name: str) -> Snapshot: ...

    def known_snapshot(self, name: str) -> Snapshot:
        """Return it as this machine last saw it."""

    def publish(self, name: str, content: bytes, replacing: int) -> bool:
        """Store the next revision, unless another writer has already replaced that one."""

    def leads(self, task: str) -> bool:
        """Whether this worker should do a task now. It saves work; only `publish` decides whose counts."""

    def replicas(self) -> list[Replica]:
        """Return none if the store serves one machine."""

    def chores(self, settings: Callable[[], Mapping[str, str]]) -> list[Chore]:
        """Return what a writer must keep doing. `settings` gives those that replicas should share."""

    def expire(self, before_ms: int) -> None:
        """Delete what was stored before then. What is of the same day, in UTC, may stay."""

    def close(self) -> None: ...
