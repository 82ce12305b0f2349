"""Feature logging and embedding on a private Ray, against the same in one process."""

import ipaddress
import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from opensearchpy import helpers

from rerank_cli.commands import data
from rerank_server.config import load_config
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.datasets.feature_files import read_feature_file
from rerank_trainer.distributed.connecting import ray_workers
from rerank_trainer.text.embedding import embed_index
from tests.evaluation.in_process import run, run_json

INDEX, N_GOODS, ON_RAY = "ray-goods", 40, ("--ray-workers", 2)


@pytest.fixture(scope="module")
def workers():
    with ray_workers(2) as found:
        yield found


@pytest.fixture(scope="module")
def shop(opensearch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray-shop")
    config = {
        "opensearch": {"url": opensearch.url, "index": INDEX},
        "first_stage": {"match": {"title": "{{query}}"}},
        "features": {"title": {"query": {"match": {"title": "{{query}}"}}}, "price": {"field": "price"}},
    }
    (folder / "rerank.yaml").write_text(json.dumps(config))
    goods = [{"_id": str(at), "title": f"good {at % 7} {at}", "price": at or None} for at in range(N_GOODS)]
    helpers.bulk(Cluster(load_config(folder / "rerank.yaml")).client, goods, index=INDEX, refresh=True)
    rows = [f"good {query},{doc},{doc % 3}" for query in range(30) for doc in (query, query + 1, query + 15)]
    (folder / "judgments.csv").write_text("\n".join(["query,doc_id,grade", *rows]))
    return folder


def interrupting(*_):
    def advance(n_done):
        if n_done:
            raise KeyboardInterrupt

    return nullcontext(advance)


def test_a_log_in_shards_resumes_and_equals_one_in_this_process(workers, shop, monkeypatch, capsys):
    from rerank_trainer.distributed import log_shards

    monkeypatch.chdir(shop)
    monkeypatch.setenv("XDG_CACHE_HOME", str(shop / "cache"))
    monkeypatch.setattr(log_shards, "_SHARD_QUERIES", 8)
    words = ("features", "--judgments", "judgments.csv", "--out", "f.parquet")
    account, alone = run_json(*words), read_feature_file(Path("f.parquet"))
    with monkeypatch.context() as patch:
        patch.setattr(data, "progress_bar", interrupting)
        assert run(*words, *ON_RAY)[0] == 130
    assert run_json(*words, *ON_RAY) == account and account["dropped"]
    assert "8 queries were logged by an interrupted run" in capsys.readouterr().err
    shared = read_feature_file(Path("f.parquet"))
    assert alone.provenance.pop("logged_at_ms") < shared.provenance.pop("logged_at_ms")
    np.testing.assert_equal(vars(shared), vars(alone))
    assert not list((shop / "cache").rglob("*.parquet"))


def test_embedding_in_shards_resumes_and_equals_that_in_this_process(workers, shop, monkeypatch):
    monkeypatch.chdir(shop)
    training = ("--judgments", "judgments.csv", "--base", "dssm", "--fields", "title", "--epochs", 1)
    run_json("text", "train", *training, "--out", "dssm")
    features = {"cosine": {"text_model": "dssm", "fields": ["title"], "vectors": "vectors.npz"}}
    Path("text.yaml").write_text(
        json.dumps(json.loads(Path("rerank.yaml").read_text()) | {"features": features})
    )

    def embedded(*words):
        (counts,) = run_json("text", "embed", "--config", "text.yaml", *words)["files"].values()
        with np.load("vectors.npz") as arrays:
            vectors = dict(zip(map(bytes, arrays["keys"]), arrays["vectors"], strict=True))
        Path("vectors.npz").unlink()
        return counts["n_embedded"], np.array([vectors[key] for key in sorted(vectors)])

    with pytest.raises(KeyboardInterrupt):
        embed_index(load_config("text.yaml"), interrupting, workers)
    (n_shared, shared), (n_alone, alone) = embedded(*ON_RAY), embedded()
    assert 0 < n_shared < n_alone == N_GOODS and not Path("vectors.npz.shards").exists()
    np.testing.assert_allclose(shared, alone, atol=1e-6)


def test_a_private_ray_listens_on_loopback_only_and_has_no_dashboard(workers):
    import psutil  # which comes with Ray

    children = psutil.Process().children(recursive=True)
    own = [each for each in children if each.status() != "zombie" and "/ray/" in " ".join(each.cmdline()[:3])]
    hosts = {port.laddr.ip for each in own for port in each.net_connections() if port.status == "LISTEN"}
    assert hosts and all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts)
    assert not any("dashboard.py" in " ".join(each.cmdline()[:3]) for each in own)
