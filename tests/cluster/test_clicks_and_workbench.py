"""The node has neither the UBI plugin nor the Workbench, so their indexes are made here."""

import json

import pytest
from opensearchpy import helpers

from rerank_cli.app import create_app
from rerank_server.config import load_config
from rerank_server.core.errors import RerankError
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.scan import scan
from tests.clicks.logs import json_lines, shop_log

KEYWORD = {"type": "keyword"}
LOG = shop_log(2200)
EVENTS = [record for record in LOG if "action_name" in record]


@pytest.fixture(scope="module")
def config(opensearch, tmp_path_factory):
    path = tmp_path_factory.mktemp("clicks") / "rerank.yaml"
    path.write_text(json.dumps({"opensearch": {"url": opensearch.url, "index": "unused"}}))
    client = Cluster(load_config(path)).client

    def create(index, properties, documents):
        mappings = {"dynamic": False, "properties": properties}
        client.indices.create(index=index, body={"settings": {"number_of_shards": 2}, "mappings": mappings})
        helpers.bulk(client, documents, index=index, refresh=True, chunk_size=5000)

    def listed(key, name, query, rating, status="COMPLETED"):
        ratings = [{"query": query, "ratings": [{"docId": "007", "rating": rating}]}]
        return {"_id": key, "id": key, "name": name, "status": status, "judgmentRatings": ratings}

    create("ubi_queries", {"query_id": KEYWORD}, [record for record in LOG if "action_name" not in record])
    create("ubi_events", {"query_id": KEYWORD, "action_name": KEYWORD}, EVENTS)
    lists = [listed("j1", "desk lamps", "lamp", "3.000"), listed("j2", "twice", "lamp", "2.000")]
    lists += [
        listed("j3", "twice", "desk", "0.000"),
        listed("j4", "unfinished", "bed", "1.000", "PROCESSING"),
    ]
    nested = {"type": "nested", "properties": {"ratings": {"type": "nested"}}}
    create("search-relevance-judgment", {"name": KEYWORD, "judgmentRatings": nested}, lists)
    return path


@pytest.fixture
def run(config, capsys):
    def run(*words):
        create_app()(
            ["judgments", *map(str, words), "--config", str(config), "--json"], result_action="return_value"
        )
        return json.loads(capsys.readouterr().out)

    return run


def test_indexes_beyond_10_000_events_give_the_labels_of_the_same_file(run, tmp_path):
    (tmp_path / "log.json").write_text(json_lines(LOG), encoding="utf-8")
    run("from-clicks", tmp_path / "log.json", "--out", tmp_path / "file.csv")
    summary = run("from-clicks", "--out", tmp_path / "cluster.csv")
    assert summary["n_used"] == len(LOG) > len(EVENTS) > 10_000
    assert (tmp_path / "cluster.csv").read_bytes() == (tmp_path / "file.csv").read_bytes()


@pytest.mark.parametrize("index", ["ubi_evnets", "nothing-*"])
def test_an_absent_index_is_named(run, tmp_path, index):
    with pytest.raises(RerankError, match="no open index") as error:
        run("from-clicks", "--index", "ubi_queries", "--index", index, "--out", tmp_path / "out.csv")
    assert index in str(error.value)


def test_a_shard_that_is_not_available_is_an_error(config, monkeypatch):
    monkeypatch.setattr("rerank_server.core.cluster.RETRY_PAUSES_SECONDS", (0,))
    cluster = Cluster(load_config(config))
    settings = {"number_of_shards": 2, "routing.allocation.total_shards_per_node": 1}
    cluster.call("PUT", "/half_events", {"settings": settings}, wait_for_active_shards="0")
    try:
        with pytest.raises(RerankError, match="503"):
            list(scan(cluster, "half_events", {}))
    finally:
        cluster.call("DELETE", "/half_events")


def test_a_lost_page_is_an_error(config, monkeypatch):
    cluster = Cluster(load_config(config))
    call = cluster.call

    def repeating(method, path, *body, **params):
        if (method, path) == ("POST", "/_search/scroll"):
            call(method, path, *body, **params)
        return call(method, path, *body, **params)

    monkeypatch.setattr(cluster, "call", repeating)
    with pytest.raises(RerankError, match="would be partial"):
        list(scan(cluster, "ubi_events", {}))


def test_workbench_lists_are_merged_by_name_and_by_id(run):
    summary = run("show", "workbench:desk lamps", "workbench:j2", "workbench:j3")
    assert (summary["n_read"], summary["grades"]) == (3, {"0": 1, "2.5": 1})


@pytest.mark.parametrize(
    ("name", "message"),
    [("twice", "workbench:j2, workbench:j3"), ("desk lamp", 'mean "desk lamps"'), ("j4", "PROCESSING")],
)
def test_a_list_that_is_ambiguous_absent_or_unfinished_is_refused(run, name, message):
    with pytest.raises(RerankError, match=message):
        run("show", f"workbench:{name}")
