"""`rerank deploy` changes models and features under live searches, and goes back."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from opensearchpy import OpenSearch

from rerank_server import RerankError, load_model
from rerank_server.core.model_store import save_model
from rerank_server.core.server_settings import ServerConfig
from rerank_server.transport.plan import Plan
from rerank_server.transport.worker import Worker
from rerank_trainer.cluster import rollout
from rerank_trainer.cluster.releases import Releases
from tests.evaluation.in_process import run_json
from tests.serving.stumps import paying
from tests.waiting import eventually


def boosted(word):
    return {"query": {"constant_score": {"filter": {"match": {"title": word}}, "boost": 20}}}


# One feature's name with three meanings, each of which puts another document first.
MEANINGS = {"dear": {"field": "price"}, "red": boosted("red"), "blue": boosted("blue")}


@pytest.fixture
def site(opensearch, tmp_path, monkeypatch):
    monkeypatch.setattr(rollout, "SETTLE_SECONDS", 0)
    client, config = OpenSearch(opensearch.url, timeout=60), tmp_path / "rerank.yaml"
    for name in ("plain", *MEANINGS):
        client.index(
            index="rollout", id=name, body={"title": name, "price": 99 if name == "dear" else 1}, refresh=True
        )

    def write(meaning, address):
        save_model(paying(1, MEANINGS[meaning]), tmp_path / "ltr")
        settings = {"opensearch": {"url": opensearch.url, "index": "rollout"}, "models": {"ltr": "ltr"}}
        settings |= {
            "features": {"price": MEANINGS[meaning]},
            "pipeline": {"timeout_ms": 9000, "server_address": address},
        }
        config.write_text(json.dumps(settings))

    def first_hit():
        body = {"ext": {"grpc_rerank": {"query": ""}}, "search_pipeline": "rollout-rerank"}
        reply = client.search(index="rollout", body=body)
        return reply["ext"]["grpc_rerank"].get("reason") or reply["hits"]["hits"][0]["_id"]

    def n_sent():
        (step,) = client.transport.perform_request("GET", "/_search/pipeline/rollout-rerank")[
            "rollout-rerank"
        ]["request_processors"]
        return len(step["grpc_rerank"]["queries"]) + len(step["grpc_rerank"]["fields"])

    def deploy(*flags):
        return run_json("deploy", "--config", config, *flags)

    write("dear", "127.0.0.1:1")
    yield SimpleNamespace(config=config, write=write, first_hit=first_hit, n_sent=n_sent, deploy=deploy)
    client.transport.perform_request("DELETE", "/_search/pipeline/rollout-rerank")


@contextmanager
def server_of(config):
    with Worker(Plan(config, None, ServerConfig(grpc_port=0))).running() as listening:
        yield listening.grpc


def test_changed_features_and_a_rollback_cause_no_fallback(site, monkeypatch):
    monkeypatch.setattr(rollout, "SETTLE_SECONDS", 2)
    seen, done = [], threading.Event()

    def keep_searching():
        while not done.is_set():
            if [hit := site.first_hit()] != seen[-1:]:
                seen.append(hit)

    with server_of(site.config) as address, ThreadPoolExecutor(1) as searcher:
        site.write("dear", address)
        site.deploy()
        searching = searcher.submit(keep_searching)
        try:
            eventually(lambda: seen)
            for meaning in ("red", "blue"):
                site.write(meaning, address)
                assert site.deploy()["not_reloaded"] == []
                assert (site.first_hit(), site.n_sent()) == (meaning, 1)
                eventually(lambda meaning=meaning: seen[-1] == meaning)
            site.write("dear", address)
            site.config.write_text(site.config.read_text() + "\n# never deployed")
            site.deploy("--rollback")
            assert (site.first_hit(), site.n_sent()) == ("red", 1)
            eventually(lambda: seen[-1] == "red")
        finally:
            done.set()
        searching.result()
    assert seen == ["dear", "red", "blue", "red"]
    assert load_model(site.config.with_name("ltr")).features.to_json() == {"price": MEANINGS["red"]}
    (kept,) = site.config.with_name("rerank.yaml.releases").glob("undeployed/*rerank.yaml")
    assert kept.read_text().endswith("never deployed")


def test_a_server_with_other_files_keeps_getting_its_features(site, tmp_path_factory):
    elsewhere = shutil.copytree(site.config.parent, tmp_path_factory.mktemp("elsewhere"), dirs_exist_ok=True)
    with server_of(elsewhere / "rerank.yaml") as address:
        site.write("dear", address)
        site.deploy()
        with pytest.raises(RerankError, match="no earlier deployment"):
            site.deploy("--rollback")
        site.write("red", address)
        assert site.deploy()["not_reloaded"] == [address]
        assert (site.first_hit(), site.n_sent()) == ("dear", 2)

        (elsewhere / "rerank.yaml").write_text("modles: {}")
        with pytest.raises(RerankError, match=r"keeps its old models.*modles"):
            site.deploy()
        assert site.first_hit() == "dear"

        shutil.copytree(site.config.parent, elsewhere, dirs_exist_ok=True)
        site.deploy()
        assert (site.first_hit(), site.n_sent()) == ("red", 1)


def test_releases_of_format_version_1_restore(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored" / "releases-1", tmp_path / "rerank.yaml.releases")
    assert Releases(tmp_path / "rerank.yaml").restore_previous() is None
    assert (tmp_path / "rerank.yaml").read_text() == "pipeline: {window: 10}\n"
