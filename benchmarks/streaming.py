"""Measures `rerank train` on a Parquet file of ten million rows and 136 features. It needs Linux.

Memory is the peak resident size of the whole process, as the kernel reports it.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.generated_files import mslr_shaped_file
from benchmarks.machine import cache_folder, cpu_name, print_table

# With no validation file or number of trees, a trial run holds out some queries first.
# The one here stops after a few trees.
CASES = {
    "fixed": "--n-estimators {trees}",
    "validated": "--n-estimators {trees} --valid {valid}",
    "trial": "--learning-rate 5 --patience 1",
}


def measure(*words: object) -> tuple[float, float]:
    """Return the seconds and the peak gigabytes of a command."""
    started = time.perf_counter()
    process = subprocess.Popen(
        [Path(sys.executable).with_name("rerank"), *map(str, words)], stdout=sys.stderr
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--trees", type=int, default=20)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--folder", type=Path, default=cache_folder(), help="for the files, 4 GB")
    args = parser.parse_args()
    # A child's peak starts at the size of its parent, so this process must stay small.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        data, valid = pool.starmap(
            mslr_shaped_file, [(args.folder, args.rows), (args.folder, args.rows // 20, 1)]
        )

    def row(case: str) -> list[str]:
        words = [word.format(trees=args.trees, valid=valid) for word in CASES[case].split()]
        with tempfile.TemporaryDirectory() as folder:
            seconds, gigabytes = measure("train", "--data", data, "--out", Path(folder) / "model", *words)
        return [CASES[case].format(trees=args.trees, valid="FILE"), f"{seconds:.0f}", f"{gigabytes:.2f}"]

    print(f"{cpu_name()}; {args.rows:,} rows, whose floats would take {args.rows * 136 * 4 / 1e9:.2f} GB")
    print_table(["Flags", "Seconds", "Peak GB"], map(row, args.cases))


if __name__ == "__main__":
    main()
