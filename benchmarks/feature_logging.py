"""Times `log_features` beside loops of one search per query, on the film set in a local OpenSearch.

One loop asks our plugin for the same features. The other is what a team without a plugin writes: named
queries for the scores, and `_source` for the fields. Neither loop derives the features from what it fetched.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import polars as pl

from benchmarks.machine import cpu_name, print_table
from rerank_cli.demo.collection import read_collection
from rerank_cli.demo.run import indexed
from rerank_server.config import Config
from rerank_server.core.templates import render
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.feature_log import log_features
from rerank_trainer.cluster.pipeline import logging_pipeline
from rerank_trainer.cluster.searches import first_stage_search, judged_queries
from rerank_trainer.judgments import Judgments, read_judgments


def plugin_loop(config: Config, judgments: Judgments) -> None:
    client, pipeline = Cluster(config).client, logging_pipeline(config.feature_set, 1000)
    for query in judged_queries(judgments.table, 0):
        search = first_stage_search(config, query, among=list(query.grades), pipeline=pipeline)
        assert client.search(index=config.opensearch.index, body=search)["ext"]["grpc_rerank"]["request"]


def named_query_loop(config: Config, judgments: Judgments) -> None:
    client, features = Cluster(config).client, config.feature_set
    templates = {"first_stage": config.first_stage, **features.queries}
    named = [{"bool": {"must": template, "_name": name}} for name, template in templates.items()]
    for query in judged_queries(judgments.table, 0):
        clause = {
            "should": render(named, {"query": query.text}),
            "filter": {"ids": {"values": list(query.grades)}},
        }
        search = {
            "query": {"bool": clause},
            "size": len(query.grades),
            "_source": [path for path, _ in features.fields],
        }
        reply = client.search(
            index=config.opensearch.index, body=search, params={"include_named_queries_score": "true"}
        )
        assert reply["hits"]["hits"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="folder that holds msrd")
    parser.add_argument("--queries", type=int, default=2000, help="in each round")
    parser.add_argument(
        "--rounds", type=int, default=4, help="the best counts, since the first ones warm the JVM"
    )
    args = parser.parse_args()
    films = read_collection(args.data / "msrd")
    judgments = read_judgments([films.judgments])
    ids = judgments.table["query_id"].unique(maintain_order=True).shuffle(seed=0)
    ways: dict[str, Callable[[Config, Judgments], object]] = {
        "ours": log_features,
        "a loop through our plugin": plugin_loop,
        "a loop of named queries": named_query_loop,
    }
    best = dict.fromkeys(ways, float("inf"))
    with tempfile.TemporaryDirectory() as folder, indexed(films, Path(folder)) as config:
        for first in range(0, args.rounds * args.queries, args.queries):
            chosen = pl.col("query_id").is_in(ids[first : first + args.queries].to_list())
            part = replace(judgments, table=judgments.table.filter(chosen))
            for name, way in ways.items():
                started = time.perf_counter()
                way(config, part)
                best[name] = min(best[name], (time.perf_counter() - started) / args.queries)
    print(cpu_name())
    rows = [
        (name, f"{seconds * 1000:.2f}", f"{seconds / best['ours']:.1f}x") for name, seconds in best.items()
    ]
    print_table(["Logging", "ms a query", "Ratio"], rows)


if __name__ == "__main__":
    main()
