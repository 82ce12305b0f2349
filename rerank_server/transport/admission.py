"""Bounds the work that a server takes on, so that what it accepts is answered in time."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from rerank_server.core.errors import DeadlineError, RerankError

SLOW_QUEUE = 16
BUSY = "The server is at its limit. Try again later, or add workers."


class OverloadedError(RerankError):
    """The queue is full."""


class BoundedPool(ThreadPoolExecutor):
    """Knows when it holds `capacity` jobs, running or waiting. Its callers then refuse theirs."""

    def __init__(self, n_threads: int, capacity: Callable[[], int]) -> None:
        super().__init__(n_threads, thread_name_prefix="rerank")
        self._capacity = capacity
        self._jobs: set[Future[Any]] = set()

    @property
    def is_full(self) -> bool:
        return len(self._jobs) >= self._capacity()

    def submit(self, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = super().submit(job, *args, **kwargs)
        self._jobs.add(future)
        future.add_done_callback(self._jobs.discard)
        return future


class SlowLane:
    """Lets few slow requests run and few wait, so that they never hold all of the pool's threads."""

    def __init__(self, n_running: int) -> None:
        self.size = n_running + SLOW_QUEUE
        self._turns, self._inside = threading.Semaphore(n_running), list[None]()

    @property
    def n_inside(self) -> int:
        return len(self._inside)

    @contextmanager
    def turn(self, deadline: float) -> Iterator[None]:
        self._inside.append(None)
        try:
            if self.n_inside > self.size:
                raise OverloadedError(BUSY)
            if not self._turns.acquire(timeout=min(deadline - time.monotonic(), threading.TIMEOUT_MAX)):
                raise DeadlineError("The deadline passed while the request waited behind others.")
            try:
                yield
            finally:
                self._turns.release()
        finally:
            self._inside.pop()
