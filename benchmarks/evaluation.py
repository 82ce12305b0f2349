"""Times evaluation against ranx and pytrec_eval: python -m benchmarks.evaluation

Every tool computes the same five means, which must agree. ranx is installed apart: pip install ranx
"""

import time
import warnings
from collections.abc import Callable

import numpy as np
import pytrec_eval
import ranx

from benchmarks.machine import cpu_name
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.gains import Gain
from rerank_trainer.evaluation.conventions import find_convention
from rerank_trainer.evaluation.metrics import parse_metrics
from rerank_trainer.evaluation.offline import mean_metrics, rank_rows
from rerank_trainer.evaluation.runs import evaluate_run

METRICS = {
    "ndcg@10": "ndcg_cut_10",
    "map": "map",
    "mrr": "recip_rank",
    "precision@10": "P_10",
    "recall@100": "recall_100",
}
# Queries, hits of each, and how many of those are judged.
SHAPES = ((20_000, 24, 24), (5_000, 120, 120), (1_000, 1_000, 200))
N_RUNS = 5

Tool = Callable[[], list[float]]


def contests(n_queries: int, n_hits: int, n_judged: int) -> dict[str, dict[str, Tool]]:
    """Return each tool's call from two starting points.

    "dictionaries": all start from the same two dictionaries, and their own conversions are timed.
    "prepared": each has built whatever it can build from the judgments, and is given a new model's scores in
    the form that it takes them: an array for us, a dictionary for pytrec_eval, and for ranx a finished `Run`,
    whose sorting is not timed.
    """
    rng = np.random.default_rng(0)
    labels = rng.choice(4, (n_queries, n_hits), p=[0.7, 0.15, 0.1, 0.05]) * (np.arange(n_hits) < n_judged)
    # Distinct scores, since ranx breaks ties in another way.
    scores = (labels + rng.normal(size=labels.shape)).argsort().argsort() / n_hits
    doc_ids = np.array(
        [[f"doc{at}" for at in rng.choice(10**7, n_hits, replace=False)] for _ in labels], object
    )
    judgments, run = (
        {f"q{at}": dict(zip(doc_ids[at, :n], row[:n].tolist(), strict=True)) for at, row in enumerate(values)}
        for values, n in ((labels, n_judged), (scores, n_hits))
    )
    qid = np.repeat(np.arange(n_queries), n_hits)
    dataset = RankingDataset.from_rows(
        np.zeros((len(qid), 1)), labels.ravel(), qid, ["f"], doc_ids=doc_ids.ravel()
    )

    def ours() -> list:
        ranked = rank_rows(dataset, scores.ravel(), Gain("linear"), find_convention("trec_eval"))
        return list(mean_metrics(ranked, parse_metrics(METRICS)).values())

    def new_evaluator() -> pytrec_eval.RelevanceEvaluator:
        return pytrec_eval.RelevanceEvaluator(judgments, set(METRICS.values()))

    def by_pytrec_eval(evaluator: pytrec_eval.RelevanceEvaluator) -> list[float]:
        results = evaluator.evaluate(run).values()
        return [sum(result[name] for result in results) / n_queries for name in METRICS.values()]

    def by_ranx(qrels: ranx.Qrels, scored: ranx.Run) -> list[float]:
        return list(ranx.evaluate(qrels, scored, list(METRICS), save_results_in_run=False).values())

    evaluator, qrels, scored = new_evaluator(), ranx.Qrels(judgments), ranx.Run(run)
    return {
        "dictionaries": {
            "ours": lambda: list(
                evaluate_run(judgments, run, list(METRICS), convention="trec_eval").values()
            ),
            "pytrec_eval": lambda: by_pytrec_eval(new_evaluator()),
            "ranx": lambda: by_ranx(ranx.Qrels(judgments), ranx.Run(run)),
        },
        "prepared": {
            "ours": ours,
            "pytrec_eval": lambda: by_pytrec_eval(evaluator),
            "ranx": lambda: by_ranx(qrels, scored),
        },
    }


def best_seconds(tools: dict[str, Tool]) -> dict[str, float]:
    """The tools take turns, after a run that compiles them and checks their answers."""
    answers = [tool() for tool in tools.values()]
    assert np.allclose(answers, answers[0], atol=1e-9), answers
    best = dict.fromkeys(tools, np.inf)
    for _ in range(N_RUNS):
        for name, tool in tools.items():
            started = time.perf_counter()
            tool()
            best[name] = min(best[name], time.perf_counter() - started)
    return best


def main() -> None:
    warnings.filterwarnings("ignore", module="ranx")
    print(f"{cpu_name()}; best of {N_RUNS}; ranx on all cores, the others on one")
    for shape in SHAPES:
        for start, tools in contests(*shape).items():
            seconds = best_seconds(tools)
            ours = seconds.pop("ours")
            rivals = ", ".join(
                f"{name} {1000 * each:.0f} ms ({each / ours:.1f}x)" for name, each in seconds.items()
            )
            print(
                f"{shape[0]:,} queries of {shape[1]:,} hits, {start}: ours {1000 * ours:.0f} ms, {rivals}",
                flush=True,
            )


if __name__ == "__main__":
    main()
