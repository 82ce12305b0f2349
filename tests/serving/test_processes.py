"""Reloads, workers and signals, on real processes."""

import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest

from benchmarks.servers import workers_of
from rerank_server import Client, RerankError
from rerank_server.core.model_store import save_model
from rerank_server.transport import worker
from tests.commands import RERANK, refusal
from tests.serving.calls import samples, worker_for
from tests.serving.stumps import DOCUMENTS, paying
from tests.waiting import eventually, is_running


def test_under_repeated_swaps_each_reply_is_one_models_and_old_ones_are_freed(tmp_path, monkeypatch):
    loaded, load = weakref.WeakSet(), worker.Worker._load
    monkeypatch.setattr(worker.Worker, "_load", lambda *args: (loaded.add(found := load(*args)), found)[1])
    rewards, done = {paying(n).version: n for n in range(1, 31)}, []

    def keep_calling(_):
        seen = set()
        while not done:
            ranking = client.rerank("", DOCUMENTS * 20)
            assert ranking.scores.tolist() == [rewards[ranking.model_version]] * 20 + [0] * 20
            seen.add(ranking.model_version)
        return seen

    with (
        worker_for(paying(1), tmp_path) as server,
        Client(server.grpc, timeout_ms=60_000) as client,
        ThreadPoolExecutor(6) as callers,
    ):
        calls = callers.map(keep_calling, range(6))
        try:
            for reward in range(2, 31):
                save_model(paying(reward), tmp_path / "ltr")
                assert client.reload() == {"ltr": paying(reward).version}
                assert client.rerank("", DOCUMENTS).scores[0] == reward
        finally:
            done.append(True)
        assert len(set().union(*calls)) > 5
        gc.unfreeze()
        eventually(lambda: (gc.collect(), len(loaded) == 1)[1])


@contextmanager
def two_workers(folder):
    save_model(paying(1), folder / "ltr")
    (folder / "rerank.yaml").write_text(
        "models: {ltr: ltr}\nserver: {workers: 2, grpc_port: 0, http_port: 0}"
    )
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            [RERANK, "serve", "--json"], cwd=folder, stdout=subprocess.PIPE, stderr=log
        ) as process,
    ):
        try:
            addresses = json.loads(process.stdout.readline())
            yield (
                process,
                addresses["grpc"],
                httpx.Client(
                    base_url=addresses["http"], trust_env=False, timeout=60, headers={"connection": "close"}
                ),
            )
        finally:
            process.terminate()


def rewards_at(address):
    """Each new client has its own connection, so twenty reach both workers."""
    rewards = set()
    for _ in range(20):
        with Client(address, timeout_ms=60_000) as client:
            rewards.add(float(client.rerank("", DOCUMENTS).scores[0]))
    return rewards


def versions_at(http):
    with suppress(httpx.TransportError):
        return [sample.labels["version"] for sample in samples(http, "rerank_model_info")]


@pytest.mark.skipif(sys.platform != "linux", reason="several workers need Linux")
def test_workers_share_the_load_reload_together_and_are_replaced(tmp_path):
    with two_workers(tmp_path) as (process, address, http):
        assert rewards_at(address) == {1}
        assert {sample.labels["worker"] for sample in samples(http, "rerank_requests_total")} == {"0", "1"}
        assert "already in use" in refusal("serve", "--grpc-port", address.split(":")[1], cwd=tmp_path)

        save_model(paying(2), tmp_path / "ltr")
        process.send_signal(signal.SIGHUP)
        eventually(lambda: versions_at(http) == [paying(2).version] * 2)

        (tmp_path / "ltr" / "forest.npz").write_bytes(b"cut short")
        with (
            Client(address, timeout_ms=60_000) as client,
            pytest.raises(RerankError, match="checksum is wrong"),
        ):
            client.reload()
        assert rewards_at(address) == {2}

        # The new worker finds other files than its sibling serves, and both must end with the same.
        save_model(paying(3), tmp_path / "ltr")
        os.kill(workers_of(process.pid)[0], signal.SIGKILL)
        eventually(lambda: versions_at(http) == [paying(3).version] * 2)
        assert rewards_at(address) == {3}

        pids = workers_of(process.pid)
        process.terminate()
        assert process.wait(60) == 0 and len(pids) == 2 and not any(map(is_running, pids))
    messages = [json.loads(line)["message"] for line in (tmp_path / "log").read_text().splitlines()]
    assert [text.split()[0] for text in messages if "checksum" not in text] == [
        "Reloaded",
        "Worker",
        "Reloaded",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="several workers need Linux")
def test_workers_end_when_their_supervisor_is_killed(tmp_path):
    with two_workers(tmp_path) as (process, _, _):
        pids = workers_of(process.pid)
        process.kill()
        eventually(lambda: len(pids) == 2 and not any(map(is_running, pids)))


CONFINED = """
import json, os, socket, subprocess, sys
from rerank_server import Client
assert os.getuid() and [name for _, name in socket.if_nameindex()] == ["lo"]
assert not any(os.access(path, os.W_OK) for path in ("/tmp", ".", sys.prefix, os.environ["HOME"], "/dev/shm"))
server = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE)
print(Client(json.loads(server.stdout.readline())["grpc"]).rerank("", [{"price": 1}, {"price": 99}]).order)
server.terminate()
sys.exit(server.wait())
"""


@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not on PATH")
def test_it_starts_read_only_without_root_a_home_or_a_network(tmp_path):
    save_model(paying(1), tmp_path / "ltr")
    confine = (
        "bwrap --unshare-all --die-with-parent --ro-bind / / --uid 1000 --clearenv --setenv HOME /nowhere"
    )
    serve = [RERANK, "serve", "--model", tmp_path / "ltr", "--http-port", "0", "--json"]
    devices = "--dev-bind /dev/null /dev/null --dev-bind /dev/urandom /dev/urandom"
    command = [*confine.split(), *devices.split(), sys.executable, "-c", CONFINED, *serve]
    assert subprocess.check_output(command, text=True) == "[1 0]\n"
