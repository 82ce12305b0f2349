import itertools

import numpy as np
import pandas as pd
import pytest

from rerank_trainer import RankBoostRanker
from tests.rankings import learnable


def plain_rankboost(X, y, qid, n_rounds):
    """The paper's algorithm, with a weight for every pair and every threshold tried."""
    better, worse = np.array(
        [(i, j) for i, j in itertools.permutations(range(len(y)), 2) if qid[i] == qid[j] and y[i] > y[j]]
    ).T
    rules = np.array(
        [
            np.where(np.isnan(x), missing, x > cut)
            for x in X.T
            for cut in np.unique(x[~np.isnan(x)])
            for missing in (0, 1)
        ],
        float,
    )
    weights, scores = np.full(len(better), 1 / len(better)), np.zeros(len(y))
    for _ in range(n_rounds):
        edges = (rules[:, better] - rules[:, worse]) @ weights
        best = np.abs(edges).argmax()
        step = 0.5 * np.log((1 + edges[best]) / (1 - edges[best])) * rules[best]
        scores += step
        weights *= np.exp(step[worse] - step[better])
        weights /= weights.sum()
    return scores


@pytest.mark.parametrize("seed", range(3))
def test_it_equals_the_algorithm_over_all_pairs(seed):
    X, y, qid = learnable(12, 10, 3, seed)
    X[::7, 1] = np.nan
    ranker = RankBoostRanker(15).fit(X, y, qid=qid)
    difference = ranker.predict(X) - plain_rankboost(X, y, qid, 15)
    assert np.ptp(difference.reshape(12, 10), axis=1).max() < 1e-5
    assert [len(tree) for tree in ranker.model_.forest.trees] == [3] * 15


def test_a_category_gets_a_stump_of_its_own():
    X = pd.DataFrame({"brand": ["a", "b", "c", None] * 20})
    scores = RankBoostRanker(5).fit(X, X["brand"] == "b", qid=np.arange(80) // 4).predict(X[:4])
    assert scores[1] > scores[0] == scores[2] == scores[3]


def test_it_stops_where_validation_is_best():
    (X, y, qid), valid = learnable(), learnable(seed=1)
    ranker = RankBoostRanker(60).fit(X, y, qid=qid, eval_set=valid)
    assert ranker.score(*valid[:2], qid=valid[2]) == pytest.approx(
        max(ranker.model_.facts["history"]), abs=1e-3
    )
