"""One worker's request path, which gRPC and HTTP share, and the swap of its reranker."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from rerank_server.core.cpus import usable_cpus
from rerank_server.core.events import read_events
from rerank_server.core.request import Ranking, RankRequest
from rerank_server.core.server_settings import ServerConfig
from rerank_server.reranker import Reranker
from rerank_server.transport import screening
from rerank_server.transport.admission import SLOW_QUEUE, BoundedPool, Lane
from rerank_server.transport.failures import Failure, failure_of
from rerank_server.transport.telemetry import Counts, Telemetry

DRAIN_SECONDS = 5
Reply = TypeVar("Reply")


class _Generation(NamedTuple):
    """`users` has an entry for each call that is using the reranker. Lists grow and shrink atomically."""

    reranker: Reranker
    users: list[None]


class Service:
    def __init__(self, reranker: Reranker, settings: ServerConfig) -> None:
        self.settings, self._current = settings, _Generation(reranker, [])
        self._slow = Lane(n_running := min(settings.threads, usable_cpus()), SLOW_QUEUE)
        self._fast = Lane(n_running, settings.threads + self._slow.size)
        self.telemetry = Telemetry()
        screening.warm_up()
        # Slow requests hold a thread while they wait, so there are threads for all of them and the others.
        self.pool = BoundedPool(settings.threads + self._slow.size, lambda: self._capacity)

    @property
    def _capacity(self) -> int:
        return self.settings.threads + self.settings.queue + len(self._slow.inside)

    @property
    def versions(self) -> dict[str, str]:
        return self._current.reranker.versions

    def answer(
        self, transport: str, decode: Callable[[], RankRequest], encode: Callable[[Ranking], Reply]
    ) -> Reply | Failure:
        """Rank with one generation of the models, whatever is swapped in meanwhile."""
        started, query_id = time.monotonic(), ""
        reranker, users = self._enter()
        try:
            request = decode()
            screening.screen_request(request)
            decoded, query_id = time.monotonic(), request.query_id
            ranking = (self._slow if reranker.is_slow(request) else self._fast).run(reranker.rank, request)
            ranked, reply = time.monotonic(), encode(ranking)
        except Exception as error:
            return self.fail(transport, error, query_id)
        finally:
            users.pop()
        moments = (started, decoded, ranked, time.monotonic())
        self.telemetry.answered((transport, ranking.arm, ranking.model), moments)
        return reply

    def store_events(self, written: bytes) -> int:
        """Take a JSON list of UBI events, and return how many are now on disk."""
        events = read_events(screening.parse_json(written, object))
        with self.reranker() as reranker:
            return reranker.add_events(events)

    def fail(self, transport: str, error: Exception, query_id: str = "") -> Failure:
        """Count and log an error, and return what to tell the caller."""
        self.telemetry.failed(transport, failure := failure_of(error), error, query_id)
        return failure

    @contextmanager
    def reranker(self) -> Iterator[Reranker]:
        """Yield the current reranker, which stays open until the block ends."""
        reranker, users = self._enter()
        try:
            yield reranker
        finally:
            users.pop()

    def _enter(self) -> _Generation:
        while True:
            (generation := self._current).users.append(None)
            if generation is self._current:  # or `swap` may have found it unused just now
                return generation
            generation.users.pop()

    def swap(self, reranker: Reranker) -> None:
        """Answer with `reranker` from now on, and close the old one once its calls have ended."""
        old, self._current = self._current, _Generation(reranker, [])

        def retire() -> None:
            while old.users:
                time.sleep(0.01)
            old.reranker.close()

        threading.Thread(target=retire, name="retire").start()

    def counts(self) -> Counts:
        watches = {
            name: getattr(each, "missing", None) for name, each in self._current.reranker.models.items()
        }
        missing: dict[tuple[str, ...], int] = {
            (name, feature): count
            for name, watch in watches.items()
            if watch
            for feature, count in [*watch.counts.items()]
        }
        with self.reranker() as reranker:
            unsent_ms = reranker.experiment.unsent_ms() if reranker.experiment else 0
        return self.telemetry.counts(self.versions, missing, unsent_ms / 1000)
