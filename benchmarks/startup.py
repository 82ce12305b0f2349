"""How long `rerank --help` takes, and a warm `rerank serve` with 500 trees until it is ready."""

import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.machine import cpu_name, print_table
from benchmarks.scoring import prepare
from benchmarks.servers import SERVE, started
from rerank_server.core.model_store import load_trees, save_model

N_RUNS = 5


def help_seconds() -> float:
    begun = time.perf_counter()
    subprocess.run([SERVE[0], "--help"], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - begun


def ready_seconds(*options: object) -> float:
    begun = time.perf_counter()
    with started(*SERVE, *options):
        return time.perf_counter() - begun


def row(name: str, measure: Callable[[], float]) -> tuple[str, ...]:
    _, *times = (measure() for _ in range(1 + N_RUNS))
    return name, f"{statistics.median(times):.2f}", f"{max(times):.2f}"


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        save_model(load_trees(prepare(64, 136, 0.0) / "lightgbm.txt"), model := Path(scratch) / "ltr")
        cases = {
            "rerank --help": help_seconds,
            "rerank serve": lambda: ready_seconds("--model", model),
            "rerank serve, with HTTP": lambda: ready_seconds("--model", model, "--http-port", 0),
        }
        print(cpu_name())
        print_table(["Command", "Median, s", "Longest, s"], (row(*each) for each in cases.items()))


if __name__ == "__main__":
    main()
