"""Holds the arrays of one training run, or of one worker's part in it, and runs its rounds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from rerank_server.core.model import Model
from rerank_server.core.trees.ranks import aligned, aligned_empty
from rerank_trainer.datasets.stored import by_row
from rerank_trainer.lambdamart.binning import bin_features
from rerank_trainer.lambdamart.condensing import most_words
from rerank_trainer.lambdamart.grower import PASSING_SLOTS, ROWS_WORTH_A_SLOT, Shared, Workspace
from rerank_trainer.lambdamart.histograms import HISTOGRAM_SIZE, PACKED_SIZE, PREFETCH_ROWS
from rerank_trainer.lambdamart.lambdas import new_scratch
from rerank_trainer.lambdamart.lesson import Lesson
from rerank_trainer.lambdamart.peers import Link, Peers
from rerank_trainer.lambdamart.rounds import LEAF_STEP, Boosting, Grown, Member, run_rounds
from rerank_trainer.lambdamart.splits import GROWING, SPLIT, new_split_scratch
from rerank_trainer.lambdamart.team import new_barrier, team


class Grower(Protocol):
    """One booster, or several that work as one."""

    def grow(self, first_round: int, n_rounds: int, given: np.ndarray | None = None) -> Grown:
        """`given` is float32[2, training row]: the lambdas and hessians, if the lesson leaves them open."""

    def scores(self) -> np.ndarray:
        """Return those of the training rows, and then of the validation rows."""


@contextmanager
def booster_here(
    lesson: Lesson, start: Sequence[Model], n_threads: int, peers: Peers | None = None
) -> Iterator[Grower]:
    """Boosting begins at the sum of the scores of the models in `start`."""
    with team(n_threads) as on_all_threads:
        yield _Booster(lesson, start, n_threads, on_all_threads, peers)


class _Booster:
    def __init__(
        self,
        lesson: Lesson,
        start: Sequence[Model],
        n_threads: int,
        on_all_threads: Callable[..., None],
        peers: Peers | None,
    ) -> None:
        self._lesson, self._on_all_threads = lesson, on_all_threads
        offsets, shares, n_train = lesson.target.offsets, lesson.shares(n_threads), len(lesson.matrices[0])
        scores = np.zeros(offsets[-1], np.float32)
        for model in start:
            found = np.concatenate([by_row(matrix, model.score) for matrix in lesson.matrices])
            scores += np.rint(found / LEAF_STEP) * LEAF_STEP  # another library's would not add up exactly
        bins, blocks = bin_features(lesson.matrices, lesson.cuts, lesson.monotone, n_threads)

        n_members = peers.n_workers * peers.n_threads if peers else n_threads
        magnitudes, root_sums = (np.zeros((n_members, width), np.int64) for width in (4, 3))
        lambdas, hessians = np.zeros((2, n_train), np.float32)
        self._state = Boosting(scores, lambdas, hessians, shares, lesson.query_weights, magnitudes, root_sums)
        words = np.zeros(max(most_words(lesson.cuts.last_bins), 2 * magnitudes.size), np.int32)
        self._link = Link(peers, words)
        n_slots = PASSING_SLOTS + min(lesson.max_nodes // 2, lesson.n_all_rows // ROWS_WORTH_A_SLOT) + 1
        self._shared = Shared(
            bins=bins,
            blocks=blocks,
            rows=np.zeros(n_train + PREFETCH_ROWS, np.int32),
            amounts=np.zeros(n_train, np.int64),
            ordered_amounts=np.zeros(n_train, np.int64),
            ranges=np.zeros((lesson.max_nodes, n_threads, 2), np.int64),
            histograms=aligned_empty((len(blocks), n_slots, HISTOGRAM_SIZE), np.int32),
            candidates=np.zeros((len(blocks), 2), SPLIT),
            barrier=new_barrier(n_threads),
            link=self._link.array,
            words=words,
        )
        longest = int(np.diff(offsets).max(initial=0))
        self._members = [self._new_member(n_rows, longest) for n_rows in np.diff(offsets[shares]).sum(axis=0)]

    def _new_member(self, n_rows: int, longest: int) -> Member:
        max_nodes = self._lesson.max_nodes
        workspace = Workspace(
            nodes=np.zeros(max_nodes, GROWING),
            splits=np.zeros(max_nodes, SPLIT),
            packed=aligned(np.zeros(PACKED_SIZE, np.int64)),
            summed=aligned_empty((HISTOGRAM_SIZE,), np.int32),
            spare_rows=np.zeros(n_rows, np.int32),
            split_scratch=new_split_scratch(),
        )
        return Member(
            self._lesson.rules.copy(),
            workspace,
            new_scratch(longest),
            np.zeros(n_rows + PREFETCH_ROWS, np.int32),
            np.zeros((max_nodes, 2), np.int64),
        )

    def grow(self, first_round: int, n_rounds: int, given: np.ndarray | None = None) -> Grown:
        lesson, state = self._lesson, self._state
        if given is not None:
            state.lambdas[:], state.hessians[:] = given
        shape = (n_rounds, lesson.max_nodes)
        grown = Grown(
            np.zeros(shape, GROWING),
            np.zeros(shape, SPLIT),
            np.zeros(n_rounds, np.int64),
            np.zeros((n_rounds, len(self._members)), np.int64),
        )
        common = (first_round, lesson.target, lesson.judge, state, self._shared, grown)
        self._on_all_threads(lambda thread: run_rounds(thread, self._members[thread], *common))
        self._link.check()
        return grown

    def scores(self) -> np.ndarray:
        return self._state.scores
