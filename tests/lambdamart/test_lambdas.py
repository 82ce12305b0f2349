import itertools
import math

import numba
import numpy as np
import pytest

from rerank_trainer.evaluation.metrics import Metric
from rerank_trainer.lambdamart.lambdas import metric_of_order, new_scratch, query_lambdas, sort_query
from rerank_trainer.lambdamart.objective import make_lists
from tests.rankings import average_precision, err, ndcg


@numba.njit
def run(lists, scores, scratch, lambdas, hessians):
    sort_query(scores, np.int64(0), len(scores), np.int64(0), scratch)
    query_lambdas(lists, np.int64(0), scores, scratch, lambdas, hessians)
    return metric_of_order(lists, np.int64(0), scratch.order)


def by_swapping(measure, gains, scores, weights):
    """Swap every pair, measure the metric again, and apply RankNet's formulas."""
    order = np.argsort(-scores).tolist()
    before, lambdas, hessians, pulled = (
        measure(gains[order].tolist()),
        np.zeros(len(gains)),
        np.zeros(len(gains)),
        0,
    )
    for i, j in itertools.combinations(range(len(order)), 2):
        swapped = list(order)
        swapped[i], swapped[j] = swapped[j], swapped[i]
        good, bad = sorted((order[i], order[j]), key=lambda row: -gains[row])
        gap = float(scores[good] - scores[bad])
        change = (
            (i < 32)
            * abs(measure(gains[swapped].tolist()) - before)
            * math.sqrt(weights[good] * weights[bad])
        )
        change /= abs(gap) + 0.01
        wrong = 1 / (1 + math.exp(gap))
        lambdas[[good, bad]] += change * wrong, -change * wrong
        hessians[[good, bad]] += change * wrong * (1 - wrong)
        pulled += 2 * change * wrong
    scale = math.log2(1 + pulled) / pulled if pulled else 1
    return before, scale * lambdas, scale * hessians


@pytest.mark.parametrize("size", [2, 15, 16, 17, 40])
@pytest.mark.parametrize("target", ["ndcg", "ndcg@3", "ndcg@20", "err", "err@10", "map", "map@10"])
def test_lambdas_equal_a_naive_swap_of_the_metric(target, size):
    rng, metric = np.random.default_rng(size), Metric.parse(target)
    gains = rng.permutation(np.r_[0, 7, rng.choice([0, 0, 0.5, 1, 3, 7], size - 2)])
    scores, weights = rng.normal(size=size).astype(np.float32) * 2, rng.uniform(0.5, 2, size)
    measure = {
        "ndcg": lambda ordered: ndcg(ordered, metric.k),
        "err": lambda ordered: err(ordered, metric.k, 7),
        "map": lambda ordered: average_precision(ordered, metric.k),
    }[metric.name]
    lambdas, hessians = np.zeros((2, size), np.float32)
    lists = make_lists(metric, gains, np.array([0, size]), weights)
    value = run(lists, scores, new_scratch(size), lambdas, hessians)
    expected = by_swapping(measure, gains, scores, weights)
    for found, wanted in zip((value, lambdas, hessians), expected, strict=True):
        assert found == pytest.approx(wanted, rel=2e-4, abs=2e-6)


@pytest.mark.parametrize("size", [100, 3000])
def test_rows_are_sorted_and_extreme_scores_give_finite_lambdas(size):
    rng, scratch = np.random.default_rng(0), new_scratch(size)
    scores = rng.choice([-1e6, -2.5, -0.0, 0.0, 1e-9, 3, 1e6], size).astype(np.float32)
    lists = make_lists(Metric("ndcg"), rng.choice([0.0, 1.0], size), np.array([0, size]))
    lambdas, hessians = np.zeros((2, size), np.float32)
    run(lists, scores, scratch, lambdas, hessians)
    assert sorted(scratch.order[:size]) == list(range(size))
    assert (np.diff(scores[scratch.order[:size]]) <= 0).all()
    assert np.isfinite([lambdas, hessians]).all() and lambdas.any()
