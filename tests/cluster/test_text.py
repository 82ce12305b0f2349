"""Text models on a real node: trained, embedded ahead, logged, served and evaluated."""

import csv
import json
from contextlib import contextmanager

import numpy as np
import pytest
from opensearchpy import helpers

from rerank_server import Reranker, RerankError
from rerank_server.config import load_config
from rerank_server.transport.grpc_server import serving
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.feature_log import TRAINED_ON
from rerank_trainer.cluster.pipeline import deploy, try_search
from tests.evaluation.in_process import run_json
from tests.text import tiny

INDEX, N_QUERIES = "text-goods", 150
# Every query matches every good. Only a model that has learnt which letter wants which can rank them.
GOODS = [
    {"title": f"good {at % 10}", "about": {"tags": ["xyz"[at % 3], "o"]}, "kind": at % 3} for at in range(12)
]
FIELDS = ["title", "about.tags"]
QUICK = ("--epochs", 8, "--learning-rate", 3e-3, "--batch-queries", 4)


class Shop:
    def __init__(self, url, folder):
        self.folder, self.path = folder, folder / "rerank.yaml"
        self.source = ("--config", self.path, "--judgments", folder / "judgments.csv")
        self._written = {
            "opensearch": {"url": url, "index": INDEX},
            "first_stage": {"match": {"title": "{{query}}"}},
            "pipeline": {"timeout_ms": 5000, "window": 12},
        }

    def configure(self, **sections):
        self.path.write_text(json.dumps(self._written | sections))
        return load_config(self.path)

    @contextmanager
    def deployed(self, **sections):
        config = self.configure(**sections)
        with serving(Reranker.from_config(config)) as address:
            deploy(cluster := Cluster(config), config, address)
            try_search(cluster, config)

            def search(query, among=None):
                body = {"query": among or {"match": {"title": query}}, "size": 12, "_source": False}
                body |= {"search_pipeline": config.pipeline_name, "ext": {"grpc_rerank": {"query": query}}}
                return cluster.call("POST", f"/{INDEX}/_search", body)

            yield search


@pytest.fixture(scope="module")
def shop(opensearch, tmp_path_factory):
    shop = Shop(opensearch.url, folder := tmp_path_factory.mktemp("text-shop"))
    documents = [{"_id": str(at), "_source": good} for at, good in enumerate(GOODS)]
    documents.append({"_id": "bare", "_source": {"kind": 9}})
    helpers.bulk(Cluster(shop.configure()).client, documents, index=INDEX, refresh=True)
    with (folder / "judgments.csv").open("w", newline="") as stream:
        rows = [
            (f"{'abc'[query % 3]} good {query}", at, int(good["kind"] == query % 3))
            for query in range(N_QUERIES)
            for at, good in enumerate(GOODS)
        ]
        csv.writer(stream).writerows([("query", "doc_id", "grade"), *rows])
    start = ("--base", tiny.bare(folder / "bare"), "--kind", "cross-encoder", "--fields", *FIELDS)
    trained = run_json("text", "train", *shop.source, *start, *QUICK, "--out", folder / "cross")
    assert trained["metrics"]["test"]["rankers"]["model"]["ndcg@10"] > 0.97
    return shop


def ndcgs(*words):
    result = run_json("evaluate", *words)
    assert result["held_out"] and result["n_queries"] == N_QUERIES // 5
    return {name: metrics["ndcg@10"] for name, metrics in result["rankers"].items()}


def test_trees_learn_on_the_queries_that_their_text_model_left_and_serve_what_was_logged(shop):
    features = {
        "cosine": {"text_model": "dssm-tuned", "fields": FIELDS, "vectors": "vectors.npz"},
        "near": {"text_model": "dssm-tuned", "fields": FIELDS, "feedback": True},
    }
    sections = {
        "features": features,
        "models": {"both": {"cascade": ["ltr", "cross"], "top": 3}, "cross": "cross", "ltr": "ltr"},
    }
    shop.configure(**sections)
    start = ("--base", "dssm", "--fields", *FIELDS, "--epochs", 3)
    run_json("text", "train", *shop.source, *start, "--out", shop.folder / "dssm-tuned")
    embedded = [run_json("text", "embed", "--config", shop.path)["files"].popitem()[1] for _ in range(2)]
    assert embedded == [{"n_vectors": 12, "n_embedded": 12}, {"n_vectors": 12, "n_embedded": 0}]

    trained = run_json("train", *shop.source, "--n-estimators", 20)
    assert trained["dropped"][TRAINED_ON]["count"] == 12 * 0.6 * 0.8 * N_QUERIES
    offline = run_json("evaluate", *shop.source)["rankers"]
    with shop.deployed(**sections):
        live = run_json("evaluate", *shop.source, "--live")["rankers"]
    assert offline["first_stage"]["ndcg@10"] < 0.8
    for name in sections["models"]:
        assert (
            live[name]["ndcg@10"] == pytest.approx(offline[name]["ndcg@10"]) and live[name]["ndcg@10"] > 0.95
        )


def test_a_search_gets_the_scores_of_the_documents_own_text_and_hears_of_an_absent_field(shop):
    expected = Reranker(shop.folder / "cross").rerank(
        "b good", [{"id": at, **good} for at, good in enumerate(GOODS)]
    )
    with shop.deployed(models={"cross": "cross"}) as search:
        reply, bare = search("b good"), search("b good", {"ids": {"values": ["bare"]}})
    assert [hit["_id"] for hit in reply["hits"]["hits"]] == expected.ids
    assert reply["ext"]["grpc_rerank"]["reranked"] and not bare["ext"]["grpc_rerank"]["reranked"]
    assert 'No document has the field "title" or "about.tags"' in bare["ext"]["grpc_rerank"]["reason"]


def test_vectors_are_read_from_the_index(shop):
    tiny.bi_encoder(shop.folder / "original")
    run_json("text", "export", shop.folder / "original", "--out", shop.folder / "bi")
    reranker, cluster = Reranker({"m": shop.folder / "bi"}), Cluster(shop.configure())
    texts = [f"stored {at}" for at in range(3)]
    for at, vector in enumerate(reranker.models["m"].matcher.encoder.embed_documents(texts)):
        cluster.call("POST", f"/{INDEX}/_update/{at}", {"doc": {"vector": vector.tolist()}}, refresh="true")
    expected = reranker.rerank("good", [{"text": text} for text in texts])
    with shop.deployed(models={"m": {"text_model": "bi", "vector_field": "vector"}}) as search:
        hits = search("good")["hits"]["hits"][:3]
    assert [hit["_id"] for hit in hits] == expected.ids
    assert np.diff([hit["_score"] for hit in hits]) == pytest.approx(np.diff(expected.scores), abs=1e-5)


@pytest.mark.parametrize(
    "student", [("--student", "dssm", "--epochs", 3), ("--layers", 1, *QUICK), ("--student", "trees")]
)
def test_a_student_keeps_its_teachers_quality(shop, student):
    matches = {f"q{letter}": {"query": {"match": {"about.tags": letter}}} for letter in "xyz"}
    asked = {"asked": {"text_model": "cross", "fields": FIELDS}} if "trees" in student else {}
    shop.configure(features=matches | asked, models={"teacher": "cross"})
    out = shop.folder / f"student-{student[1]}"
    result = run_json("text", "distil", *shop.source, "--teacher", "teacher", *student, "--out", out)
    found = {name: each["ndcg@10"] for name, each in result["metrics"]["test"]["rankers"].items()}
    assert found["model"] >= 0.97 * found["teacher"] > found["first_stage"]
    if "trees" not in student:
        assert ndcgs(*shop.source, "--model", out)[str(out)] == pytest.approx(found["model"])


def test_a_misspelt_field_stops_training(shop):
    shop.configure()
    with pytest.raises(RerankError, match='has the field "titel"'):
        run_json(
            "text", "train", *shop.source, "--base", "dssm", "--fields", "titel", "--out", shop.folder / "no"
        )
