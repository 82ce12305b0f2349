"""One worker's request path, which gRPC and HTTP share, and the swap of its reranker."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from rerank_server.core.cpus import usable_cpus
from rerank_server.core.request import Ranking, RankRequest
from rerank_server.core.server_settings import ServerConfig
from rerank_server.reranker import Reranker
from rerank_server.transport.admission import BoundedPool, ExpiredError, SlowLane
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
        self._slow = SlowLane(min(settings.threads, usable_cpus()))
        self._telemetry = Telemetry()
        # Threads start only when needed, so the slow lane's cost nothing until it is used.
        has_slow = any(scorer.is_slow for scorer in reranker.models.values())
        n_threads = settings.threads + self._slow.size
        self.pool = BoundedPool(n_threads, settings.threads + settings.queue + has_slow * self._slow.size)

    @property
    def versions(self) -> dict[str, str]:
        return {name: scorer.version for name, scorer in self._current.reranker.models.items()}

    def answer(
        self, transport: str, decode: Callable[[], RankRequest], encode: Callable[[Ranking], Reply]
    ) -> Reply | Failure:
        """Rank with one generation of the models, whatever is swapped in meanwhile."""
        started, query_id = time.monotonic(), ""
        reranker, users = self._enter()
        try:
            request = decode()
            decoded, query_id = time.monotonic(), request.query_id
            if decoded >= request.deadline:
                raise ExpiredError("The deadline passed before the request's turn came.")
            if reranker.is_slow(request):
                with self._slow.turn(request.deadline):
                    ranking = reranker.rank(request)
            else:
                ranking = reranker.rank(request)
            ranked, reply = time.monotonic(), encode(ranking)
        except Exception as error:
            return self.fail(transport, error, query_id)
        finally:
            users.pop()
        moments = (started, decoded, ranked, time.monotonic())
        self._telemetry.answered((transport, ranking.arm, ranking.model), moments)
        return reply

    def fail(self, transport: str, error: Exception, query_id: str = "") -> Failure:
        """Count and log an error, and return what to tell the caller."""
        self._telemetry.failed(transport, failure := failure_of(error), error, query_id)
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
        return self._telemetry.counts(self.versions, {})
