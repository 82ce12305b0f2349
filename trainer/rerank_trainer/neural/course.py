"""The epochs of one run, on one machine or on each of several workers."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rerank_server.core.cpus import usable_cpus
from rerank_server.core.networks.encoding import Encoding
from rerank_trainer.neural.loop import Descent
from rerank_trainer.neural.network import Network
from rerank_trainer.neural.params import NetworkParams
from rerank_trainer.neural.share import Share
from rerank_trainer.neural.tasks import Tasks

# Below this many multiplications a batch, a second thread costs more than it saves.
_WORK_PER_THREAD = 2e7


@dataclass(frozen=True)
class Course:
    """`check` holds the rows to score after each epoch."""

    network: Network
    encoding: Encoding
    tasks: Tasks
    params: NetworkParams
    n_epochs: int
    train: Share
    check: Share

    def check_held(self, progress: "Progress") -> None:
        if self.tasks.mixer and progress.history:
            self.tasks.mixer.check_held(max(progress.history))


@dataclass
class Progress:
    """A run after its last whole epoch. `best` holds the averaged weights of epoch `n_kept`."""

    n_epochs: int = 0
    n_kept: int = 0
    history: list[float] = field(default_factory=list)
    best: torch.Tensor | None = None
    descent: dict[str, Any] | None = None
    diverged: bool = False


def run_epochs(
    course: Course, progress: Progress, n_jobs: int | None, add: Callable[[np.ndarray], None] | None = None
) -> Generator[Progress, None, None]:
    """Go on from `progress`, and yield after each epoch. `add` sums an array over the workers."""
    params, validate, check = course.params, course.tasks.validate, course.check.in_memory()
    descent = Descent(course.network, course.encoding, course.train.in_memory(), course.tasks, params, add)
    if progress.descent:
        descent.restore(progress.descent)
    with _threads(course, n_jobs):
        while progress.n_epochs < min(course.n_epochs, progress.n_kept + (params.patience or 1)):
            descent.run_epoch(progress.n_epochs)
            scores, n_epochs = descent.score(check), progress.n_epochs + 1
            history = [*progress.history, validate(scores)] if validate else []
            n_kept = params.best_round(history) if history else n_epochs
            best = descent.averaged_weights.to("cpu", copy=True) if n_kept == n_epochs else progress.best
            progress = Progress(n_epochs, n_kept, history, best, descent.state())
            yield progress
    course.check_held(progress)


@contextmanager
def _threads(course: Course, wanted: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    if wanted is None or wanted < 1:
        n_rows = np.diff(course.train.offsets).mean() * (course.params.batch_queries or 1)
        wanted = 1 + int(
            n_rows * sum(each.numel() for each in course.network.parameters()) / _WORK_PER_THREAD
        )
    torch.set_num_threads(min(wanted, usable_cpus()))
    try:
        yield
    finally:
        torch.set_num_threads(before)
