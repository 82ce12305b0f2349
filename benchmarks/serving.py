"""Times a gRPC call with 100 hits, 136 features and 500 trees, beside an empty echo and LightGBM."""

import sys
import time
from contextlib import ExitStack

import numpy as np

from benchmarks.machine import cpu_name, print_table
from benchmarks.scoring import prepare
from benchmarks.servers import SERVE, calls_a_second, request_for, started
from rerank_server import load_model

PEER = [sys.executable, "-m", "benchmarks.serving_peers"]


def main() -> None:
    model_file = (folder := prepare(64, 136, 0.0)) / "lightgbm.txt"
    names = load_model(model_file).feature_names
    requests = [request_for(rows, names) for rows in np.split(np.load(folder / "rows.npy"), 200)]
    commands = {
        "Echo": [*PEER, "echo"],
        "Ours": [*SERVE, "--model", model_file],
        "LightGBM": [*PEER, "lightgbm", model_file],
    }
    with ExitStack() as stack:
        servers = {name: stack.enter_context(started(*command)) for name, command in commands.items()}
        seconds: dict[str, list[float]] = {name: [] for name in servers}
        for _ in range(12):  # the servers take turns, and the first is a warm-up
            for name, server in servers.items():
                for request in requests:
                    begun = time.perf_counter()
                    server.call(request, timeout=5)
                    seconds[name].append(time.perf_counter() - begun)
        times = {name: np.percentile(each[len(requests) :], [50, 99]) * 1e6 for name, each in seconds.items()}
        rates = {name: calls_a_second(server, requests) for name, server in servers.items()}
    print(f"{cpu_name()}. One process each, which shares the machine with the callers.")
    print_table(
        ["Server", "p50, µs", "p99, µs", "p50 over the echo's", "Calls a second", "Over LightGBM's"],
        (
            [name, f"{p50:.0f}", f"{p99:.0f}", f"{p50 / times['Echo'][0]:.2f}x", f"{rates[name]:,.0f}",
             f"{rates[name] / rates['LightGBM']:.1f}x"]
            for name, (p50, p99) in times.items()
        ),
    )  # fmt: skip


if __name__ == "__main__":
    main()
