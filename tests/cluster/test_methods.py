"""Every kind of learned model, from judgments to the live pipeline."""

import csv
import datetime

import pytest
from opensearchpy import OpenSearch, helpers
from ruamel.yaml import YAML

from rerank_cli.demo.collection import generated_shop
from rerank_cli.demo.shop import generate_shop
from rerank_server import Reranker
from rerank_server.transport.grpc_server import serving
from tests.evaluation.in_process import run_json

METHODS = {
    "neural": ["--method", "neural"],
    "multitask": ["--method", "multitask"],
    "hybrid": ["--method", "hybrid", "--n-estimators", 50],
    "attention": ["--method", "neural", "--attention", "--epochs", 5],
    "rankboost": ["--method", "rankboost"],
}


@pytest.fixture(scope="module")
def shop(opensearch, tmp_path_factory):
    client, folder = OpenSearch(opensearch.url, timeout=60), tmp_path_factory.mktemp("methods")
    collection, (documents, judgments) = generated_shop(folder), generate_shop(datetime.date.today())
    client.indices.create(index="methods", body=collection.index_settings)
    helpers.bulk(client, ({"_id": d["id"], "_source": d} for d in documents), index="methods", refresh=True)
    prices, queries = (
        {d["id"]: d["offers"][0]["price"] for d in documents},
        list(dict.fromkeys(row[0] for row in judgments))[::3],
    )
    with collection.judgments.open("w", newline="") as stream:
        rows = ([*row, prices[row[1]]] for row in judgments if row[0] in queries)
        csv.writer(stream).writerows([("query", "doc_id", "grade", "label.revenue"), *rows])
    written = collection.config | {
        "opensearch": {"url": opensearch.url, "index": "methods"},
        "models": {name: name for name in METHODS},
        "pipeline": {"timeout_ms": 9000},
    }
    YAML().dump(written, config := folder / "rerank.yaml")
    run_json(
        "features",
        "--config",
        config,
        "--judgments",
        collection.judgments,
        "--out",
        data := folder / "f.parquet",
    )
    for name, flags in METHODS.items():
        run_json("train", "--data", data, "--out", folder / name, *flags)
    with serving(Reranker.from_config(config)) as address:
        written["pipeline"]["server_address"] = address
        YAML().dump(written, config)
        run_json("deploy", "--config", config)
        yield client, ["--config", config, "--data", data]


def test_live_searches_rank_as_offline_and_beat_the_first_stage(shop):
    offline, live = (run_json("evaluate", *shop[1], *flags)["rankers"] for flags in ([], ["--live"]))
    for name in METHODS:  # the engine orders tied hits in its own way
        assert live[name]["ndcg@10"] == pytest.approx(offline[name]["ndcg@10"], abs=5e-3)
        assert live[name]["ndcg@10"] > live["first_stage"]["ndcg@10"] + 0.1


def test_a_search_weighs_the_heads(shop):
    def mean_price(weights):
        ext = {"grpc_rerank": {"query": "kettle", "model": "multitask", "weights": weights}}
        body = {"query": {"match": {"title": "kettle"}}, "ext": ext, "search_pipeline": "methods-rerank"}
        reply = shop[0].search(index="methods", body=body)
        assert reply["ext"]["grpc_rerank"]["weights"] == weights
        return sum(hit["_source"]["offers"][0]["price"] for hit in reply["hits"]["hits"]) / 10

    assert mean_price({"revenue": 1}) > 1.2 * mean_price({"relevance": 1})
