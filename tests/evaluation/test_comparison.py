import math

import numpy as np
import pytest
from scipy import stats

from rerank_server import RerankError
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.gains import Gain
from rerank_trainer.evaluation.comparison import Comparison
from rerank_trainer.evaluation.metrics import parse_metrics
from rerank_trainer.evaluation.offline import rank_offline
from rerank_trainer.evaluation.statistics import estimate, paired_p_value


def compare(ranks, texts, metrics="mrr", label=1, **provenance):
    """Each query has one relevant document of four, which each ranker puts at the given rank."""
    qid = np.repeat(np.arange(len(texts)), 4)
    dataset = RankingDataset.from_rows(
        np.zeros((len(qid), 1)),
        np.tile([label, 0, 0, 0], len(texts)),
        qid.astype(str),
        ["f"],
        queries=np.array(texts)[qid],
        provenance=provenance,
    )
    scores = {name: np.ravel([[0.5 - rank, -1, -2, -3] for rank in each]) for name, each in ranks.items()}
    return Comparison(
        dataset, rank_offline(dataset, scores, Gain("linear")), parse_metrics([metrics]), Gain("linear")
    )


def test_the_interval_and_the_test_equal_scipys():
    rng = np.random.default_rng(0)
    before, after = rng.random(40), rng.random(40)
    expected, found = stats.ttest_rel(after, before), estimate(after - before, np.arange(40), lowest=-1)
    assert (found.low, found.high) == pytest.approx(tuple(expected.confidence_interval()))
    assert paired_p_value(after - before, np.arange(40)) == pytest.approx(expected.pvalue)


def test_variants_of_a_query_add_no_certainty():
    changes = np.random.default_rng(0).normal(0.05, 0.2, 20)
    repeated, groups = np.repeat(changes, 10), np.repeat(np.arange(20), 10)
    assert paired_p_value(repeated, groups) == pytest.approx(stats.ttest_1samp(changes, 0).pvalue)


def test_a_few_equal_changes_prove_little():
    assert paired_p_value(np.full(3, 0.5), np.arange(3)) == 2 / 2**3
    assert paired_p_value(np.zeros(30), np.arange(30)) == 1
    assert estimate(np.array([0.5]), np.array([0])).low is None


def test_equally_good_rankers_are_told_apart_at_most_at_the_stated_rate():
    rng, texts, n_false = np.random.default_rng(0), list(map(str, range(40))), 0
    for _ in range(200):
        found = compare({name: rng.integers(1, 5, 40) for name in "abcde"}, texts, "mrr,precision@2")
        n_false += any(
            each.verdict != "unclear" for row in found.overall.changes.values() for each in row.values()
        )
    assert n_false <= stats.binom.ppf(0.99, 200, 0.05)


def test_changes_types_and_lists_by_hand():
    texts = ["lamp", "desk", "red desk", "red lamp"]
    found = compare({"old": [2, 4, 1, 3], "new": [1, 1, 2, 3]}, texts).to_json()
    assert found["rankers"]["new"]["mrr"] == pytest.approx((1 + 1 + 1 / 2 + 1 / 3) / 4)
    change = found["changes"]["new"]["mrr"]
    assert change["mean"] == pytest.approx((1 / 2 + 3 / 4 - 1 / 2) / 4)
    assert (change["n_helped"], change["n_hurt"], change["verdict"]) == (2, 1, "unclear")
    by_type = {name: each["changes"]["new"]["mrr"]["mean"] for name, each in found["by_type"].items()}
    assert by_type == {"1 word": 5 / 8, "2 words": -1 / 4}
    assert [query["query"] for query in found["queries"]["new"]["helped"]] == ["desk", "lamp"]
    assert found["queries"]["new"]["hurt"] == [
        {"query_id": "2", "query": "red desk", "before": 1, "after": 0.5}
    ]


def test_the_users_types_replace_the_derived_ones():
    found = compare({"only": [1, 3, 1]}, ["a", "b", "c d"], "ndcg", types={"0": "brand", "1": "brand"})
    assert {name: each.means["only"]["ndcg"].mean for name, each in found.by_type.items()} == {
        "brand": (1 + 1 / math.log2(4)) / 2,
        "(none)": 1,
    }


def test_nothing_relevant_is_an_error():
    with pytest.raises(RerankError, match="relevant"):
        compare({"only": [1]}, ["a"], label=0)
