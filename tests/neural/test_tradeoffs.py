from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from rerank_server import RerankError
from rerank_trainer import LambdaMARTRanker, NeuralRanker
from rerank_trainer.datasets.arrays import dataset_from_arrays
from rerank_trainer.tradeoffs.labels import labels_named
from rerank_trainer.tradeoffs.mixer import pareto_weights
from tests.rankings import learnable, ndcg


def rivals(seed):
    X, y, qid = learnable(300, 20, seed=seed)
    return X, {"relevance": y, "click": 1.0 * (X[:, 2] > 0.8)}, qid


TRAIN, VALID, (X_TEST, Y_TEST, _) = map(rivals, range(3))
LEARNERS = {
    "trees": partial(LambdaMARTRanker, 150, learning_rate=0.05),
    "network": partial(NeuralRanker, epochs=15),
}


@pytest.fixture(params=LEARNERS)
def results(request):
    def on_test(tradeoff, cutoffs=(10, 10)):
        ranker = LEARNERS[request.param](tradeoff=tradeoff).fit(*TRAIN[:2], qid=TRAIN[2], eval_set=VALID)
        orders = np.argsort(-ranker.predict(X_TEST).reshape(-1, 20), axis=1)
        lists = [np.take_along_axis(2.0 ** each.reshape(-1, 20) - 1, orders, 1) for each in Y_TEST.values()]
        return [
            np.mean([ndcg(list(row), k) for row in rows if row.any()])
            for rows, k in zip(lists, cutoffs, strict=True)
        ]

    return on_test


def test_a_mix_moves_along_the_front_with_its_weights(results):
    relevance, click = zip(
        *(results({"mix": {"relevance": 1 - share, "click": share}}) for share in (0, 0.5, 1)), strict=True
    )
    assert relevance[0] > relevance[1] > relevance[2] and click[0] < click[1] < click[2]
    assert relevance[0] > 0.93 and click[2] > 0.98


def test_the_pareto_direction_raises_both(results):
    assert min(results("pareto:relevance,click")) > 0.7  # a random order gets about 0.45


@pytest.mark.parametrize("bound", [0.6, 0.85])
def test_a_constraint_holds_on_held_out_queries_and_costs_no_more_than_it_must(results, bound):
    relevance, click = results(f"at_least:click={bound}")
    assert bound <= click < bound + 0.1 and relevance > 0.65


def test_tiers_give_the_top_to_one_objective_and_the_rest_to_the_next(results):
    tiered, turned = (
        results(tiers, (10, 2)) for tiers in ("tiers:click=2,relevance=10", "tiers:relevance=2,click=10")
    )
    only_clicks = results("mix:click=1,relevance=0", (10, 2))
    assert tiered[1] > turned[1] + 0.2 and tiered[0] > only_clicks[0] + 0.1


@given(seed=st.integers(0, 9999), n=st.integers(2, 4))
def test_pareto_weights_give_the_shortest_mix_of_directions(seed, n):
    rng = np.random.default_rng(seed)
    lambdas = (rng.normal(size=(n, 6)) + rng.normal(size=6)) * 10.0 ** rng.integers(-3, 3, (n, 1))
    lengths = np.linalg.norm(lambdas, axis=1)
    directions, shares = lambdas / lengths[:, None], pareto_weights(lambdas) * lengths
    sums_to_one = {"type": "eq", "fun": lambda w: w.sum() - 1}
    best = minimize(
        lambda w: np.sum((w @ directions) ** 2), np.ones(n) / n, bounds=[(0, 1)] * n, constraints=sums_to_one
    )
    mix = shares / shares.sum() @ directions
    assert mix @ mix <= best.fun + 1e-6 and (directions @ mix >= -1e-9).all()


def test_freshness_and_diversity_come_from_the_features():
    X = {"days": [30, 2, np.nan, 9, 5], "brand": ["a", "a", "b", None, "a"]}
    data = dataset_from_arrays(X, np.zeros(5), [0, 0, 0, 0, 1])
    data = replace(data, provenance={"features": {"days": {"age": "released"}}})
    assert labels_named(data, "freshness") == pytest.approx([0, 1, np.nan, 0.5, 0], nan_ok=True)
    assert labels_named(data, "days") == pytest.approx([1, 0, np.nan, 0.5, 0], nan_ok=True)
    assert labels_named(data, "diversity") == pytest.approx([0.5, 0.5, 1, np.nan, 1], nan_ok=True)


@pytest.mark.parametrize(
    "tradeoff, message",
    [
        ("blend:relevance=1,click=1", "tradeoff.blend: unknown key"),
        ("mix:relevance=1,click=-1", "tradeoff.mix.click"),
        ("mix:relevance=1", "two or more"),
        ("tiers:click=10,relevance=3", "from the top"),
        ("pareto:relevance,clicks", 'Did you mean "click"'),
        ("at_least:f6=0.9999,click=0.9", "No model holds the constraint"),
    ],
)
def test_a_bad_tradeoff_says_why(tradeoff, message):
    with pytest.raises(RerankError, match=message):
        LambdaMARTRanker(20, tradeoff=tradeoff).fit(*TRAIN[:2], qid=TRAIN[2])
