import math
import shutil

import ir_measures
import numpy as np
import pytest

from rerank_server import RerankError
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.feature_files import read_feature_file
from rerank_trainer.datasets.gains import Gain
from rerank_trainer.evaluation.conventions import find_convention
from rerank_trainer.evaluation.metrics import Metric, parse_metrics, per_query
from rerank_trainer.evaluation.offline import mean_metrics, rank_rows
from rerank_trainer.evaluation.ordering import order_by_score
from rerank_trainer.evaluation.runs import evaluate_run
from tests.rankings import err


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


def messy_run(seed):
    """Tied scores, unjudged hits, missed documents, short lists, negative grades and hopeless queries."""
    rng, judgments, run = np.random.default_rng(seed), {}, {}
    for query in map(str, range(1, 81)):
        judged, found = (rng.choice(30, rng.integers(1, 20), replace=False) for _ in range(2))
        judgments[query] = {f"d{doc}": int(rng.choice([-1, 0, 0, 0, 0, 1, 2, 4])) for doc in judged}
        run[query] = {f"d{doc}": float(rng.integers(-3, 4)) for doc in found}
    return judgments, run


@pytest.mark.parametrize("seed", range(3))
def test_the_trec_eval_convention_equals_ir_measures_on_a_messy_run(seed):
    judgments, run = messy_run(seed)
    names = {"ndcg": "nDCG", "map": "AP", "mrr": "RR"} | {
        f"{ours}@{k}": f"{theirs}@{k}"
        for ours, theirs in {"ndcg": "nDCG", "map": "AP", "precision": "P", "recall": "R"}.items()
        for k in (1, 5, 10, 100)
    }
    measures = {name: ir_measures.parse_measure(theirs) for name, theirs in names.items()}
    expected = ir_measures.pytrec_eval.calc_aggregate(measures.values(), judgments, run)
    found = evaluate_run(judgments, run, list(names), convention="trec_eval")
    assert found == pytest.approx({name: expected[measure] for name, measure in measures.items()}, abs=1e-9)


def untied(run):
    return {query: {doc: -rank for rank, doc in enumerate(hits)} for query, hits in run.items()}


def test_coverage_and_mrr_at_a_cutoff_equal_ir_measures():
    judgments, run = messy_run(0)
    expected = ir_measures.calc_aggregate(
        [ir_measures.Judged @ 10, ir_measures.RR @ 3], judgments, untied(run)
    )
    assert evaluate_run(
        judgments, untied(run), ["judged@10", "mrr@3"], convention="trec_eval"
    ) == pytest.approx(
        {"judged@10": expected[ir_measures.Judged @ 10], "mrr@3": expected[ir_measures.RR @ 3]}
    )


@pytest.mark.skipif(not shutil.which("perl"), reason="gdeval needs perl")
def test_err_and_exponential_ndcg_equal_gdeval():
    judgments, run = messy_run(0)
    judgments = {query: grades for query, grades in judgments.items() if max(grades.values()) > 0}
    run = untied({query: run[query] for query in judgments})
    measures = {"err@10": ir_measures.ERR @ 10, "ndcg@10": ir_measures.nDCG(dcg="exp-log2") @ 10}
    expected = ir_measures.gdeval.calc_aggregate(measures.values(), judgments, run)
    assert evaluate_run(judgments, run, list(measures)) == pytest.approx(
        {name: expected[measure] for name, measure in measures.items()}, abs=1e-5
    )


def test_the_letor_convention_gives_the_official_scripts_output(public_data):
    folder = public_data / "mq2008"
    dataset, scores = (
        read_feature_file(folder / "S5.txt"),
        np.loadtxt(folder / "evaluator-check/y_test_LETOR1.txt"),
    )
    lines = (folder / "evaluator-check/perf_test_LETOR1.txt").read_text().splitlines()
    printed = [cell for line in lines if line.startswith("Average") for cell in line.split()[1:]]
    cutoffs = ",".join(map(str, range(1, 11)))
    metrics = parse_metrics([f"precision@{cutoffs},map,ndcg@{cutoffs},mean_ndcg"])
    found = mean_metrics(rank_rows(dataset, scores, Gain("exponential"), find_convention("LETOR")), metrics)
    assert [f"{value:.4f}" for value in found.values()] == printed


def test_a_short_list_is_perfect_to_rank_eval_alone():
    judgments, run = {"q": {"a": 3, "b": 2, "c": 1}}, {"q": {"a": 1.0}}
    assert evaluate_run(judgments, run, ["ndcg@3", "precision@3"], convention="_rank_eval") == {
        "ndcg@3": 1,
        "precision@3": 1,
    }
    assert evaluate_run(judgments, run, ["ndcg@3", "precision@3"]) == pytest.approx(
        {"ndcg@3": 7 / (7 + 3 / math.log2(3) + 1 / 2), "precision@3": 1 / 3}
    )


def test_a_query_without_hits_scores_0_and_one_without_relevant_documents_follows_the_convention():
    judgments, run = {"found": {"a": 1}, "lost": {"a": 1}, "hopeless": {"a": 0}}, {"found": {"a": 1.0}}
    assert evaluate_run(judgments, run) == {"ndcg@10": 1 / 2}
    assert evaluate_run(judgments, run, convention="trec_eval") == {"ndcg@10": 1 / 3}
    assert evaluate_run({}, {}) == {"ndcg@10": None}


def test_negatives_that_were_added_for_training_are_not_judged():
    dataset = dataset_of([1, 0, 0, 0], [1] * 4, provenance={"only_positives": True})
    assert per_query(Metric("judged"), rank_rows(dataset, np.arange(4), Gain("linear"))).tolist() == [1 / 4]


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


def test_ties_keep_the_first_stages_order_as_they_do_in_the_server():
    dataset = dataset_of([0, 1, 2, 3], [1] * 4, first_stage_scores=np.array([2, 3, 0, 1]))
    assert rank_rows(dataset, np.array([5, 5, 9, 5]), Gain("linear")).gains.tolist() == [2, 1, 0, 3]


def test_rows_are_ordered_as_by_numpys_stable_sort():
    rng, offsets = np.random.default_rng(0), np.cumsum([0, *range(70), 1000])
    scores = rng.choice([np.nan, np.inf, -0.0, 1 + 1e-15, -1 - 1e-15, *range(-9, 9)], offsets[-1])
    expected = np.lexsort((-scores, np.repeat(np.arange(71), np.diff(offsets))))
    assert order_by_score(scores, offsets, "file").tolist() == expected.tolist()


def test_an_unknown_metric_is_named():
    with pytest.raises(RerankError, match='Did you mean "ndcg"'):
        Metric.parse("ndgc@10")
