"""Kills, freezes, restarts and reloads `rerank serve`, and fills its disk, under load through OpenSearch.

Every page is checked against one worked out from plain searches: the engine's, or that of the model which the
reply names. Every event that the server acknowledged is looked for in the log afterwards. Linux only.
"""

import argparse
import itertools
import json
import os
import random
import resource
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from opensearchpy import OpenSearch, OpenSearchException, helpers

from benchmarks.machine import cpu_name, print_table
from benchmarks.servers import workers_of
from rerank_cli.local.node import local_opensearch
from rerank_server import Client, load_model
from rerank_server.client import NoAnswerError
from rerank_server.config import load_config
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.model import Model
from rerank_server.core.model_store import save_model
from rerank_trainer import LambdaMARTRanker
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.pipeline import deploy

INDEX, WORDS = "faults", ("red", "alien", "night", "ship", "war")
N_DOCUMENTS, WINDOW, PAGE, N_WORKERS, N_SEARCHERS = 400, 50, 20, 2, 3
FEATURES = {"plot_bm25": {"query": {"match": {"plot": "{{query}}"}}}, "votes": {"field": "votes"}}
HOLD_SECONDS, PATIENCE_SECONDS = 1.2, 300
Page = list[tuple[str, float]]


@dataclass
class Tally:
    """`searches` holds each one's end and its outcome: a model's version, a fallback's code, or a fault."""

    searches: list[tuple[float, str]] = field(default_factory=list)
    acknowledged: set[str] = field(default_factory=set)
    refused: list[float] = field(default_factory=list)
    lost: set[str] = field(default_factory=set)
    faults: list[tuple[str, float, float]] = field(default_factory=list)
    versions: tuple[str, ...] = ()

    def outcomes(self, start: float = 0, end: float = np.inf) -> Counter[str]:
        return Counter(outcome for at, outcome in self.searches if start <= at < end)

    @property
    def harm(self) -> dict[str, int]:
        outcomes = self.outcomes()
        names = ("failed", "wrong page", "not the named model's scores")
        return {name: outcomes[name] for name in names} | {"acknowledged events lost": len(self.lost)}


class Server:
    """The `rerank serve` command, in a process group of its own."""

    def __init__(self, folder: Path, url: str, store: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.folder, self.address, self._models = folder, f"127.0.0.1:{port}", itertools.cycle("ab")
        self._settings = {
            "opensearch": {"url": url, "index": INDEX},
            "features": FEATURES,
            "pipeline": {"window": WINDOW},
            "server": {"grpc_port": port, "workers": N_WORKERS},
            "events": {"store": str(store)},
        }
        self.change_model()

    def change_model(self) -> None:
        self.model = self.folder / next(self._models)
        (self.folder / "draft").write_text(json.dumps(self._settings | {"models": {"ltr": str(self.model)}}))
        (self.folder / "draft").replace(self.folder / "rerank.yaml")

    def start(self) -> None:
        command = [Path(sys.executable).with_name("rerank"), "serve", "--json"]
        with (self.folder / "server.log").open("ab") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, stdout=subprocess.PIPE, stderr=log, start_new_session=True
            )
        with self.process.stdout as output:
            if not output.readline():
                raise RuntimeError((self.folder / "server.log").read_text()[-4000:])

    def signal_all(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def workers(self) -> list[int]:
        return workers_of(self.process.pid)

    def stop(self) -> None:
        self.process.terminate()
        if status := self.process.wait(PATIENCE_SECONDS):
            raise RuntimeError(f"The server exited with status {status} on SIGTERM.")

    def kill(self) -> None:
        workers = self.workers()
        self.signal_all(signal.SIGKILL)
        self.process.wait()
        wait_until(lambda: not any(map(_holds_files, workers)), "the killed workers to free the port")


def _holds_files(pid: int) -> bool:
    with suppress(OSError):
        return any(any(task.glob("fd/*")) for task in Path(f"/proc/{pid}/task").iterdir())
    return False


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up waiting for {what}.")
        time.sleep(0.05)


class Faults:
    """Each public method causes one fault, and returns once its cause is gone."""

    def __init__(self, server: Server, tally: Tally, disk: Path | None) -> None:
        self._server, self._tally, self._disk = server, tally, disk

    def kill_server(self) -> None:
        self._server.kill()
        self._server.start()

    def kill_worker(self) -> None:
        os.kill(random.choice(self._server.workers()), signal.SIGKILL)
        time.sleep(HOLD_SECONDS)

    def freeze_server(self) -> None:
        self._server.signal_all(signal.SIGSTOP)
        time.sleep(HOLD_SECONDS)
        self._server.signal_all(signal.SIGCONT)

    def freeze_worker(self) -> None:
        os.kill(worker := random.choice(self._server.workers()), signal.SIGSTOP)
        time.sleep(HOLD_SECONDS)
        os.kill(worker, signal.SIGCONT)

    def restart(self) -> None:
        self._server.stop()
        self._server.start()

    def reload(self) -> None:
        self._server.change_model()
        version, start = load_model(self._server.model).version, time.monotonic()
        self._server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: self._tally.outcomes(start)[version] > 10, "the new model to answer")

    def fill_disk(self) -> None:
        n_refused = len(self._tally.refused)
        with self._full_disk():
            wait_until(lambda: len(self._tally.refused) > n_refused + 10, "events to be refused")

    @contextmanager
    def _full_disk(self) -> Iterator[None]:
        if self._disk:
            with suppress(OSError), (self._disk / "ballast").open("wb", buffering=0) as ballast:
                while True:
                    ballast.write(bytes(2**16))
            yield
            (self._disk / "ballast").unlink()
            return
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        for pid in (workers := self._server.workers()):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, limits[1]))
        yield
        for pid in workers:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)


KINDS = [name for name in vars(Faults) if not name.startswith("_")]


def index_documents(client: OpenSearch) -> None:
    rng = random.Random(0)

    def text(most: int) -> str:
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    client.indices.create(index=INDEX, body={"settings": {"number_of_shards": 2, "number_of_replicas": 0}})
    documents = [
        {"_id": n, "title": text(5), "plot": text(9), "votes": rng.random()} for n in range(N_DOCUMENTS)
    ]
    helpers.bulk(client, documents, index=INDEX, refresh=True)


def train_opposites(folder: Path) -> list[Model]:
    """Model a likes votes and model b dislikes them, so a page of one never passes for the other's."""
    X, models = np.random.default_rng(0).random((2000, 2)), []
    for name, liking in (("a", X[:, 1]), ("b", 1 - X[:, 1])):
        ranker = LambdaMARTRanker(30).fit(X, np.round(X[:, 0] + 3 * liking), qid=np.arange(len(X)) // 20)
        models.append(ranker.model_.with_features(FeatureSet.from_json(FEATURES, name)))
        save_model(models[-1], folder / name)
    return models


def right_orders(client: OpenSearch, word: str, models: list[Model]) -> dict[str | None, Page]:
    """Return the window under each model's version, and under None the engine's, with no plugin."""

    def hits(field: str, size: int) -> list[dict[str, Any]]:
        return client.search(index=INDEX, body={"query": {"match": {field: word}}, "size": size})["hits"][
            "hits"
        ]

    window, plots = hits("title", WINDOW), {hit["_id"]: hit["_score"] for hit in hits("plot", N_DOCUMENTS)}
    X = np.float32([[plots.get(hit["_id"], np.nan), hit["_source"]["votes"]] for hit in window])
    orders: dict[str | None, Page] = {None: [(hit["_id"], hit["_score"]) for hit in window]}
    for model in models:
        scored = zip((hit["_id"] for hit in window), model.score(X).tolist(), strict=True)
        orders[model.version] = sorted(scored, key=lambda pair: -pair[1])
    return orders


def checked_search(client: OpenSearch, word: str, start: int, orders: dict[str | None, Page]) -> str:
    body = {"query": {"match": {"title": word}}, "from": start, "size": PAGE, "_source": False}
    body |= {"search_pipeline": f"{INDEX}-rerank", "ext": {"grpc_rerank": {"query": word}}}
    try:
        reply = client.search(index=INDEX, body=body)
    except OpenSearchException:
        return "failed"
    if reply["timed_out"] or reply["_shards"]["failed"]:
        return "failed"
    report, hits = reply["ext"]["grpc_rerank"], reply["hits"]["hits"]
    expected = orders.get(report.get("model_version"), [])[start : start + PAGE]
    if [hit["_id"] for hit in hits] != [doc for doc, _ in expected] or any("fields" in hit for hit in hits):
        return "wrong page"
    scores = [hit["_score"] - report.get("score_offset", 0) for hit in hits]
    if not np.allclose(scores, [score for _, score in expected], rtol=0, atol=1e-4):
        return "not the named model's scores"
    return report.get("model_version") or report["reason"].partition(":")[0]


def reached_workers(client: OpenSearch) -> set[str]:
    (node,) = client.transport.perform_request("GET", "/_plugins/_grpc_rerank/stats")["nodes"].values()
    connections = node["servers"][f"{INDEX}-rerank"]["connections"]
    return {each["worker"] for each in connections if each["state"] == "ready"} - {"0"}


@contextmanager
def under_load(
    client: OpenSearch, server: Server, models: list[Model], tally: Tally, per_second: float
) -> Iterator[None]:
    orders, stopping = {word: right_orders(client, word, models) for word in WORDS}, threading.Event()

    def search() -> None:
        while not stopping.wait(random.expovariate(per_second / N_SEARCHERS)):
            word = random.choice(WORDS)
            outcome = checked_search(client, word, random.choice([0, PAGE]), orders[word])
            tally.searches.append((time.monotonic(), outcome))

    def send_events() -> None:
        with Client(server.address, timeout_ms=500) as sender:
            for query_id in itertools.takewhile(
                lambda _: not stopping.wait(0.02), map(str, itertools.count())
            ):
                try:
                    sender.send_events([{"action_name": "click", "query_id": query_id}])
                    tally.acknowledged.add(query_id)
                except NoAnswerError:
                    tally.refused.append(time.monotonic())

    with ThreadPoolExecutor(N_SEARCHERS + 1) as threads:
        running = [threads.submit(job) for job in (*[search] * N_SEARCHERS, send_events)]
        try:
            yield
        finally:
            stopping.set()
        for each in running:
            each.result()


def run(url: str, folder: Path, n_rounds: int, per_second: float = 60, disk: Path | None = None) -> Tally:
    """Cause each kind of fault once a round, in a random order."""
    client = OpenSearch(url, timeout=PATIENCE_SECONDS, max_retries=0, pool_maxsize=N_SEARCHERS + 1)
    index_documents(client)
    models = train_opposites(folder)
    server = Server(folder, url, (disk or folder) / "events.db")
    tally, config = (
        Tally(versions=tuple(model.version for model in models)),
        load_config(folder / "rerank.yaml"),
    )
    faults = Faults(server, tally, disk)

    def wait_until_sound() -> None:
        start, n_events = time.monotonic(), len(tally.acknowledged)
        wait_until(lambda: len(tally.acknowledged) > n_events, "an event to be stored")
        wait_until(lambda: tally.outcomes(start).keys() & tally.versions, "a search to be reranked")
        wait_until(lambda: len(reached_workers(client)) == N_WORKERS, "calls to reach every worker")

    server.start()
    try:
        deploy(Cluster(config), config, server.address)
        with under_load(client, server, models, tally, per_second):
            wait_until_sound()
            for kind in (kind for _ in range(n_rounds) for kind in random.sample(KINDS, len(KINDS))):
                start = time.monotonic()
                getattr(faults, kind)()
                tally.faults.append((kind, start, time.monotonic()))
                wait_until_sound()
            server.kill()  # so that no orderly end can save an event that was not yet on disk
    finally:
        server.signal_all(signal.SIGKILL)
    store = config.open_store()
    lines = (line for batch in store.read("events") for line in batch.lines.splitlines())
    tally.lost = tally.acknowledged - {json.loads(line)["query_id"] for line in lines}
    store.close()
    return tally


def report(tally: Tally) -> None:
    by_kind: dict[str, list[tuple[Counter[str], float, float]]] = defaultdict(list)
    searches = sorted(tally.searches)
    next_starts = [start for _, start, _ in tally.faults[1:]] + [tally.faults[-1][2] + HOLD_SECONDS]
    for (kind, start, end), until in zip(tally.faults, next_starts, strict=True):
        back = next(at for at, outcome in searches if at >= end and outcome in tally.versions)
        waits = [at for at, outcome in searches if start <= at < end and outcome == "deadline_exceeded"]
        by_kind[kind].append((tally.outcomes(start, until), max(waits, default=start) - start, back - end))

    def row(kind: str) -> tuple[object, ...]:
        counts, waited, back = zip(*by_kind[kind], strict=True)
        total = sum(counts, Counter())
        n_fell_back = total.total() - sum(total[version] for version in tally.versions)
        spans = (f"{statistics.median(each):.2f} / {max(each):.2f}" for each in (waited, back))
        return kind.replace("_", " "), len(counts), total.total(), n_fell_back, *spans

    print(cpu_name())
    timings = ["Last missed deadline, s (median / worst)", "Reranking again after, s (median / worst)"]
    print_table(["Fault", "Times", "Searches", "Fell back", *timings], map(row, KINDS))
    print(f"\n{len(searches):,} searches: {dict(tally.outcomes())}")
    print(f"{len(tally.acknowledged):,} events acknowledged and {len(tally.refused):,} refused\n{tally.harm}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help=f"each has {len(KINDS)} faults")
    parser.add_argument("--rate", type=float, default=60, help="searches a second, at most")
    parser.add_argument(
        "--disk",
        type=Path,
        help="an empty file system of about 200 MB to fill; without it, a file size limit stands in",
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, local_opensearch() as node:
        report(tally := run(node.url, Path(folder), args.rounds, args.rate, args.disk))
    sys.exit(any(tally.harm.values()))


if __name__ == "__main__":
    main()
