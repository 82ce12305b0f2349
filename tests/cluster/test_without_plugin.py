"""A node with no plugin of ours, beside one that has it and the same documents."""

import csv
import datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from opensearchpy import OpenSearch, RequestError, Transport, helpers
from ruamel.yaml import YAML

from rerank_cli.demo.shop import INDEX_SETTINGS, generate_shop
from rerank_cli.local.home import NodeSpec
from rerank_cli.local.node import local_opensearch
from rerank_server import Client, Reranker, Searcher
from rerank_server.config import load_config
from rerank_server.core.documents import build_request
from rerank_server.core.errors import RerankError
from rerank_server.search.named_queries import NamedQueries
from rerank_server.transport.grpc_server import serving
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.stock_pipeline import stock_pipeline
from rerank_trainer.datasets.feature_files import read_feature_file
from tests.cluster.nodes import QUICK_START
from tests.evaluation.in_process import run_json

EXAMPLE = Path(__file__).parents[2] / "plugin_config" / "rerank.yaml"
INDEX, TIME_MS, WINDOW = "twins", 1_800_000_000_000, 50
AWKWARD_QUERIES = ['red "kettle', "{{query}} kettle }}", "水 kettle 🙂"]
MORE_MAPPINGS = {
    "seen": {"type": "date", "format": "dd.MM.yyyy"},
    "reviews": {"properties": {"rating": {"type": "float"}}},
    "stars": {"type": "alias", "path": "reviews.rating"},
    "motto": {"type": "text", "copy_to": "everything", "fields": {"raw": {"type": "keyword"}}},
    "everything": {"type": "text"},
    "sizes": {"type": "float"},
    "on_sale": {"type": "boolean"},
}
MORE_FEATURES = {
    "days_unseen": {"age": "seen"},
    "stars": {"field": "stars"},
    "copied_terms": {"field_length": "everything"},
    "motto": {"field": "motto.raw", "categorical": True},
    "largest": {"field": "sizes", "reduce": "max"},
    "on_sale": {"field": "on_sale"},
    "fuzzy": {"query": {"match": {"title": {"query": "{{query}}", "fuzziness": "AUTO"}}}},
    "pairs": {"overlap": "title", "form": "pairs"},
    "by_user": {"query": {"term": {"department": "{{user_id}}"}}},
}


def messy(n):
    """The same kinds of value, as different indexers write them."""
    fields = {
        "seen": [f"{1 + n % 28:02}.03.2026", ["01.01.2020", "02.02.2021"], None][n % 3],
        "motto": ["small is good", ["one", "two more"], 7, None][n % 4],
        "sizes": [0.1 * n, [1, "2.5", None], "1e2", [], [[3], 4]][n % 5],
        "on_sale": [True, "false", "true", None][n % 4],
    }
    return fields if n % 7 else {}


@pytest.fixture(scope="module")
def twins(opensearch, tmp_path_factory):
    folder, (documents, judgments) = (
        tmp_path_factory.mktemp("twins"),
        generate_shop(datetime.date(2027, 1, 1)),
    )
    queries = list(dict.fromkeys(row[0] for row in judgments))[::8]
    rows = [row for row in judgments if row[0] in queries]
    rows += [(query, each["id"], n % 3) for query in AWKWARD_QUERIES for n, each in enumerate(documents[::9])]
    with (folder / "judgments.csv").open("w", newline="", encoding="utf-8") as stream:
        header = ("query", "doc_id", "grade", "query_time", "context.department")
        csv.writer(stream).writerows(
            [header, *([*row, TIME_MS, "Kitchen" * (len(row[0]) % 2)] for row in rows)]
        )
    mappings = {"properties": INDEX_SETTINGS["mappings"]["properties"] | MORE_MAPPINGS}
    written = YAML(typ="safe").load(EXAMPLE)
    written["features"] |= MORE_FEATURES
    with local_opensearch(NodeSpec(has_our_plugin=False, jvm_options=QUICK_START)) as bare:
        for name, node in {"bare": bare, "plugin": opensearch}.items():
            client = OpenSearch(node.url, timeout=60)
            settings = {"number_of_shards": 2, "refresh_interval": -1}
            client.indices.create(index=INDEX, body={"mappings": mappings, "settings": settings})
            # In one segment a shard, both nodes break ties alike.
            actions = [{"_id": each["id"], "_source": each | messy(n)} for n, each in enumerate(documents)]
            helpers.bulk(client, actions, index=INDEX, refresh=True, chunk_size=len(actions))
            written["opensearch"] = {"url": node.url, "index": INDEX}
            YAML().dump(written, config := folder / f"{name}.yaml")
            out = folder / f"{name}.parquet"
            run_json("features", "--config", config, "--judgments", folder / "judgments.csv", "--out", out)
        run_json(
            "train", "--data", folder / "bare.parquet", "--out", folder / "models/ltr", "--n-estimators", 80
        )
        with serving(Reranker.from_config(config)) as address, Searcher(folder / "bare.yaml") as searcher:
            written["pipeline"] |= {"server_address": address, "timeout_ms": 9000}
            YAML().dump(written, config)
            run_json("deploy", "--config", config)
            yield SimpleNamespace(
                folder=folder,
                bare=OpenSearch(bare.url, timeout=60),
                plugin=client,
                searcher=searcher,
                address=address,
                queries=queries,
            )


def body_for(query, /, **more):
    about = {"query": query, "context": {"department": "Kitchen"}, "time_ms": TIME_MS, "user_id": "Garden"}
    first_stage = {"multi_match": {"query": query, "fields": ["title", "description"]}}
    return {"query": first_stage, "ext": {"grpc_rerank": about | {"query_id": "q1"}}, **more}


def ids_of(reply):
    return [hit["_id"] for hit in reply["hits"]["hits"]]


def test_logged_features_equal_the_plugins(twins):
    assert not any(node["plugins"] for node in twins.bare.nodes.info()["nodes"].values())
    ours, plugins = (read_feature_file(twins.folder / f"{name}.parquet") for name in ("bare", "plugin"))
    assert ours.doc_ids.tolist() == plugins.doc_ids.tolist() and ours.n_rows > 1000
    for name, mine, theirs in zip(ours.feature_names, ours.features.T, plugins.features.T, strict=True):
        assert np.array_equal(mine, theirs, equal_nan=True), name
        assert name in ("by_user", "device") or not np.isnan(mine).all(), name


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"from": 45, "size": 10},
        {"highlight": {"fields": {"title": {}}}, "aggs": {"shelves": {"terms": {"field": "department"}}}},
        {"query": {"match": {"title": {"query": "kettle tent lamp", "_name": "own"}}}},
        {"size": 70, "_source": ["title"], "highlight": {"fields": {"title": {}}}},
        {"_source": False, "aggs": {"shelves": {"terms": {"field": "department"}}}},
        {"post_filter": {"term": {"in_stock": True}}, "sort": ["_score"]},
    ],
)
def test_the_python_route_returns_the_pipelines_response(twins, more):
    n_moved = 0
    for query in [*twins.queries[::6], *AWKWARD_QUERIES, "nothing-matches-this"]:
        ours = twins.searcher.search(body := body_for(query, **more))
        theirs = twins.plugin.search(index=INDEX, body=body, params={"search_pipeline": f"{INDEX}-rerank"})
        assert ours["ext"]["grpc_rerank"]["reranked"] is True
        assert ours | {"took": 0} == theirs | {"took": 0}
        n_moved += ids_of(ours) != ids_of(twins.bare.search(index=INDEX, body=body | {"ext": {}}))
    assert n_moved > 3


@pytest.mark.parametrize(
    ("more", "params", "code"),
    [
        ({"sort": [{"listed": "desc"}]}, {}, "sorted"),
        ({"size": 0}, {}, "size_zero"),
        ({"from": WINDOW}, {}, "beyond_window"),
        ({}, {"search_type": "dfs_query_then_fetch"}, "dfs"),
        ({"stored_fields": "_none_"}, {}, "no_ids"),
    ],
)
def test_it_leaves_alone_what_the_plugin_leaves_alone(twins, more, params, code):
    body = body_for("kettle", **more)
    ours = twins.searcher.search(body, **params)
    theirs = twins.plugin.search(index=INDEX, body=body, search_pipeline=f"{INDEX}-rerank", **params)
    assert ours["hits"] == theirs["hits"]
    assert {each["ext"]["grpc_rerank"]["reason"].partition(":")[0] for each in (ours, theirs)} == {code}


def test_through_a_server_it_gives_the_same_order_and_without_one_the_engines(twins):
    body, plain = body_for("red kettle"), body_for("red kettle", ext={})
    with (
        Client(twins.address, timeout_ms=60_000) as client,
        Searcher(twins.folder / "bare.yaml", client) as remote,
    ):
        assert remote.search(body)["hits"] == twins.searcher.search(body)["hits"]
    with serving(Reranker({})) as gone:
        pass
    with Client(gone) as client, Searcher(twins.folder / "bare.yaml", client) as remote:
        reply = remote.search(body)
    assert reply["hits"] == twins.bare.search(index=INDEX, body=plain)["hits"]
    assert reply["ext"]["grpc_rerank"]["reason"].startswith("unavailable")


def test_the_callers_mistakes_are_errors(twins):
    with pytest.raises(RerankError, match="Put `size` in the body"):
        twins.searcher.search(body_for("kettle"), size=3)
    with pytest.raises(RerankError, match=r"ext\.grpc_rerank.*usr"):
        twins.searcher.search({"ext": {"grpc_rerank": {"query": "kettle", "usr": "u"}}})
    with pytest.raises(RerankError, match="Leave out `filter_path`"):
        twins.searcher.search(body_for("kettle"), filter_path="hits.hits")
    with pytest.raises(RequestError):
        twins.searcher.search(body_for("kettle") | {"query": {"no_such_query": {}}})


def test_commands_that_need_a_plugin_name_the_ways_without_it(twins):
    with pytest.raises(RerankError, match="Searcher"):
        run_json("deploy", "--config", twins.folder / "bare.yaml")
    written = YAML(typ="safe").load(twins.folder / "bare.yaml")
    written["pipeline"]["http_url"] = "https://rerank.example"
    YAML().dump(written, config := twins.folder / "stock.yaml")
    with pytest.raises(RerankError, match='stock processors send only _source, and "first_stage"'):
        run_json("deploy", "--config", config)
    YAML().dump(written | {"models": {}, "weights": {"relevance": 1}}, config)
    with pytest.raises(RerankError, match="lacks the opensearch-ml plugin"):
        run_json("deploy", "--config", config)


def test_the_stock_pipelines_outer_processors_fetch_the_window_and_cut_the_page(twins):
    steps = stock_pipeline(load_config(twins.folder / "bare.yaml"), "model")

    def n_hits(response_processors):
        pipeline = steps | {"response_processors": response_processors}
        return len(ids_of(twins.bare.search(index=INDEX, body={"search_pipeline": pipeline})))

    assert (n_hits([]), n_hits(steps["response_processors"][-1:])) == (WINDOW, 10)


def test_features_may_together_have_more_clauses_than_one_query_can(twins):
    named = NamedQueries(Cluster(load_config(twins.folder / "bare.yaml")))
    about = build_request(" ".join(["kettle", *(f"word{n}" for n in range(400))]), [])
    queries = {f"boost{n}": {"match": {"title": {"query": "{{query}}", "boost": n}}} for n in (1, 2, 4, 8)}
    hits = named.fetch({"query": {"match": {"title": "kettle"}}}, queries, [], about)
    scores = named.describe(hits, queries, [], about).matrix
    assert scores == pytest.approx(np.outer([hit["_score"] for hit in hits], [1, 2, 4, 8]))


def test_a_plain_search_is_sent_once_and_a_failing_feature_costs_only_the_reranking(twins, monkeypatch):
    config, sent, send = load_config(twins.folder / "bare.yaml"), [], Transport.perform_request
    with Searcher(config) as searcher:
        monkeypatch.setattr(Transport, "perform_request", lambda *a, **k: sent.append(a[2]) or send(*a, **k))
        assert searcher.search(body_for("kettle"))["ext"]["grpc_rerank"]["reranked"] and len(sent) == 1
        searcher._queries = {"broken": {"range": {"sizes": {"gt": "{{query}}"}}}}
        reply = searcher.search(body_for("kettle"))
    assert reply["ext"]["grpc_rerank"]["reason"].startswith("feature_error")
    assert reply["hits"] == twins.bare.search(index=INDEX, body=body_for("kettle", ext={}))["hits"]
