"""The `EventStore` in OpenSearch.

A write goes to the spool, which stamps it, and a chore sends it on. So no caller waits for the cluster, and
an outage leaves the same log as none would have. Each worker says how far its spool has been sent, and the
least of these is the time that has settled.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from rerank_server.core.clock import now_ms
from rerank_server.core.cluster import Connection
from rerank_server.core.events import Event
from rerank_server.experiments.chores import Chore
from rerank_server.experiments.replicas.documents import SHAPES
from rerank_server.experiments.replicas.indexes import Indexes
from rerank_server.experiments.replicas.records import Records
from rerank_server.experiments.replicas.roster import PART, Roster
from rerank_server.experiments.replicas.spool import SHIPMENT_BYTES, Spool
from rerank_server.experiments.replicas.state import STATE, State
from rerank_server.experiments.settings import SharedStoreConfig
from rerank_server.experiments.store import (
    EVERYTHING,
    FOREVER_MS,
    Batch,
    Impression,
    Kind,
    Loss,
    Only,
    Replica,
    Snapshot,
    StoreError,
    UnreachableError,
    new_secret,
)

SEND_EVERY_MS, BEAT_EVERY_MS, CLOSING_SECONDS = 200, 1000, 5
# A later page waits this long for its first. After a failure, none asks for a while.
LOOKUP_SECONDS, LOOKUP_PAUSE_SECONDS = 0.1, 2
_SECRET, _OFFSET = "/secret", "/clock"

_encode = msgspec.json.Encoder().encode_lines
_log = logging.getLogger(__name__)


class OpenSearchStore:
    """One that only reads makes no spool and changes nothing.

    Args:
        clock: A simulation's. Without one, the log goes by the cluster's.
    """

    def __init__(
        self, cluster: Connection, settings: SharedStoreConfig, spool: Path, clock: Callable[[], int] | None
    ) -> None:
        self._settings, self._spool_path = settings, spool
        self._indexes = indexes = Indexes(cluster)
        self.records, self.state, self.title = (
            Records(indexes, settings.shards),
            State(indexes),
            indexes.title,
        )
        self._roster = Roster(indexes, settings.dead_after, clock or now_ms, follows_cluster=clock is None)
        self.now_ms = self._roster.now_ms
        self._opened: Spool | None = None
        self._opening = threading.Lock()
        self._kept: dict[str, Snapshot] = {}
        self._described: Mapping[str, str] | None = None
        self._outage: StoreError | None = None
        self._refusal: StoreError | None = None
        self._is_checked, self._next_lookup = False, 0.0

    @property
    def _spool(self) -> Spool:
        with self._opening:
            if not self._opened:
                max_bytes = int(self._settings.max_spool_mb * 10**6)
                self._opened = Spool(self._spool_path, self._settings.index, max_bytes, self.now_ms)
                self._roster.offset_ms = self._opened.kept(_OFFSET).decoded(int) or 0
            return self._opened

    @contextmanager
    def _asking(self, *, is_probe: bool = False) -> Iterator[None]:
        """In a server, one failure makes later calls fail at once, until a heartbeat gets through."""
        if self._outage and not is_probe:
            raise UnreachableError(str(self._outage))
        try:
            if not self._is_checked:
                self._indexes.existing(STATE, PART, *(shape.part for shape in SHAPES.values()))
                self._is_checked = True
            yield
        except StoreError as error:
            if self._opened and (is_probe or isinstance(error, UnreachableError)):
                self._outage = error
                self._roster.lose_touch()
            raise

    def exists(self) -> bool:
        return bool(self._indexes.existing(STATE, PART, *(shape.part for shape in SHAPES.values())))

    def secret(self) -> bytes:
        known = self.known_secret()
        with self._asking():
            self._set_clock()  # a server asks this first, and must stamp nothing by a wrong clock
            secret = known if self._settings.key else self.state.agree_on_secret(known)
        if secret != known:
            self._spool.keep(_SECRET, Snapshot(1, secret))
        return secret

    def known_secret(self) -> bytes:
        spool = self._spool
        if key := self._settings.key:
            return key.get_secret_value().encode()
        spool.keep(_SECRET, Snapshot(1, new_secret()), replaces=False)
        return spool.kept(_SECRET).content

    def add_impressions(self, impressions: Sequence[Impression]) -> None:
        self._spool.put("impressions", _encode(impressions))

    def add_events(self, events: Sequence[Event]) -> None:
        self._spool.put("events", _encode(events))

    def add_loss(self, loss: Loss) -> None:
        self._spool.put("losses", _encode([loss]))

    def first_page(self, key: int) -> Impression | None:
        if self._outage or time.monotonic() < self._next_lookup:
            return None
        try:
            return self.records.first_page(key, self.now_ms(), LOOKUP_SECONDS)
        except StoreError:
            self._next_lookup = time.monotonic() + LOOKUP_PAUSE_SECONDS
            raise

    def read(
        self, kind: Kind, after_ms: int = -1, until_ms: int = FOREVER_MS, only: Only = EVERYTHING
    ) -> Iterator[Batch]:
        with self._asking():
            yield from self.records.read(kind, after_ms, until_ms, only)

    def settled_ms(self) -> int:
        with self._asking():
            return self._roster.settled_ms()

    def sent_until_ms(self) -> int:
        return self._spool.sent_until_ms()

    def snapshot(self, name: str) -> Snapshot:
        with self._asking():
            snapshot = self.state.snapshot(name)
        self._keep(name, snapshot)
        return snapshot

    def known_snapshot(self, name: str) -> Snapshot:
        return self._spool.kept(name)

    def publish(self, name: str, content: bytes, replacing: int) -> bool:
        with self._asking():
            has_published = self.state.publish(name, snapshot := Snapshot(replacing + 1, content))
        if has_published:
            self._keep(name, snapshot)
        return has_published

    def _keep(self, name: str, snapshot: Snapshot) -> None:
        if self._opened and self._kept.get(name) != snapshot:
            with suppress(StoreError):  # a full disk must not stop a server from following the policy
                self._opened.keep(name, snapshot)
                self._kept[name] = snapshot

    def leads(self, task: str) -> bool:
        name, worker = f"leader/{task}", self._roster.worker
        with self._asking():
            revision, leader = self.state.snapshot(name)
            if leader.decode() == worker:
                return True
            if revision and self._roster.is_alive(leader.decode()):
                return False
            self._beat()  # or the others might take the new leader for dead
            if has_won := self.state.publish(name, Snapshot(revision + 1, worker.encode())):
                _log.info("This worker now leads %s.", task)
            return has_won

    def replicas(self) -> list[Replica]:
        with self._asking():
            return self._roster.replicas()

    def chores(self, settings: Callable[[], Mapping[str, str]]) -> list[Chore]:
        def beat() -> None:
            self._described = settings()
            with self._asking(is_probe=True):
                self._set_clock()
                self._beat()
            if self._outage:
                _log.info("The event log %s answers again.", self.title)
            self._outage = self._refusal = None

        return [Chore(self._send, SEND_EVERY_MS), Chore(beat, BEAT_EVERY_MS)]

    def _set_clock(self) -> None:
        self._roster.set_clock()
        self._keep(_OFFSET, Snapshot(1, b"%d" % self._roster.offset_ms))

    def _beat(self, *, has_stopped: bool = False) -> None:
        spool = self._spool
        self._roster.beat(spool.id, spool.promise(), spool.n_waiting(), self._described or {}, has_stopped)

    def _send(self) -> bool:
        """Return whether more waits. After a failure, the next try follows the next heartbeat."""
        if not (failure := self._outage or self._refusal):
            try:
                with self._spool.shipment() as parcels:
                    if parcels:
                        with self._asking():
                            self.records.deliver(parcels)
                return sum(len(parcel.lines) for parcel in parcels) >= SHIPMENT_BYTES
            except StoreError as error:
                failure = self._refusal = error
        raise StoreError(f"{failure} Searches go on, and their records wait in {self._spool_path}.")

    def expire(self, before_ms: int) -> None:
        with self._asking():  # which fails unless the cluster has vouched for the clock
            self.records.expire(before_ms)
            self._roster.settled_ms()  # without a bandit, nothing else strikes off the dead
        if self._opened:
            self._opened.expire(before_ms)

    def close(self) -> None:
        if spool := self._opened:
            deadline = time.monotonic() + CLOSING_SECONDS
            try:
                while self._send() and time.monotonic() < deadline:
                    pass
                if self._described is not None and spool.n_waiting():
                    self._beat(has_stopped=True)
                elif self._described is not None:
                    self._roster.leave()
            except StoreError:
                _log.warning("Records that are not sent yet wait in %s for the next start.", spool.path)
            spool.close()
        self._indexes.close()
