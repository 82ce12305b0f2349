"""Starts servers, and makes the calls that the serving benchmarks send them."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import numpy as np

from rerank_server.api.v1 import rerank_pb2 as pb

RERANK = f"/{pb.DESCRIPTOR.services_by_name['RerankService'].full_name}/Rerank"
SERVE = [Path(sys.executable).with_name("rerank"), "serve", "--grpc-port", 0, "--json"]


class Server(NamedTuple):
    """`call` takes and returns bytes, so that the client's own work is the same for every server."""

    pid: int
    addresses: dict[str, str]
    channel: grpc.Channel
    call: Any

    def megabytes(self, measure: str = "VmRSS") -> float:
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(measure)) / 1024

    def cpu_seconds(self) -> float:
        return (
            sum(
                int(path.read_text().split()[0])
                for path in Path(f"/proc/{self.pid}/task").glob("*/schedstat")
            )
            / 1e9
        )


@contextmanager
def started(*command: object) -> Iterator[Server]:
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        try:
            addresses = json.loads(process.stdout.readline())
            with grpc.insecure_channel(addresses["grpc"]) as channel:
                yield Server(
                    process.pid, addresses, channel, channel.unary_unary(RERANK, _registered_method=True)
                )
        finally:
            process.terminate()


def request_for(rows: np.ndarray, names: tuple[str, ...], **more: Any) -> bytes:
    """As the plugin sends it: with ids, first-stage scores and the columns' names."""
    return pb.RerankRequest(
        **{"query": "desk lamp", "query_id": "0" * 36, "time_ms": 0, **more},
        ids=[f"doc-{n}" for n in range(len(rows))],
        first_stage_scores=rows[:, 0].tobytes(),
        columns=names,
        matrix=rows.tobytes(),
    ).SerializeToString()


def calls_a_second(server: Server, requests: list[bytes], seconds: float = 4, n_callers: int = 8) -> float:
    def keep_calling(_: int) -> int:
        n_calls = 0
        while time.perf_counter() < end:
            server.call(requests[n_calls % len(requests)])
            n_calls += 1
        return n_calls

    end = time.perf_counter() + seconds
    with ThreadPoolExecutor(n_callers) as callers:
        return sum(callers.map(keep_calling, range(n_callers))) / seconds


def workers_of(pid: int) -> list[int]:
    """Return a server's worker processes. Any process may end while they are listed."""
    workers = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parent = int((path / "stat").read_text().rpartition(")")[2].split()[1])
            if parent == pid and b"spawn_main" in (path / "cmdline").read_bytes():
                workers.append(int(path.name))
    return sorted(workers)
