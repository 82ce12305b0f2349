"""Keeps the writing of impressions off the request's path."""

import logging
import threading
from collections import deque
from collections.abc import Callable

from rerank_server.experiments.store import EventStore, Impression, Loss, StoreError

FLUSH_SECONDS, RETRY_SECONDS = 0.05, 1
MAX_WAITING_BYTES, BATCH_SIZE = 2**26, 1000

_log = logging.getLogger(__name__)


class ImpressionLog:
    """While the store fails, impressions wait here. Those past the limit are dropped, and counted in it.

    Args:
        prepare: Sees each batch before it is written.
    """

    def __init__(
        self,
        store: EventStore,
        clock: Callable[[], int],
        prepare: Callable[[list[Impression]], None] = lambda batch: None,
    ) -> None:
        self._store, self._clock, self._prepare = store, clock, prepare
        self._waiting: deque[Impression] = deque()
        self._batch: list[Impression] = []
        self._n_lost = self._n_bytes = 0
        self._has_work, self._stopping = threading.Event(), threading.Event()
        self._flush_lock, self._loss_lock = threading.Lock(), threading.Lock()

    def add(self, impression: Impression) -> None:
        if self._n_bytes < MAX_WAITING_BYTES:
            self._n_bytes += _size(impression)
            self._waiting.append(impression)
        else:
            self.count_lost(1)
        if not self._has_work.is_set():
            self._has_work.set()

    def count_lost(self, n_searches: int) -> None:
        with self._loss_lock:
            self._n_lost += n_searches

    def flush(self) -> None:
        """Store all that was added before this call."""
        with self._flush_lock:
            n_left = len(self._waiting)
            while self._batch or n_left:
                if not self._batch:
                    self._batch = [self._waiting.popleft() for _ in range(min(n_left, BATCH_SIZE))]
                    n_left -= len(self._batch)
                self._prepare(self._batch)
                self._store.add_impressions(self._batch)
                self._batch = []
            # Counted afresh, since threads that add at once may lose each other's sums.
            self._n_bytes = sum(map(_size, self._waiting.copy()))
            if n_lost := self._n_lost:
                self._store.add_loss(Loss(self._clock(), n_lost))
                self.count_lost(-n_lost)

    def keep_flushing(self) -> None:
        """Run until `stop`. With nothing to write, this sleeps."""
        pause_seconds = FLUSH_SECONDS
        while self._has_work.wait() and not self._stopping.wait(pause_seconds):
            self._has_work.clear()
            try:
                self.flush()
                pause_seconds = FLUSH_SECONDS
            except StoreError as error:
                if pause_seconds != RETRY_SECONDS:
                    _log.error("%s Searches go on, and their impressions wait in memory.", error)
                pause_seconds = RETRY_SECONDS
                self._has_work.set()
            if self._stopping.is_set():  # its wake-up may have been cleared above
                return

    def stop(self) -> None:
        self._stopping.set()
        self._has_work.set()


def _size(impression: Impression) -> int:
    """About how many bytes it takes in memory."""
    shown = impression.shown or ()
    scores = sum(300 + len(each.values) for each in impression.scores.values()) if impression.scores else 0
    return 600 + len(impression.query) + 60 * len(shown) + len("".join(shown)) + scores
