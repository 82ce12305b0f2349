"""Multi-task learning with few labels, and constraints, on the public sets' test queries."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.machine import print_table
from benchmarks.methods import interval
from benchmarks.public_data import Fold, folds_of
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.evaluation.offline import DEFAULT_METRIC
from rerank_trainer.fitting import RunOptions
from rerank_trainer.learners import params_class, train_model
from rerank_trainer.tradeoffs.front import Objectives

KEPT_SHARE, N_SEEDS = 0.05, 5
RIVAL = "rating"


def with_few_judgments(part: RankingDataset, rng: np.random.Generator) -> RankingDataset:
    """Keep the judgments of some queries, and give every row a simulated click that follows its judgment."""
    is_kept = np.repeat(rng.permutation(part.n_queries) < KEPT_SHARE * part.n_queries, part.sizes)
    clicks = rng.random(part.n_rows) < np.where(part.labels > 0, 0.4, 0.05)
    labels = np.where(is_kept, part.labels, np.nan)
    return replace(
        part, labels=np.nan_to_num(labels), further_labels={"relevance": labels, "click": 1.0 * clicks}
    )


def trained(fold: Fold, names: list[str], method: str, **settings: object) -> list[float]:
    model = train_model(*fold[:2], params_class(method).checked(**settings), RunOptions(n_jobs=1))
    return list(Objectives(model, names, fold[2], DEFAULT_METRIC, fold[0]).measure().values())


def few_labels(fold: Fold, seed: int) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    train, valid = (with_few_judgments(part, rng) for part in fold[:2])
    judged = [
        part.take(~np.isnan(part.further_labels["relevance"][part.offsets[:-1]])) for part in (train, valid)
    ]
    runs = {f"Single task, {method}": ((*judged, fold[2]), method, {}) for method in ("neural", "lambdamart")}
    for weights in (None, "uncertainty", "gradnorm"):
        runs[f"Multi-task, {weights or 'equal'} weights"] = (
            (train, valid, fold[2]),
            "multitask",
            {"task_weights": weights},
        )
    return {
        title: trained(parts, ["relevance"], method, random_state=seed, **settings)[0]
        for title, (parts, method, settings) in runs.items()
    }


def compare_tasks(name: str, folds: list[Fold]) -> None:
    runs = [[few_labels(fold, seed) for fold in folds] for seed in range(N_SEEDS)]
    means = np.mean([[list(each.values()) for each in run] for run in runs], axis=1).T
    rows = (
        [title, interval(each), interval(each - means[0], "+")]
        for title, each in zip(runs[0][0], means, strict=True)
    )
    print_table([f"{name}, with {KEPT_SHARE:.0%} of the judgments", "NDCG@10", "Change"], rows)
    print()


def constraints(fold: Fold) -> None:
    rows = (
        [
            method,
            bound or "none",
            *(
                f"{value:.4f}"
                for value in trained(
                    fold, [RIVAL, "relevance"], method, tradeoff=bound and {"at_least": {RIVAL: bound}}
                )
            ),
        ]
        for method in ("lambdamart", "neural")
        for bound in (None, 0.7, 0.8, 0.9)
    )
    print_table(["Method", "Bound", f"NDCG@10 of {RIVAL}", "NDCG@10 of relevance"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="folder that holds mq2008 and msrd")
    data = parser.parse_args().data
    for name in ("mq2008", "msrd"):
        compare_tasks(name, folds := folds_of(data, name))
    constraints(folds[0])


if __name__ == "__main__":
    main()
