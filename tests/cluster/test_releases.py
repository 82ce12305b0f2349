"""Replicas take their config and models from a shared folder or an object store."""

import json
import shutil
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import fsspec
import grpc
import pytest
import urllib3
from grpc_health.v1 import health_pb2, health_pb2_grpc
from opensearchpy import OpenSearch
from ruamel.yaml import YAML

from rerank_server import Client, RerankError
from rerank_server.config import load_config
from rerank_server.core.model_store import save_model
from rerank_server.core.server_settings import ServerConfig
from rerank_server.core.shelf import Shelf
from rerank_server.transport import worker
from rerank_server.transport.mirror import Mirror
from rerank_server.transport.plan import Plan
from rerank_trainer.cluster import rollout
from tests.cluster.replicas import Replica
from tests.cluster.test_rollout import MEANINGS
from tests.evaluation.in_process import run_json
from tests.serving.stumps import DOCUMENTS, paying
from tests.waiting import eventually, free_port

EXAMPLE = Path(__file__).parents[2] / "plugin_config" / "kubernetes"


@pytest.fixture(params=["folder", "object store"])
def url(request, tmp_path):
    return str(tmp_path / "shelf") if request.param == "folder" else f"memory://{uuid.uuid4().hex}"


def write(folder, url, reward, definition=None, **sections):
    save_model(paying(reward, definition), folder / "models" / "ltr")
    (folder / "rerank.yaml").write_text(
        json.dumps({"releases": url, "models": {"ltr": "models/ltr"}, **sections})
    )
    return folder / "rerank.yaml"


def publish(folder, url, reward, **sections):
    return run_json("deploy", "--publish-only", "--config", write(folder, url, reward, **sections))["release"]


@contextmanager
def replica(url, home):
    plan = Plan(None, None, ServerConfig(grpc_port=0), Mirror(Shelf(url), home))
    with worker.Worker(plan).running() as listening, Client(listening.grpc, timeout_ms=60_000) as client:
        client.address = listening.grpc
        yield client


def reward(client):
    return client.rerank("", DOCUMENTS).scores[0]


def test_a_replica_follows_releases_and_keeps_serving_through_bad_ones(tmp_path, url, monkeypatch):
    monkeypatch.setattr(worker, "POLL_EVERY_MS", 50)
    (files, root), home = fsspec.core.url_to_fs(url), tmp_path / "replica"
    with pytest.raises(RerankError, match="holds no release yet"), replica(url, home):
        pass
    publish(tmp_path, url, 1, events={})
    with replica(url, home) as client:
        assert reward(client) == 1
        for n in range(2, 8):
            publish(tmp_path, url, n, events={})
            eventually(lambda n=n: reward(client) == n)
    assert len(files.ls(root)) == 1 + 5 and len([*home.glob("fetched-releases/*/rerank.yaml")]) == 3
    assert [*home.rglob("events.db")] == [home / "events.db"]  # which no release takes away with it

    monkeypatch.setattr(worker, "POLL_EVERY_MS", 3_600_000)
    forest = f"{root}/{publish(tmp_path, url, 8)}/models/ltr/forest.npz"
    whole, current = files.cat(forest), files.cat(f"{root}/current.json")
    files.pipe(forest, whole[:100])
    with replica(url, home) as client:
        with pytest.raises(RerankError, match="damaged or half written"):
            client.reload()
        for text in (current[:50], current.replace(b"models/ltr/forest", b"../../forest")):
            files.pipe(f"{root}/current.json", text)
            with pytest.raises(RerankError, match=r"current\.json is damaged"):
                client.reload()
        assert reward(client) == 7
        files.pipe({forest: whole, f"{root}/current.json": current})
        client.reload()
        assert reward(client) == 8

        # Whole, but of no use to this replica.
        with monkeypatch.context() as publishers:
            publishers.setenv("ONLY_AT_THE_PUBLISHER", "x")
            publish(tmp_path, url, 9, pipeline={"name": "${ONLY_AT_THE_PUBLISHER}"})
        with pytest.raises(RerankError, match="is not set"):
            client.reload()
        assert reward(client) == 8
    for _ in range(2):  # a restart, and one without the shelf
        with replica(url, home) as client:
            assert reward(client) == 8
        if files.exists(root):
            files.rm(root, recursive=True)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"server": {"token": "hunter2" * 3}}, "server.token: this secret would be published"),
        ({"opensearch": {"index": "i", "url": "http://a:hunter2@localhost"}}, "opensearch.url: this secret"),
        ({"models": {"ltr": "../project/models/ltr"}}, "Move it into the config's folder"),
        ({"models": {"ltr": "models/none"}}, "Nothing was published.*project/models/none"),
        (
            {"releases": f"ftp://ana:${{PASSWORD}}@127.0.0.1:{free_port()}/x"},
            "Cannot use the releases at ftp://127",
        ),
        ({"releases": "nonesuch://ana:${PASSWORD}@bucket"}, "Protocol not known"),
    ],
)
def test_what_cannot_be_published_is_refused_without_its_secrets(tmp_path, monkeypatch, sections, message):
    monkeypatch.setenv("PASSWORD", "hunter2")
    with pytest.raises(RerankError, match=message) as failure:
        publish(tmp_path / "project", str(tmp_path / "shelf"), 1, **sections)
    assert "hunter2" not in str(failure.value) and not (tmp_path / "shelf").exists()


def test_deploy_changes_features_on_replicas_and_takes_a_refused_release_back(
    opensearch, tmp_path, monkeypatch
):
    monkeypatch.setattr(rollout, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(worker, "POLL_EVERY_MS", 3_600_000)
    client, url, addresses = OpenSearch(opensearch.url, timeout=60), str(tmp_path / "shelf"), ["127.0.0.1:1"]
    for name in MEANINGS:
        body = {"title": name, "price": 99 if name == "dear" else 1}
        client.index(index="releases", id=name, body=body, refresh=True)

    def deploy(meaning, *flags):
        sections = {
            "opensearch": {"url": opensearch.url, "index": "releases"},
            "features": {"price": MEANINGS[meaning]},
            "pipeline": {"timeout_ms": 9000, "server_address": addresses},
        }
        return run_json("deploy", "--config", write(tmp_path, url, 1, MEANINGS[meaning], **sections), *flags)

    def first_hits():
        body = {"ext": {"grpc_rerank": {"query": ""}}, "search_pipeline": "releases-rerank"}
        replies = [client.search(index="releases", body=body) for _ in range(6)]
        return {
            each["ext"]["grpc_rerank"].get("reason") or each["hits"]["hits"][0]["_id"] for each in replies
        }

    deploy("dear", "--publish-only")
    with replica(url, tmp_path / "a") as a, replica(url, tmp_path / "b") as b:
        addresses = [a.address, b.address]
        for meaning, flags in (("red", ()), ("blue", ()), ("red", ["--rollback"])):
            assert deploy("blue" if flags else meaning, *flags)["not_reloaded"] == []
            assert first_hits() == {meaning}
        before = Shelf(url).current().id
        shutil.rmtree(copies := tmp_path / "a" / "fetched-releases")
        copies.touch()
        with pytest.raises(RerankError, match="keeps its old models"):
            deploy("dear")
        assert Shelf(url).current().id == before and first_hits() == {"red"}
    client.transport.perform_request("DELETE", "/_search/pipeline/releases-rerank")


def test_the_kubernetes_examples_command_answers_its_probes_while_the_log_is_down(tmp_path, monkeypatch):
    objects = list(YAML(typ="safe").load_all(EXAMPLE / "replicas.yaml"))
    (container,) = objects[0]["spec"]["template"]["spec"]["containers"]
    variables = {
        "RERANK_RELEASES": str(tmp_path / "shelf"),
        "OPENSEARCH_URL": f"http://127.0.0.1:{free_port()}",
    }
    for name in ("RERANK_TOKEN", "RERANK_LOG_KEY", "OPENSEARCH_USERNAME", "OPENSEARCH_PASSWORD"):
        variables[name] = name * 3
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    config = load_config(shutil.copy(EXAMPLE / "rerank.yaml", tmp_path))
    services = {each["metadata"]["name"]: each["spec"] for each in objects if each["kind"] == "Service"}
    for n, address in zip(range(objects[0]["spec"]["replicas"]), config.pipeline.server_address, strict=True):
        service = services[address.partition(".")[0]]
        assert [*service["selector"].values()] == [f"rerank-{n}"]
        assert address.endswith(f":{service['ports'][0]['port']}")

    options = dict(zip(container["args"][1::2], container["args"][2::2], strict=True))
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    assert ports == {name: int(options.pop(f"--{name}-port")) for name in ("grpc", "http")}
    assert all(
        container[each]["grpc"] == {"port": ports["grpc"]} for each in ("readinessProbe", "livenessProbe")
    )
    assert options == {"--releases": "$(RERANK_RELEASES)", "--host": "0.0.0.0"}

    def release(reward):
        save_model(paying(reward), tmp_path / "models" / "ltr")
        run_json("deploy", "--publish-only", "--config", config.path)

    release(1)
    (tmp_path / "pod").mkdir()
    with ExitStack() as stack:
        stack.callback((pod := Replica(tmp_path / "pod", "--releases", variables["RERANK_RELEASES"])).stop)
        assert (
            urllib3.request("GET", pod.ready().http + container["startupProbe"]["httpGet"]["path"]).status
            == 200
        )
        health = health_pb2_grpc.HealthStub(stack.enter_context(grpc.insecure_channel(pod.grpc)))
        assert health.Check(health_pb2.HealthCheckRequest()).status == health_pb2.HealthCheckResponse.SERVING
        client = stack.enter_context(Client(pod.grpc, token=variables["RERANK_TOKEN"], timeout_ms=60_000))
        release(2)
        assert client.reload() == {"ltr": paying(2).version}  # which both workers must agree on
        assert client.rerank("", DOCUMENTS, model="ltr").scores[0] == 2
    assert (tmp_path / "pod" / "rerank-log.spool").exists() and "Traceback" not in pod.log
    assert not any(variables[name] in pod.log for name in ("RERANK_LOG_KEY", "OPENSEARCH_PASSWORD"))
