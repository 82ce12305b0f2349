"""Times training, binning included, on two threads: 100 trees of 64 leaves at a learning rate of 0.1.

Every other setting is the learner's default. Each run has a process of its own, and is warmed up on a small
set. Memory is the most that the run adds to its process, which already holds the data; it needs Linux.
"""

import argparse
import multiprocessing
import re
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import learners
from benchmarks.generated import mslr_shaped
from benchmarks.machine import cpu_name, print_table
from benchmarks.public_data import folds_of

SETTINGS = {"n_estimators": 100, "max_leaves": 64, "learning_rate": 0.1}
LEARNERS = {
    "ours": learners.ours,
    "ours-unsampled": partial(learners.ours, subsample=1, max_features=1, n_thresholds=255),
    "lightgbm": learners.lightgbm,
    "lightgbm-quantised": partial(learners.lightgbm, use_quantized_grad=True),
    "xgboost": learners.xgboost,
    "catboost": learners.catboost,
}
GENERATED = {"generated-350k": 350_000, "generated-3.5m": 3_500_000}


def _megabytes(key: str) -> float:
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(learner: str, name: str, data: Path) -> tuple[float, float, float]:
    """Return the seconds and the NDCG@10, as means over the folds, and the most megabytes."""
    if name in GENERATED:
        folds = [(mslr_shaped(GENERATED[name]), None, mslr_shaped(350_000, seed=1))]
    else:
        folds = folds_of(data, name)
    LEARNERS[learner](mslr_shaped(2000, n_features=8), **SETTINGS | {"n_estimators": 2})
    seconds, ndcgs, megabytes = [], [], []
    for train, _, test in folds:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, started = _megabytes("VmRSS"), time.perf_counter()
        score = LEARNERS[learner](train, **SETTINGS)
        seconds.append(time.perf_counter() - started)
        megabytes.append(_megabytes("VmHWM") - before)
        ndcgs.append(learners.ndcg_at_10(test, score))
    return np.mean(seconds), np.mean(ndcgs), max(megabytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="folder that holds mq2008 and msrd")
    parser.add_argument("--sets", nargs="+", default=["mq2008", "msrd", *GENERATED])
    parser.add_argument("--learners", nargs="+", choices=LEARNERS, default=list(LEARNERS))
    args = parser.parse_args()

    def rows(name: str) -> Iterator[tuple[str, ...]]:
        first = None
        for learner in args.learners:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seconds, ndcg, megabytes = pool.apply(measure, (learner, name, args.data))
            first = first or seconds
            yield (
                name,
                learner,
                f"{seconds:.2f}",
                f"{seconds / first:.1f}x",
                f"{ndcg:.4f}",
                f"{megabytes:.0f}",
            )

    print(cpu_name())
    names = [name for name in args.sets if args.data or name in GENERATED]
    print_table(
        ["Data", "Learner", "Seconds", "Ratio", "NDCG@10", "MB"],
        (row for name in names for row in rows(name)),
    )


if __name__ == "__main__":
    main()
