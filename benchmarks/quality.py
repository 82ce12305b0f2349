"""Compares NDCG@10 on the public sets' test parts, with every learner on its defaults."""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import learners
from benchmarks.machine import print_table
from benchmarks.public_data import folds_of

LEARNERS = ("ours", "lightgbm", "xgboost", "catboost")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="folder that holds mq2008, ohsumed and msrd")
    parser.add_argument("--sets", nargs="+", default=["mq2008", "ohsumed", "msrd"])
    parser.add_argument("--learners", nargs="+", choices=LEARNERS, default=LEARNERS)
    args = parser.parse_args()
    sets = [folds_of(args.data, name) for name in args.sets]

    def row(title: str, learn: Callable[..., learners.Scorer], **settings: int) -> list[str]:
        means = (
            np.mean(
                [learners.ndcg_at_10(test, learn(train, valid, **settings)) for train, valid, test in folds]
            )
            for folds in sets
        )
        return [title, *(f"{mean:.4f}" for mean in means)]

    rows = [row(name, getattr(learners, name)) for name in args.learners]
    rows += [row(f"ours, seed {seed}", learners.ours, random_state=seed) for seed in range(1, 5)]
    print_table(["Learner", *args.sets], rows)


if __name__ == "__main__":
    main()
