"""LambdaMART on several workers, each of which holds whole queries.

The trees, the checkpoint and the decision to stop stay with the caller. So workers hold nothing that cannot
be made again, and after a loss new ones go on from the last tree that came back.
"""

import copy
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rerank_server.core.cpus import usable_cpus
from rerank_server.core.model import Model
from rerank_trainer.distributed.workers import N_RETRIES, Workers, plain_errors
from rerank_trainer.lambdamart.booster import Grower, booster_here
from rerank_trainer.lambdamart.lesson import Lesson
from rerank_trainer.lambdamart.peers import Peers
from rerank_trainer.lambdamart.rounds import Grown


class BoostingWorker:
    def join(self, name: str, rank: int, n_workers: int, n_threads: int) -> None:
        from rerank_trainer.distributed.collective import Collective

        self._peers = Peers(rank, n_workers, n_threads, Collective.on_ray(name, rank, n_workers).add)

    def load(self, lesson: Lesson, start: Sequence[Model]) -> None:
        # Ray's arrays cannot be written, and the kernels would be compiled once more for such.
        own = replace(copy.deepcopy(replace(lesson, matrices=[])), matrices=lesson.matrices)
        self._stack, n_threads = ExitStack(), min(self._peers.n_threads, usable_cpus())
        self._booster = self._stack.enter_context(
            booster_here(own, copy.deepcopy(start), n_threads, self._peers)
        )

    def grow(self, first_round: int, n_rounds: int, given: np.ndarray | None) -> Grown:
        return self._booster.grow(first_round, n_rounds, given)

    def scores(self) -> np.ndarray:
        return self._booster.scores()


@contextmanager
def boosters_on(workers: Workers, lesson: Lesson, so_far: Callable[[], list[Model]]) -> Iterator[Grower]:
    """`so_far` returns the models whose scores add up to the present ones."""
    with ExitStack() as stack:
        yield _Boosters(workers, lesson, so_far, stack)


class _Boosters:
    def __init__(
        self, workers: Workers, lesson: Lesson, so_far: Callable[[], list[Model]], stack: ExitStack
    ) -> None:
        self._workers, self._lesson, self._so_far, self._stack = workers, lesson, so_far, stack
        self._actors: list[Any] = []
        self._train_rows = lesson.target.offsets[lesson.shares(workers.n_workers)[0]]

    def grow(self, first_round: int, n_rounds: int, given: np.ndarray | None = None) -> Grown:
        cuts = self._train_rows[1:-1]
        parts = [None] * self._workers.n_workers if given is None else np.split(given, cuts, axis=1)
        found = self._on_all(lambda rank, actor: actor.grow.remote(first_round, n_rounds, parts[rank]))
        return found[0]._replace(metric=np.hstack([each.metric for each in found]))

    def scores(self) -> np.ndarray:
        found = self._on_all(lambda rank, actor: actor.scores.remote())
        train, valid = zip(*map(np.split, found, np.diff(self._train_rows)[:, None]), strict=True)
        return np.concatenate([*train, *valid])

    def _on_all(self, call: Callable[[int, Any], Any]) -> list[Any]:
        n_losses = 0
        with plain_errors():
            while True:
                try:
                    if not self._actors:
                        self._start()
                    return _results([call(rank, actor) for rank, actor in enumerate(self._actors)])
                except RayError as error:
                    is_own = isinstance(error, RayTaskError) and not isinstance(error.cause, ConnectionError)
                    if is_own or (n_losses := n_losses + 1) > N_RETRIES:
                        raise
                self._workers.note("A Ray worker was lost. New ones go on from the last tree.")
                self._stack.close()
                self._actors = []

    def _start(self) -> None:
        workers, name, kind = self._workers, uuid.uuid4().hex, ray.remote(BoostingWorker)
        places, actors, size = self._stack.enter_context(workers.places()), self._actors, workers.n_workers
        for rank in range(size):
            place = PlacementGroupSchedulingStrategy(places, rank)
            actors.append(kind.options(num_cpus=workers.n_threads, scheduling_strategy=place).remote())
            self._stack.callback(ray.kill, actors[-1])
        _results(
            [actor.join.remote(name, rank, size, workers.n_threads) for rank, actor in enumerate(actors)]
        )
        start = ray.put(self._so_far())
        _results(
            [actor.load.remote(self._lesson.shard(rank, size), start) for rank, actor in enumerate(actors)]
        )


def _results(calls: list[Any]) -> list[Any]:
    """Raise the first failure at once, since the other workers may be waiting for the one that failed."""
    waiting = calls
    while waiting:
        done, waiting = ray.wait(waiting)
        ray.get(done)
    return ray.get(calls)
