import math
from dataclasses import replace

import ir_measures
import numpy as np
import pytest

from rerank_server import RerankError
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.gains import Gain
from rerank_trainer.datasets.splits import hold_out, query_keys
from rerank_trainer.evaluation.metrics import Metric, per_query
from rerank_trainer.evaluation.offline import mean_metrics, rank_rows
from tests.rankings import err, learnable


def dataset_of(labels, qid, **rest):
    return RankingDataset.from_rows(
        np.zeros((len(labels), 1)), np.array(labels), np.array(qid), ["f1"], **rest
    )


@pytest.mark.parametrize(
    "ours, theirs",
    {
        "ndcg@5": "nDCG@5",
        "ndcg": "nDCG",
        "map": "AP",
        "map@3": "AP@3",
        "mrr": "RR",
        "precision@10": "P@10",
        "recall@4": "R@4",
    }.items(),
)
def test_metrics_equal_ir_measures(ours, theirs):
    rng = np.random.default_rng(0)
    dataset = dataset_of(rng.choice([0, 0, 0, 1, 2, 3], 400), np.sort(rng.integers(50, size=400)).astype(str))
    scores = rng.normal(size=400)
    qids = np.repeat(dataset.query_ids, dataset.sizes).tolist()
    qrels = [ir_measures.Qrel(q, str(row), int(dataset.labels[row])) for row, q in enumerate(qids)]
    run = [ir_measures.ScoredDoc(q, str(row), scores[row]) for row, q in enumerate(qids)]
    expected = {
        m.query_id: m.value for m in ir_measures.iter_calc([ir_measures.parse_measure(theirs)], qrels, run)
    }
    found = per_query(Metric.parse(ours), rank_rows(dataset, scores, Gain("linear")))
    assert np.nan_to_num(found) == pytest.approx([expected[q] for q in dataset.query_ids])


def test_err_by_hand():
    ranked = rank_rows(
        dataset_of([2, 0, 3, 1, 1], [1, 1, 1, 2, 2]), np.array([3, 2, 1, 2, 1]), Gain("exponential")
    )
    assert per_query(Metric("err", 3), ranked) == pytest.approx(
        [3 / 8 + 5 / 8 * 7 / 8 / 3, err([1, 1], 3, 7)]
    )


def test_the_ideal_counts_judged_documents_that_search_cannot_return():
    dataset = dataset_of([1, 0, 1], ["a", "a", "b"], provenance={"unreachable": {"a": [1.0]}})
    found = per_query(Metric("ndcg", 10), rank_rows(dataset, np.array([2, 1, 1]), Gain("linear")))
    assert found == pytest.approx([1 / (1 + 1 / math.log2(3)), 1])


def test_a_constant_scorer_gains_nothing_from_a_file_sorted_by_label():
    dataset = dataset_of(np.tile([1] + [0] * 19, 500), np.repeat(np.arange(500), 20))
    by_chance = sum(1 / math.log2(rank + 1) for rank in range(1, 11)) / 20
    found = mean_metrics(rank_rows(dataset, np.zeros(10_000), Gain("linear")))
    assert found["ndcg@10"] == pytest.approx(by_chance, abs=0.03)


def test_an_unknown_metric_is_named():
    with pytest.raises(RerankError, match='Did you mean "ndcg"'):
        Metric.parse("ndgc@10")


def test_a_query_is_known_again_under_another_id_and_row_order():
    X, y, qid = learnable(20)
    one, other = (
        RankingDataset.from_rows(X[::step], y[::step], qid[::step] + step, list("abcdef")) for step in (1, -1)
    )
    assert query_keys(one).tolist() == query_keys(other)[::-1].tolist()
    assert len(set(query_keys(one))) == 20
    texts = np.array(["Desk  lamp", "desk lamp", *map(str, range(18))])
    keys = query_keys(replace(one, queries=texts))
    assert all(hold_out(keys, 0.5, seed)[0] == hold_out(keys, 0.5, seed)[1] for seed in range(20))
