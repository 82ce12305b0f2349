"""Times a reranked search of the film demo beside plain searches, through a local OpenSearch.

The demo's index, 21 features and model, with `rerank serve` in a process of its own. One connection sends one
search at a time, the kinds taking turns on the held-out queries. A time runs from sending the request to
holding the reply's bytes; parsing them, which would cost a plain search for 100 hits most, is left out.
"""

import argparse
import http.client
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import polars as pl

from benchmarks.machine import cpu_name, print_table
from benchmarks.public_data import msrd_features
from rerank_cli.commands.training_run import train_and_save
from rerank_cli.demo.collection import read_collection
from rerank_cli.demo.run import indexed
from rerank_server.config import Config
from rerank_server.core.templates import render
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.pipeline import deploy
from rerank_trainer.datasets.feature_files import read_feature_file
from rerank_trainer.holdout import divide
from rerank_trainer.judgments import read_judgments
from rerank_trainer.lambdamart.params import Params

BASELINE = "plain, 100 hits"


@contextmanager
def film_demo(data: Path) -> Iterator[tuple[Config, list[str]]]:
    """Yield the deployed demo's config, and the queries that its model has not seen."""
    films, parts = (
        read_collection(data / "msrd"),
        divide(read_feature_file(msrd_features(data)), None, seed=0),
    )
    held_out = read_judgments([films.judgments]).table.filter(
        pl.col("query_id").is_in(parts.test.query_ids.tolist())
    )
    with tempfile.TemporaryDirectory() as folder, indexed(films, Path(folder)) as config:
        train_and_save(parts, Params(), Path(folder) / "models" / "ltr")
        command = [Path(sys.executable).with_name("rerank"), "serve", "--grpc-port=0", "--json"]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as server:
            try:
                deploy(Cluster(config), config, json.loads(server.stdout.readline())["grpc"])
                yield config, held_out["query"].unique(maintain_order=True).to_list()
            finally:
                server.terminate()


def searches(config: Config, text: str) -> dict[str, dict[str, Any]]:
    plain = {"query": render(config.first_stage, {"query": text})}
    reranked = plain | {"search_pipeline": config.pipeline_name, "ext": {"grpc_rerank": {"query": text}}}
    return {
        BASELINE: plain | {"size": 100},
        "reranked, 10 hits of a window of 100": reranked,
        "reranked, all 100 hits": reranked | {"size": 100},
        "plain, 10 hits": plain,
    }


def time_searches(config: Config, texts: list[str], n_turns: int) -> dict[str, list[float]]:
    """Return milliseconds by kind."""
    connection = http.client.HTTPConnection(urlsplit(config.opensearch.url).netloc)
    path, times, rng = f"/{config.opensearch.index}/_search", {}, random.Random(0)
    for turn in range(n_turns):
        kinds = list(searches(config, texts[turn % len(texts)]).items())
        for kind, search in rng.sample(kinds, len(kinds)):  # whichever is first warms the caches for the rest
            body, started = json.dumps(search).encode(), time.perf_counter()
            connection.request("POST", path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            reply = response.read()
            times.setdefault(kind, []).append((time.perf_counter() - started) * 1000)
            if response.status != 200 or ("ext" in search and b'"reranked":true' not in reply):
                raise RuntimeError(reply[-500:])
    connection.close()
    return {kind: times[kind] for kind, _ in kinds}


def report(times: dict[str, list[float]]) -> None:
    def row(kind: str) -> tuple[str, ...]:
        p50, p99 = np.percentile(times[kind], [50, 99])
        return kind, f"{p50:.2f}", f"{p99:.2f}", f"{p50 / np.median(times[BASELINE]):.2f}x"

    print(cpu_name())
    print_table(["Search", "p50, ms", "p99, ms", "p50 against plain 100"], map(row, times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="folder that holds msrd")
    parser.add_argument("--searches", type=int, default=2000, help="of each kind")
    parser.add_argument("--warm-up", type=int, default=4000, help="of each kind, for the JVM's compiler")
    args = parser.parse_args()
    with film_demo(args.data) as (config, texts):
        # Apart, so that no timed query finds its fuzzy words remembered from its own warm-up.
        time_searches(config, texts[1::2], args.warm_up)
        report(time_searches(config, texts[::2], args.searches))


if __name__ == "__main__":
    main()
