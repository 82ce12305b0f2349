"""The demo's steps. Each calls what the verb of the same name calls."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
from opensearchpy import helpers
from ruamel.yaml import YAML

from rerank_cli.commands.data import log_with_progress
from rerank_cli.commands.training_run import train_and_save
from rerank_cli.demo.collection import Collection, generated_shop, read_collection
from rerank_cli.demo.experiment import add_experiment, run_on_simulated_users
from rerank_cli.local.node import local_opensearch
from rerank_cli.output import note, progress_bar
from rerank_server.config import Config, load_config
from rerank_server.core.errors import RerankError
from rerank_server.reranker import Reranker
from rerank_server.scoring.first_stage import FIRST_STAGE
from rerank_server.transport.grpc_server import serving
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.pipeline import deploy, try_search
from rerank_trainer.cluster.searches import JudgedQuery, first_stage_search, judged_queries
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.gains import Gain, choose_gain
from rerank_trainer.datasets.groups import groups_by_best_document
from rerank_trainer.datasets.split_file import with_split
from rerank_trainer.evaluation.conventions import OURS
from rerank_trainer.evaluation.live import check_reranked, rank_live
from rerank_trainer.evaluation.offline import mean_metrics
from rerank_trainer.holdout import divide
from rerank_trainer.judgments import read_judgments
from rerank_trainer.lambdamart.params import Params

N_EXAMPLES, EXAMPLE_LENGTH = 3, 5


@contextmanager
def running_demo(data: Path | None) -> Iterator[dict[str, Any]]:
    """Yield the results while OpenSearch and the server still run."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rerank-demo-")))
        collection = read_collection(data) if data else generated_shop(folder)
        judgments = read_judgments([collection.judgments])
        note(f"Using {collection.description}.")

        config = stack.enter_context(indexed(collection, folder))
        cluster = Cluster(config)

        dataset, _ = log_with_progress(config, judgments)
        if collection.split:
            dataset = with_split(dataset, collection.split)
        elif data:  # real queries come in variants, which would flatter the model from both sides of a split
            groups = {"groups": groups_by_best_document(dataset)}
            dataset = replace(dataset, provenance=dataset.provenance | groups)
        parts = divide(dataset, None, seed=0)
        if parts.test is None:
            raise RerankError(f"{collection.split or collection.judgments} leaves no query to test on.")
        model = train_and_save(parts, Params(), config.resolve(Path(str(config.models["ltr"]))))
        note(f"Trained the model {model.version} on {parts.train.n_queries:,} queries.")

        held_out = parts.test.query_ids.tolist()
        queries = judged_queries(
            judgments.table.filter(pl.col("query_id").is_in(held_out)), dataset.provenance["logged_at_ms"]
        )
        experiment = None
        if collection.objectives:
            config = add_experiment(config.path, collection.objectives)
            experiment = run_on_simulated_users(config, queries)

        address = stack.enter_context(serving(stack.enter_context(Reranker.from_config(config))))
        deploy(cluster, config, address)
        check_reranked({"ext": {"grpc_rerank": try_search(cluster, config)}}, "trial")
        note(f"Serving at {address}, behind the pipeline {config.pipeline_name}.")

        gain = choose_gain(dataset.labels)
        yield {
            "opensearch": cluster.url,
            "index": cluster.index,
            "pipeline": config.pipeline_name,
            "grpc": address,
            "config": str(config.path),
            "data": collection.description,
            "n_queries": len(queries),
            "convention": OURS.describe(gain),
            "rankers": _evaluate(cluster, config, parts.test, gain),
            "experiment": experiment,
            "examples": [
                _example(cluster, config, query) for query in queries[:: -(-len(queries) // N_EXAMPLES)]
            ],
        }


@contextmanager
def indexed(collection: Collection, folder: Path) -> Iterator[Config]:
    """Run a local OpenSearch that holds the documents, and yield its config, which is written to `folder`."""
    note("Starting OpenSearch.")
    with local_opensearch() as node:
        written = {"opensearch": {"url": node.url, "index": collection.index}, **collection.config}
        # The node, the server and the evaluation share one machine, so the deadline is a generous one.
        written |= {"models": {"ltr": "models/ltr"}, "pipeline": {"timeout_ms": 5000}}
        YAML().dump(written, folder / "rerank.yaml")
        config = load_config(folder / "rerank.yaml")
        note(f'Indexed {_index(Cluster(config), collection):,} documents in "{collection.index}".')
        yield config


def _index(cluster: Cluster, collection: Collection) -> int:
    cluster.call("PUT", cluster.index_path, collection.index_settings)
    actions = ({"_id": str(document["id"]), "_source": document} for document in collection.documents)
    n_indexed, failures = helpers.bulk(
        cluster.client, actions, index=cluster.index, raise_on_error=False, max_retries=5
    )
    if isinstance(failures, list) and failures:
        raise RerankError(
            f"{len(failures):,} documents could not be indexed. The first: {json.dumps(failures[0])[:400]}"
        )
    cluster.call("POST", f"{cluster.index_path}/_forcemerge", max_num_segments="1")
    cluster.call("POST", f"{cluster.index_path}/_refresh")
    return n_indexed


def _evaluate(cluster: Cluster, config: Config, test: RankingDataset, gain: Gain) -> dict[str, Any]:
    with progress_bar("Searching for held-out queries", 2 * test.n_queries) as advance:
        return {
            name: mean_metrics(rank_live(cluster, config, test, ranker, gain, progress=advance))
            for name, ranker in ((FIRST_STAGE, FIRST_STAGE), ("reranked", "ltr"))
        }


def _example(cluster: Cluster, config: Config, query: JudgedQuery) -> dict[str, Any]:
    """Return the top of an ordinary search of the whole index, before and after."""
    top = {"size": EXAMPLE_LENGTH, "_source": ["title"]}
    searches = [
        first_stage_search(config, query, pipeline=name) | top for name in (None, config.pipeline_name)
    ]
    before, after = cluster.search_each(searches, keep=("hits.hits._id", "hits.hits._source", "ext"))
    check_reranked(after, query.text)
    return {"query": query.text} | {
        name: [
            {
                "id": hit["_id"],
                "title": hit.get("_source", {}).get("title", hit["_id"]),
                "grade": query.grades.get(hit["_id"]),
            }
            for hit in reply.get("hits", {}).get("hits", ())
        ]
        for name, reply in ((FIRST_STAGE, before), ("reranked", after))
    }
