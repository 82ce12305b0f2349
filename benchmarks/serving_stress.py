"""Overload, inputs past the limits, start-up and idle cost, and memory over a million requests."""

import argparse
import gc
import http.client
import os
import resource
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.machine import cpu_name, print_table
from benchmarks.scoring import prepare
from benchmarks.servers import SERVE, Server, calls_a_second, request_for, started
from rerank_server.api.v1 import rerank_pb2 as pb
from rerank_server.core.model_store import load_trees, save_model
from rerank_server.core.trees.forest import Forest
from rerank_server.core.trees.model import TreeModel

SPARE_MEGABYTES = 512


def overload(folder: Path, model: TreeModel, requests: list[bytes]) -> None:
    """The model is made 30 times heavier, so that one Python caller can offer three times its capacity."""
    save_model(
        TreeModel(Forest.from_trees(model.forest.trees * 30, n_features=136), model.features),
        folder / "heavy",
    )
    first, *others = everywhere = sorted(os.sched_getaffinity(0))
    with started("taskset", "-c", first, *SERVE, "--model", folder / "heavy") as server:
        os.sched_setaffinity(0, others or everywhere)
        capacity = calls_a_second(server, requests)
        print(f"On one core it can answer {capacity:.0f} calls a second. Times are in ms.")
        header = [
            "Load",
            "Seconds",
            "Answered a second",
            "p50",
            "p99",
            "Refused a second",
            "p50",
            "p99",
            "Other",
            "Health p99",
        ]
        print_table(
            header,
            (
                [f"{load}x", seconds, *offer(server, requests, load * capacity, seconds)]
                for load, seconds in ((0.5, 4), (3, 4), (3, 16))
            ),
        )
        os.sched_setaffinity(0, everywhere)


def offer(server: Server, requests: list[bytes], rate: float, seconds: float) -> list[str]:
    """Send on a fixed schedule, whatever comes back, and count each time from when the call was due."""
    waits: dict[tuple[str, grpc.StatusCode], list[float]] = {}
    check, n_calls, ended = (
        health_pb2_grpc.HealthStub(server.channel).Check,
        int(rate * seconds),
        threading.Semaphore(0),
    )

    def record(kind: str, due: float, future: grpc.Future) -> None:
        waits.setdefault((kind, future.code()), []).append(1e3 * (time.perf_counter() - due))
        ended.release()

    start, futures = time.perf_counter(), []
    for n in range(n_calls):
        time.sleep(max((due := start + n / rate) - time.perf_counter(), 0))
        kind, call, message = (
            ("rank", server.call, requests[n % len(requests)])
            if n % 50
            else ("health", check, health_pb2.HealthCheckRequest())
        )
        futures.append(call.future(message, timeout=5))
        futures[-1].add_done_callback(partial(record, kind, due))
    for _ in futures:
        ended.acquire()
    cells, health = [], waits.pop(("health", grpc.StatusCode.OK))
    for code in (grpc.StatusCode.OK, grpc.StatusCode.RESOURCE_EXHAUSTED):
        found = waits.pop(("rank", code), [])
        cells += [
            f"{len(found) / seconds:.0f}",
            *(f"{np.percentile(found, at):.1f}" if found else "-" for at in (50, 99)),
        ]
    return [*cells, str(sum(map(len, waits.values()))), f"{np.percentile(health, 99):.1f}"]


def past_limits() -> Iterator[tuple[str, str, bytes]]:
    def message(**parts: object) -> bytes:
        return pb.RerankRequest(**parts).SerializeToString()

    def body(documents: bytes, more: bytes = b"") -> bytes:
        return b'{"query": "q", %s "documents": [%s]}' % (more, documents)

    yield "gRPC", "10,001 hits", message(ids=["1"] * 10_001)
    yield "gRPC", "10,001 features", message(columns=["a"] * 10_001)
    yield "gRPC", "10,001 fields", message(fields=[pb.Field()] * 10_001)
    yield "gRPC", "a query of 10 MB", message(query="a" * 10**7)
    yield "gRPC", "100,000 keys of context", message(context=dict.fromkeys(map(str, range(10**5)), ""))
    yield "gRPC", "10 million empty fields", message(fields=[pb.Field()]) * 10**7
    yield "gRPC", "a message of 64 MiB and a byte", bytes(2**26 + 1)
    yield "HTTP", "10,001 hits", body(b",".join([b'"a"'] * 10_001))
    yield "HTTP", "450,000 hits", body(b",".join([b"{}"] * 450_000))
    yield "HTTP", "5 million values", body(b'{"a": [%s0]}' % (b"0," * 5 * 10**6))
    yield "HTTP", "a million levels", body(b"[" * 10**6)
    yield "HTTP", "a query of 10 MB", b'{"query": "%s", "documents": []}' % (b"a" * 10**7)
    yield "HTTP", "a body of 16 MiB and a byte", bytes(2**24 + 1)


def limits(server: Server, request: bytes) -> None:
    def over_grpc(content: bytes) -> tuple[float, object]:
        call = server.call.future(content, timeout=30)  # which first copies the message
        return time.perf_counter(), call.code().name

    def over_http(content: bytes) -> tuple[float, object]:
        begun, address = time.perf_counter(), server.addresses["http"].removeprefix("http://")
        (connection := http.client.HTTPConnection(address)).request("POST", "/v1/rerank", content)
        return begun, connection.getresponse().status

    def row(interface: str, title: str, content: bytes) -> list[object]:
        times = []
        for _ in range(5):
            begun, status = (over_grpc if interface == "gRPC" else over_http)(content)
            times.append(1e3 * (time.perf_counter() - begun))
        return [interface, title, status, f"{np.median(times):.0f}", f"{max(times):.0f}"]

    cap, before = int(server.megabytes("VmData") + SPARE_MEGABYTES) * 2**20, server.megabytes()
    resource.prlimit(server.pid, resource.RLIMIT_DATA, (cap, cap))
    print(f"With {SPARE_MEGABYTES} MiB to spare. Times are of five tries, and include sending.")
    print_table(
        ["Interface", "Input", "Answer", "Median, ms", "Longest, ms"], (row(*each) for each in past_limits())
    )
    growth = server.megabytes("VmHWM") - before
    print(f"Memory peaked {growth:.0f} MiB higher. Then a call gave {over_grpc(request)[1]}.")


def endurance(folder: Path, model: TreeModel, rows: np.ndarray) -> None:
    """Every request has its own query, user and id, and is logged in an experiment."""
    save_model(model, folder / "ltr")
    arms = "{a: {share: 0.5, model: ltr}, b: {share: 0.5, model: first_stage}}"
    (folder / "rerank.yaml").write_text(f"models: {{ltr: ltr}}\nexperiment: {{name: long, arms: {arms}}}\n")
    common = request_for(rows[:10], model.feature_names)
    with started(*SERVE, "--config", folder / "rerank.yaml") as server, ThreadPoolExecutor(4) as callers:

        def send(numbers: range) -> None:
            for n in numbers:
                server.call(
                    common
                    + pb.RerankRequest(query=f"q{n}", user_id=f"u{n}", query_id=f"i{n}").SerializeToString()
                )

        def row(end: int) -> list[str]:
            list(callers.map(send, (range(end - 200_000 + at, end, 4) for at in range(4))))
            return [f"{end:,}", f"{server.megabytes():.0f}"]

        print_table(["Requests", "Memory, MiB"], map(row, range(200_000, 1_000_001, 200_000)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["overload", "limits", "endurance"])
    parts, prepared = parser.parse_args().parts, prepare(64, 136, 0.0)
    model, rows = load_trees(prepared / "lightgbm.txt"), np.load(prepared / "rows.npy")
    requests = [request_for(each, model.feature_names) for each in np.split(rows, 200)]
    print(cpu_name())
    gc.freeze()  # a full collection here would stall the schedule, and count against the server
    with tempfile.TemporaryDirectory() as scratch:
        if "overload" in parts:
            overload(Path(scratch), model, requests)
        if "limits" in parts:
            save_model(model, Path(scratch) / "ltr")
            begun = time.perf_counter()
            with started(*SERVE, "--model", Path(scratch) / "ltr", "--http-port", 0) as server:
                ready, before = time.perf_counter() - begun, server.cpu_seconds()
                time.sleep(5)
                idle = (server.cpu_seconds() - before) / 5
                print(f"Ready in {ready:.1f} s. Idle, it takes {idle:.2%} of a core.")
                limits(server, requests[0])
        if "endurance" in parts:
            endurance(Path(scratch), model, rows)


if __name__ == "__main__":
    main()
