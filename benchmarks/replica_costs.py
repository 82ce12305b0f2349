"""What the OpenSearch event store costs a replica and the cluster, on one local node with one shard.

Searches are generated: ten hits of a million documents, a bandit's record, and a click on every other one.
"""

import argparse
import os
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
from opensearchpy import OpenSearch

from benchmarks import experiment_live as live
from benchmarks import experiment_world as world
from benchmarks.machine import cpu_name, print_table
from rerank_cli.local.node import LocalNode, local_opensearch
from rerank_server.core.events import Event
from rerank_server.core.weights import spell_weights
from rerank_server.experiments.learner import Learner
from rerank_server.experiments.settings import BanditConfig
from rerank_server.experiments.store import Impression
from tests.experiments.world import sent

# A worker with 2,000 searches a second writes this many at once, and sends four such writes in one call.
WRITE, WRITES_A_CALL, EVENTS_A_WRITE = 100, 4, 10


def generate(n_searches: int, rng: np.random.Generator) -> tuple[list[Impression], list[Event]]:
    spellings = [spell_weights(each) for each in world.CHOICES.values()]
    hashes, shown = (
        rng.integers(2**63, size=(n_searches, 2)).tolist(),
        rng.integers(10**6, size=(n_searches, 10)),
    )
    topics, chances = rng.zipf(1.2, n_searches).tolist(), rng.random(n_searches).tolist()
    pages = [
        Impression(
            *(str(uuid.uuid4()), world.NOW_MS + n, *hashes[n], f"desk lamp {topics[n]}"),
            **{"experiment": "live", "phase": 1, "arm": "learned", "model": "ltr", "model_version": "0" * 12},
            weights=spellings[n % 4],
            probability=chances[n],
            context={"device": world.DEVICES[n % 3]},
            shown=[f"doc-{each}" for each in shown[n].tolist()],
            ild=chances[-n],
            latency_us=300 + n % 200,
        )
        for n in range(n_searches)
    ]
    return pages, [Event("click", each.query_id, each.shown[2], each.time_ms, 12.5, 3) for each in pages[::2]]


def cpu_seconds(node: LocalNode) -> np.ndarray:
    """Return this process's and the node's."""
    fields = Path(f"/proc/{node.pid}/stat").read_text().rpartition(")")[2].split()
    return np.array([time.process_time(), (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")])


def measure(node: LocalNode, folder: Path, log: str, n_searches: int) -> None:
    pages, events = generate(n_searches, np.random.default_rng(0))
    client, now_ms, rows = OpenSearch(node.url, timeout=120), world.NOW_MS, []
    config = live.write_config(folder / "rerank.yaml", events={"store": {"url": node.url, "index": log}})

    def timed(name: str, n_records: int, work: Callable[[], object]) -> None:
        before = cpu_seconds(node)
        work()
        client.indices.refresh(index=f"{log}_*")
        seconds = cpu_seconds(node) - before
        rows.append(
            (name, *(f"{1e6 * each / n_records:.0f} µs, {n_records / each:,.0f}/s" for each in seconds))
        )

    def write(add: Callable, records: list, size: int) -> None:
        nonlocal now_ms
        send = store.chores(dict)[0].step
        for at in range(0, len(records), size):
            now_ms = records[at].time_ms
            add(records[at : at + size])
            if (at + size) % (WRITE * WRITES_A_CALL) == 0:
                send()
        sent(store)

    def learn() -> None:
        nonlocal now_ms
        now_ms += 3_600_000
        bandit = BanditConfig(context=["device"], choices=world.CHOICES)
        learner = Learner("live", "learned", bandit, list(world.CHOICES.values()), config.log)
        while learner.update(sent(store), now_ms):
            pass
        assert learner.latest(store).n_searches == n_searches

    with closing(config.open_store(lambda: now_ms)) as store:
        timed("Write an impression", len(pages), lambda: write(store.add_impressions, pages, WRITE))
        timed("Write an event", len(events), lambda: write(store.add_events, events, EVENTS_A_WRITE))
        lookups = []
        for each in pages[:: len(pages) // 500]:
            started = time.perf_counter()
            assert store.records.first_page(each.key, now_ms, 10).query_id == each.query_id
            lookups.append(time.perf_counter() - started)
        timed("Learn from a search and its events", len(pages), learn)
    if log == "warm-up":
        return
    print_table(("CPU for each, and so a core's rate", "Replica", "OpenSearch"), rows)
    client.indices.flush(index=f"{log}_*")
    for part, records in (("queries", pages), ("events", events)):
        found = client.indices.segments(index=f"{log}_{part}")["indices"].values()
        segments = [each for index in found for each in index["shards"]["0"][0]["segments"].values()]
        n_bytes = sum(each["size_in_bytes"] for each in segments if each["search"])
        print(f"Bytes in one copy of {part}: {n_bytes / len(records):.0f} each.")
    print(f"Bytes of an impression in the spool: {len(msgspec.json.encode(pages)) / len(pages):.0f}.")
    print(
        "A later page's look-up, ms: median {:.1f}, p99 {:.1f}".format(
            *1000 * np.percentile(lookups, [50, 99])
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=80_000)
    n_searches = parser.parse_args().searches
    print(f"{cpu_name()}, {os.cpu_count()} cores. {n_searches:,} searches.")
    with tempfile.TemporaryDirectory() as scratch, local_opensearch() as node:
        measure(node, Path(scratch), "warm-up", n_searches // 2)  # for the JVM's compiler
        measure(node, Path(scratch), "measured", n_searches)


if __name__ == "__main__":
    main()
