"""Workers against one machine. Here they are threads, joined by real Gloo, which makes many cases cheap."""

import copy
import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from rerank_trainer.distributed.collective import Collective, PeerLostError
from rerank_trainer.fitting import Fit
from rerank_trainer.lambdamart.booster import booster_here
from rerank_trainer.lambdamart.lesson import Lesson
from rerank_trainer.lambdamart.params import Params
from rerank_trainer.lambdamart.peers import Peers
from rerank_trainer.neural.course import Course, Progress, run_epochs
from rerank_trainer.neural.network import Network, Shape
from rerank_trainer.neural.params import MultiTaskParams, NeuralParams
from rerank_trainer.neural.share import Share
from rerank_trainer.neural.tasks import tasks_of
from rerank_trainer.neural.transforms import fit_encoding
from tests.distributed.samples import awkward


def together(n_workers, work):
    """Return `work(rank, collective)` of each worker."""
    store = torch.distributed.HashStore()
    with ThreadPoolExecutor(n_workers) as pool:
        return list(
            pool.map(
                lambda rank: work(rank, Collective(store, rank, n_workers, "127.0.0.1")), range(n_workers)
            )
        )


def lesson_of(train, valid, **settings):
    params = Params(**settings).resolved(train.n_rows, train.n_queries)
    return Lesson.of(Fit.of(train, valid, params, None), params, 1)


@pytest.mark.parametrize(
    ("n_rows", "threads", "settings"),
    [
        (6000, (1, 1), {"max_leaves": 16}),
        (6000, (2, 1), {"objective": "err", "monotone": {"f1": 1, "f2": -1}, "max_depth": 3}),
        (6000, (1, 1, 1), {"objective": "map", "max_features": 1, "n_thresholds": 255, "subsample": 1}),
        (300, (1,) * 5, {"max_bins": 3, "min_samples_leaf": 1}),  # more workers than queries
        (200_000, (1, 1), {"objective": "ndcg", "subsample": 1}),  # the sum, not the maximum, sets the unit
    ],
)
def test_workers_grow_the_trees_of_one_machine(n_rows, threads, settings):
    lesson = lesson_of(awkward(n_rows), awkward(400, seed=1), **settings)

    def grow(own, n_threads, peers=None):
        with booster_here(own, [], n_threads, peers) as booster:
            return booster.grow(0, 4)

    def work(rank, collective):
        peers = Peers(rank, len(threads), max(threads), collective.add)
        return grow(lesson.shard(rank, len(threads)), threads[rank], peers)

    alone, shared = grow(lesson, 1), together(len(threads), work)
    expected = [tree.tobytes() for tree in lesson.trees_of(alone, [])]
    assert alone.n_nodes.min() > 3
    for grown in shared:
        assert [tree.tobytes() for tree in lesson.trees_of(grown, [])] == expected
    assert sum(grown.metric.sum(axis=1) for grown in shared).tolist() == alone.metric.sum(axis=1).tolist()


@pytest.mark.parametrize("n_sums", [0, 1, 4])
def test_a_worker_that_leaves_in_mid_tree_stops_the_other(n_sums):
    lesson = lesson_of(awkward(), None)

    def work(rank, collective):
        counter = itertools.count()

        def add(words):
            if rank and next(counter) == n_sums:
                del collective._group
                raise MemoryError
            collective.add(words)

        with (
            booster_here(lesson.shard(rank, 2), [], 2, Peers(rank, 2, 2, add)) as booster,
            pytest.raises(MemoryError if rank else PeerLostError),
        ):
            booster.grow(0, 3)

    together(2, work)


@pytest.mark.parametrize(
    "params",
    [
        NeuralParams(attention=True, batch_queries=3),  # so that a worker often has none of a batch
        MultiTaskParams(tasks=["relevance", "click"], task_weights="gradnorm"),
    ],
)
def test_workers_take_the_steps_of_one_machine(params):
    train, valid = awkward(2000), awkward(600, seed=1)
    params = params.model_copy(update={"epochs": 2, "device": "cpu"}).resolved(train.n_rows, train.n_queries)
    fit, encoding = Fit.of(train, valid, params, None), fit_encoding(train, "quantile")
    network = Network(Shape(encoding.n_inputs, (16,), len(params.label_names) or 1, params.attention))

    def last_epoch(rank=0, n_workers=1, add=None):
        course = Course(
            copy.deepcopy(network), encoding, tasks_of(fit, params), params, 2, *map(Share.of, fit.parts)
        )
        own = replace(
            course, train=course.train.divided(rank, n_workers), check=course.check.divided(rank, n_workers)
        )
        return list(run_epochs(own, Progress(), torch.get_num_threads(), add))[-1]

    alone, shared = last_epoch(), together(2, lambda rank, collective: last_epoch(rank, 2, collective.add))
    assert shared[0].best.equal(shared[1].best)

    def gaps(weights):
        """Not the weights: a bias that shifts a whole list has no gradient, so Adam follows its rounding."""
        (own := copy.deepcopy(network)).flatten().copy_(weights)
        return own(torch.from_numpy(encoding(valid.features[: valid.offsets[1]]))).detach().diff(dim=0)

    moved = (gaps(alone.best) - gaps(copy.deepcopy(network).flatten())).norm()
    assert (gaps(shared[0].best) - gaps(alone.best)).norm() < 1e-3 * moved
    assert shared[0].history == pytest.approx(alone.history, abs=1e-3)
