"""The hardware that a figure comes from, and where benchmarks keep and print things."""

import itertools
import platform
from collections.abc import Iterable, Sequence
from pathlib import Path

import llvmlite.binding
from platformdirs import user_cache_path


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{models[0] if models else platform.processor()} ({llvmlite.binding.get_host_cpu_name()})"


def cache_folder() -> Path:
    return user_cache_path("rerank-server") / "benchmarks"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown."""
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
