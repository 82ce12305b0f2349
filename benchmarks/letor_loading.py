"""Time the loading of a LETOR file against LightGBM's and scikit-learn's loaders.

    python -m benchmarks.letor_loading [--megabytes 1000]

The file is generated in the shape of MSLR-WEB: 136 features, about half of them counts, and 120 rows a query.
LightGBM refuses `qid:`, so it gets the same rows without it. Its loader cannot be run apart from binning;
`max_bin=2` on a small sample makes that part as cheap as it can be. Each loader runs in a fresh process, with
its imports and warm-up outside the clock, on a file in the page cache. scikit-learn's has one thread; the
others use all cores.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.machine import cpu_name

N_FEATURES, ROWS_PER_QUERY, N_DISTINCT_ROWS = 136, 120, 4_801


def write_files(folder: Path, megabytes: float) -> int:
    """Write `letor.txt`, and `libsvm.txt` with its side file. Return the number of rows."""
    folder.mkdir()
    random = np.random.default_rng(0)
    entries = " ".join(f"{n + 1}:%{'.6f' if n % 2 else 'd'}" for n in range(N_FEATURES))
    values = random.lognormal(size=(N_DISTINCT_ROWS, N_FEATURES)) * random.choice([0.1, 1, 30], N_FEATURES)
    rows = [entries % tuple(row) for row in values.tolist()]
    n_queries = max(1, round(megabytes * 1e6 / ROWS_PER_QUERY / (np.mean([len(row) for row in rows]) + 12)))
    with (folder / "letor.txt").open("w") as letor, (folder / "libsvm.txt").open("w") as libsvm:
        for n in range(n_queries * ROWS_PER_QUERY):
            letor.write(f"{n % 5} qid:{n // ROWS_PER_QUERY + 1} {rows[n % N_DISTINCT_ROWS]}\n")
            libsvm.write(f"{n % 5} {rows[n % N_DISTINCT_ROWS]}\n")
    (folder / "libsvm.txt.query").write_text(f"{ROWS_PER_QUERY}\n" * n_queries)
    return n_queries * ROWS_PER_QUERY


def ours(folder: Path) -> int:
    from rerank_trainer.datasets.feature_files import read_feature_file

    return read_feature_file(folder / "letor.txt").n_rows


def lightgbm(folder: Path) -> int:
    from lightgbm import Dataset

    cheapest = {"verbose": -1, "max_bin": 2, "bin_construct_sample_cnt": 1000, "enable_bundle": False}
    return Dataset(folder / "libsvm.txt", params=cheapest).construct().num_data()


def scikit_learn(folder: Path) -> int:
    from sklearn.datasets import load_svmlight_file

    # With query_id=True it copies all earlier ids for each row, so it too gets the file without them.
    return load_svmlight_file(folder / "libsvm.txt", dtype=np.float32)[0].shape[0]


def measure(load: Callable[[Path], int], folder: Path, n_rows: int, repeats: int) -> tuple[float, float]:
    """Return the best time in seconds, and the process's peak megabytes after one load."""
    load(folder / "small")
    seconds, peaks = [], []
    for _ in range(repeats):
        start = time.perf_counter()
        assert load(folder / "large") == n_rows
        seconds.append(time.perf_counter() - start)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return min(seconds), peaks[0] / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=1000)
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_files(folder / "small", 0.1)
        n_rows = write_files(folder / "large", args.megabytes)
        size = (folder / "large" / "letor.txt").stat().st_size / 1e6
        print(
            f"{cpu_name()}, {os.cpu_count()} cores; {size:,.0f} MB, {n_rows:,} rows of {N_FEATURES} features"
        )
        our_seconds = None
        for name, load in {"Rerank Server": ours, "LightGBM": lightgbm, "scikit-learn": scikit_learn}.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, peak = process.submit(measure, load, folder, n_rows, args.repeats).result()
            our_seconds = our_seconds or seconds
            print(
                f"{name:14} {seconds:7.2f} s {seconds / our_seconds:6.1f}x our time {peak:7,.0f} MB at peak"
            )


if __name__ == "__main__":
    main()
