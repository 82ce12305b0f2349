"""Bounds the work that a server takes on, so that what it accepts is answered in time."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from rerank_server.core.errors import DeadlineError, RerankError
from rerank_server.core.request import Ranking, RankRequest

SLOW_QUEUE, _LONGEST_WAIT_SECONDS = 16, 3600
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


class Lane:
    """Lets a few requests run at once. More would only take turns on the cores, and starve the refusals."""

    def __init__(self, n_running: int, n_waiting: int) -> None:
        self.size, self.inside = n_running + n_waiting, list[None]()
        self._turns: SimpleQueue[None] = SimpleQueue()  # a semaphore takes twenty times as long
        for _ in range(n_running):
            self._turns.put(None)

    def run(self, rank: Callable[[RankRequest], Ranking], request: RankRequest) -> Ranking:
        self.inside.append(None)
        try:
            if len(self.inside) > self.size:
                raise OverloadedError(BUSY)
            self._wait(request.deadline - time.monotonic())
            try:
                return rank(request)
            finally:
                self._turns.put(None)
        finally:
            self.inside.pop()

    def _wait(self, seconds: float) -> None:
        if seconds > 0:
            with suppress(Empty):
                return self._turns.get(timeout=min(seconds, _LONGEST_WAIT_SECONDS))
        raise DeadlineError("The deadline passed before the request's turn came.")
