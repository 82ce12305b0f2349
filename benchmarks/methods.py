"""Compares every training method on the public sets' test parts, over five seeds, with default settings."""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from benchmarks.machine import print_table
from benchmarks.public_data import Fold, folds_of
from rerank_trainer.datasets.gains import choose_gain
from rerank_trainer.evaluation.conventions import CONVENTIONS, OURS
from rerank_trainer.evaluation.metrics import Metric, per_query
from rerank_trainer.evaluation.offline import rank_rows, score_rows
from rerank_trainer.fitting import RunOptions
from rerank_trainer.learners import params_class, train_model

METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "LambdaMART": ("lambdamart", {}),
    "LambdaRank": ("neural", {}),
    "Hybrid": ("hybrid", {}),
    "LambdaRank with attention": ("neural", {"attention": True}),
    "RankNet": ("neural", {"loss": "ranknet"}),
    "RankNet-L": ("neural", {"loss": "ranknet_l"}),
    "ListNet": ("neural", {"loss": "listnet"}),
    "ListNet, top 5": ("neural", {"loss": "listnet", "top_k": 5}),
    "ListMLE": ("neural", {"loss": "listmle"}),
    "RankingSVM": ("neural", {"loss": "hinge", "hidden": []}),
    "IRSVM": ("neural", {"loss": "irsvm", "hidden": []}),
    "RankBoost": ("rankboost", {}),
}
CLAIMS = [
    ("LambdaRank", "RankNet"),
    ("RankNet-L", "RankNet"),
    ("Hybrid", "LambdaMART"),
    ("Hybrid", "LambdaRank"),
]
# MeanNDCG and MAP on MQ2008, from the result files of LETOR 4.0.
PUBLISHED = {"ListNet": (0.4914, 0.4775), "RankBoost": (0.4850, 0.4775), "RankingSVM": (0.4832, 0.4696)}
MEASURES = [
    (Metric("ndcg", 10), OURS),
    (Metric("mean_ndcg"), CONVENTIONS["letor"]),
    (Metric("map"), CONVENTIONS["letor"]),
]


def measure(name: str, folds: list[Fold], seed: int) -> list[np.ndarray]:
    """Return [measure, test query] for each fold."""
    (method, settings), found = METHODS[name], []
    params = params_class(method).checked(**settings, random_state=seed)
    for train, valid, test in folds:
        scores = score_rows(test, train_model(train, valid, params, RunOptions(n_jobs=1)))
        rankings = (
            (metric, rank_rows(test, scores, choose_gain(train.labels), rules)) for metric, rules in MEASURES
        )
        found.append(np.array([per_query(*each) for each in rankings]))
    return found


def interval(values: np.ndarray, sign: str = "") -> str:
    half = stats.sem(values) * stats.t.ppf(0.975, len(values) - 1)
    return f"{values.mean():{sign}.4f} ± {half:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="folder that holds mq2008, ohsumed and msrd")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    args = parser.parse_args()
    sets = {name: folds_of(args.data, name) for name in ("mq2008", "ohsumed", "msrd")}
    means, by_query = {}, {}

    def row(method: str) -> list[str]:
        for name, folds in sets.items():
            started = time.process_time()
            runs = [measure(method, folds, seed) for seed in range(5)]
            means[method, name] = np.mean(
                [[np.nanmean(fold, axis=1) for fold in run] for run in runs], axis=1
            )
            by_query[method, name] = np.mean([np.hstack(run)[0] for run in runs], axis=0)
        seconds = (time.process_time() - started) / 5
        return [method, *(interval(means[method, name][:, 0]) for name in sets), f"{seconds:.1f}"]

    print("NDCG@10, with 95% intervals over seeds:")
    print_table(["Method", *sets, "CPU seconds on msrd"], map(row, args.methods))
    print("\nDifferences of the seeds' mean, with 95% intervals over queries:")
    differences = {
        f"{first} - {second}": [by_query[first, name] - by_query[second, name] for name in sets]
        for first, second in CLAIMS
        if {first, second} <= set(args.methods)
    }
    rows = (
        [title, *(interval(each[~np.isnan(each)], "+") for each in found)]
        for title, found in differences.items()
    )
    print_table(["", *sets], rows)
    print("\nMQ2008 under LETOR's own rules:")
    rows = (
        [
            method,
            interval(means[method, "mq2008"][:, 1]),
            ndcg,
            interval(means[method, "mq2008"][:, 2]),
            precision,
        ]
        for method, (ndcg, precision) in PUBLISHED.items()
        if method in args.methods
    )
    print_table(["Method", "MeanNDCG", "Published", "MAP", "Published"], rows)


if __name__ == "__main__":
    main()
