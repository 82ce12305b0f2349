"""Which workers are alive, how far each has sent its records, and what time it is on the cluster."""

import logging
import os
import socket
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from rerank_server.experiments.replicas.indexes import WHOLE_SEARCH, Indexes
from rerank_server.experiments.store import Replica, UnreachableError

PART, MOST_WORKERS = "replicas", 10_000
# A clock that may be this near the cluster's is left alone.
CLOCK_TOLERANCE_MS = 100

_log = logging.getLogger(__name__)


class Beat(msgspec.Struct):
    """What a worker last said.

    Attributes:
        spool: Shared by a machine's workers, and by those that follow them after a restart.
        sent_until_ms: The cluster has all that this spool has stamped, or will stamp, up to this time.
    """

    worker: str
    host: str
    spool: int
    seen_ms: int
    sent_until_ms: int
    n_waiting: int
    settings: dict[str, str]
    has_stopped: bool = False


class Roster:
    """
    Args:
        patience_ms: A worker that is silent for this long is taken for dead.
        follows_cluster: Correct `clock` by the cluster's. A simulation's clock is taken as it is.
    """

    def __init__(
        self, indexes: Indexes, patience_ms: int, clock: Callable[[], int], follows_cluster: bool
    ) -> None:
        self._indexes, self._patience_ms, self._clock = indexes, patience_ms, clock
        self._follows_cluster, self._alias, self.offset_ms = follows_cluster, indexes.name(PART), 0
        self._host = socket.gethostname()
        self.worker = f"{self._host}_{os.getpid()}_{os.urandom(4).hex()}"
        self._in_touch_since_ms: int | None = None

    def now_ms(self) -> int:
        return self._clock() + self.offset_ms

    def set_clock(self) -> None:
        if not self._follows_cluster:
            return
        # The one way to ask the time that needs no right beyond searching.
        search = {"size": 0, "aggs": {"clock": {"date_range": {"field": "at", "ranges": [{"to": "now"}]}}}}
        asked_ms = self._clock()
        if not (reply := self._search(search)):
            self._create()
            asked_ms = self._clock()
            reply = self._search(search)
        try:
            cluster_ms = int(reply["aggregations"]["clock"]["buckets"][0]["to"])
        except LookupError:
            raise self._indexes.failure("the cluster did not tell the time") from None
        least, most = cluster_ms - self._clock(), cluster_ms - asked_ms
        for offset_ms in (self.offset_ms, 0):
            if least - CLOCK_TOLERANCE_MS <= offset_ms <= most + CLOCK_TOLERANCE_MS:
                self.offset_ms = offset_ms
                return
        self.offset_ms = (least + most) // 2
        _log.warning(
            "This clock is %+.1f s from the cluster's, which the log follows.", -self.offset_ms / 1000
        )

    def beat(
        self, spool: int, sent_until_ms: int, n_waiting: int, settings: Mapping[str, str], has_stopped: bool
    ) -> None:
        now_ms = self.now_ms()
        beat = Beat(
            self.worker, self._host, spool, now_ms, sent_until_ms, n_waiting, {**settings}, has_stopped
        )
        self._indexes.put(PART, self.worker, beat, self._create)
        if self._in_touch_since_ms is None:
            self._in_touch_since_ms = now_ms

    def lose_touch(self) -> None:
        self._in_touch_since_ms = None

    def leave(self) -> None:
        self._indexes.call("DELETE", f"/{self._alias}/_doc/{self.worker}", allowed=(404,))

    def is_alive(self, worker: str) -> bool:
        found = self._indexes.call("GET", f"/{self._alias}/_doc/{worker}", allowed=(404,))
        return found != 404 and self._is_running(msgspec.convert(found["_source"], Beat))

    def settled_ms(self) -> int:
        """Return the time up to which every live replica has sent its records, and strike off the dead.

        After an outage all have been silent, so silence counts only from when this worker got through.
        """
        now_ms, in_touch_ms = self.now_ms(), self._in_touch_since_ms
        sent_until: dict[int, int] = {}
        for beat, version in self._beats():
            if in_touch_ms is None or now_ms - max(beat.seen_ms, in_touch_ms) <= self._patience_ms:
                sent_until[beat.spool] = max(beat.sent_until_ms, sent_until.get(beat.spool, -1))
            else:
                path = f"/{self._alias}/_doc/{beat.worker}"
                self._indexes.call("DELETE", path, allowed=(404, 409), **version)
                if beat.n_waiting:
                    _log.warning("%s has gone silent with records in its spool.", beat.worker)
        return min([now_ms - 1, *sent_until.values()])

    def replicas(self) -> list[Replica]:
        """Return those that run, each as its latest worker to speak describes it."""
        if not (beats := sorted((beat for beat, _ in self._beats()), key=lambda beat: beat.seen_ms)):
            return []
        self.set_clock()
        latest = {beat.spool: beat for beat in beats if self._is_running(beat)}
        return [
            Replica(f"{beat.host}/{spool:08x}", beat.sent_until_ms, beat.n_waiting, beat.settings)
            for spool, beat in sorted(latest.items(), key=lambda entry: (entry[1].host, entry[0]))
        ]

    def _is_running(self, beat: Beat) -> bool:
        return not beat.has_stopped and self.now_ms() - beat.seen_ms <= self._patience_ms

    def _beats(self) -> list[tuple[Beat, dict[str, Any]]]:
        """Each comes with the condition on which it may be deleted."""
        self._indexes.refresh(self._alias)
        reply = self._search({"size": MOST_WORKERS, "seq_no_primary_term": True})
        return [
            (
                msgspec.convert(hit["_source"], Beat),
                {"if_seq_no": hit["_seq_no"], "if_primary_term": hit["_primary_term"]},
            )
            for hit in (reply["hits"]["hits"] if reply else ())
        ]

    def _search(self, search: dict[str, Any]) -> dict[str, Any]:
        """Without the index, the reply is empty."""
        reply = self._indexes.call("POST", f"/{self._alias}/_search", search, allowed=(404,), **WHOLE_SEARCH)
        if reply != 404 and reply.get("timed_out"):
            raise self._indexes.failure("a search stopped early", UnreachableError)
        return {} if reply == 404 else reply

    def _create(self) -> None:
        self._indexes.create(PART, 1, {"at": {"type": "date"}})
