"""Live evaluation on a real node, against `_rank_eval` and against offline evaluation."""

import csv
import json
import random
from contextlib import contextmanager

import pytest
from opensearchpy import helpers

from rerank_server import Reranker, RerankError
from rerank_server.config import load_config
from rerank_server.transport.grpc_server import serving
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.pipeline import deploy, try_search
from tests.evaluation.in_process import run, run_json

INDEX = "evaluation-goods"
WORDS = [f"w{at}" for at in range(60)]


@pytest.fixture(scope="module")
def shop(opensearch, tmp_path_factory):
    """Popular goods are better. Some hits are unjudged, some lists short, and one query finds nothing."""
    folder, rng = tmp_path_factory.mktemp("shop"), random.Random(0)
    goods = [
        {"title": " ".join(rng.choices(WORDS, range(60, 0, -1), k=rng.randint(2, 6))), "sales": rng.random()}
        for _ in range(200)
    ]
    judgments = {
        word: {
            str(at): int(4 * good["sales"]) * (word in good["title"].split()) * (word != "w7")
            for at, good in enumerate(goods)
            if rng.random() < (0.8 if word in good["title"].split() else 0.02)
        }
        for word in WORDS
    } | {"nothing": {"0": 2, "1": 0}}
    with (folder / "judgments.csv").open("w", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(["query", "doc_id", "grade", "split", "query_time", "context.device"])
        for at, (query, grades) in enumerate(judgments.items()):
            facts = (
                "test" if at % 2 or query == "nothing" else "train",
                1_700_000_000_000 + at,
                f"d{at % 3}",
            )
            writer.writerows((query, *pair, *facts) for pair in grades.items())
    written = {
        "opensearch": {"url": opensearch.url, "index": INDEX},
        "first_stage": {"match": {"title": "{{query}}"}},
        "features": {
            "title": {"first_stage": "score"},
            "sales": {"field": "sales"},
            "age": {"age": "listed"},
        },
        "models": {"ltr": "ltr", "stump": "stump"},
        "pipeline": {"timeout_ms": 5000},
    }
    (folder / "rerank.yaml").write_text(json.dumps(written))
    cluster = Cluster(load_config(folder / "rerank.yaml"))
    documents = (
        {"_id": str(at), "_source": good | {"listed": "2020-01-01"}} for at, good in enumerate(goods)
    )
    helpers.bulk(cluster.client, documents, index=INDEX, refresh=True)
    source = ("--config", folder / "rerank.yaml", "--judgments", folder / "judgments.csv")
    run_json("train", *source, "--n-estimators", 40, "--min-samples-leaf", 3, "--threads", 1)
    run_json("train", *source, "--out", folder / "stump", "--n-estimators", 1, "--max-leaves", 2)
    tested = {
        query: grades for at, (query, grades) in enumerate(judgments.items()) if at % 2 or query == "nothing"
    }
    return source, cluster, {query: grades for query, grades in tested.items() if grades}, goods


@contextmanager
def deployed(shop, names=("ltr", "stump")):
    source, cluster, *_ = shop
    models = (config := load_config(source[1])).load_models()
    with serving(Reranker({name: models[name] for name in names})) as address:
        deploy(cluster, config, address)
        assert try_search(cluster, config)["reranked"]
        yield


def test_the_rank_eval_convention_equals_the_clusters(shop):
    source, cluster, judgments, _ = shop
    requests = [
        {
            "id": query,
            "request": {"query": {"match": {"title": query}}},
            "ratings": [{"_index": INDEX, "_id": doc, "rating": grade} for doc, grade in grades.items()],
        }
        for query, grades in judgments.items()
    ]
    theirs = {
        "ndcg": ("dcg", {"normalize": True}),
        "err": ("expected_reciprocal_rank", {"maximum_relevance": 3}),
        "mrr": ("mean_reciprocal_rank", {}),
        "precision": ("precision", {}),
        "recall": ("recall", {}),
    }
    expected = {
        f"{ours}@{k}": cluster.call(
            "POST", f"/{INDEX}/_rank_eval", {"requests": requests, "metric": {name: {"k": k, **options}}}
        )["metric_score"]
        for ours, (name, options) in theirs.items()
        for k in (3, 10)
    }
    with deployed(shop):
        live = ("--live", "--among", "index", "--convention", "rank_eval")
        found = run_json("evaluate", *source, *live, "--metric", *expected)
    assert 0.5 < found["rankers"]["first_stage"].pop("judged@3") < 0.95
    assert found["rankers"]["first_stage"] == pytest.approx(expected, abs=1e-6)
    assert "Unjudged hits" in found["convention"]


def test_live_searches_rank_as_offline_evaluation_does(shop):
    offline = run_json("evaluate", *shop[0], "--by", "device")
    with deployed(shop):
        live = run_json("evaluate", *shop[0], "--live", "--fail-below", "first_stage")
    for name in ("first_stage", "ltr", "stump"):  # the engine breaks ties in its own way
        assert live["rankers"][name] == pytest.approx(offline["rankers"][name], abs=0.03)
    assert live["rankers"]["ltr"]["ndcg@10"] > live["rankers"]["stump"]["ndcg@10"] + 0.05
    assert live["changes"]["ltr"]["ndcg@10"]["verdict"] == "better"
    assert sorted(offline["by_type"]) == ["d0", "d1", "d2"]


def test_a_fallback_is_never_taken_for_the_models_order(shop):
    with deployed(shop, ["ltr"]), pytest.raises(RerankError, match=r"was not reranked.*stump"):
        run("evaluate", *shop[0], "--live")
    with pytest.raises(RerankError, match="was not reranked"):
        run("evaluate", *shop[0], "--live", "--model", "ltr")


def test_the_report_shows_titles_from_the_index(shop, tmp_path):
    source, _, judgments, goods = shop
    found = run_json("evaluate", *source, "--model", "ltr", "--report", tmp_path / "report.html")
    grades = judgments[found["queries"]["ltr"]["helped"][0]["query"]]
    best = max(grades, key=lambda doc: (grades[doc], goods[int(doc)]["sales"]))
    assert f'title="{best}">{goods[int(best)]["title"]}<' in (tmp_path / "report.html").read_text("utf-8")


def test_a_search_for_settings_resumes_although_ages_have_moved_on(shop, tmp_path):
    source, _, judgments, _ = shop
    rows = [f"{query},{doc},{grade}" for query, grades in judgments.items() for doc, grade in grades.items()]
    (tmp_path / "timeless.csv").write_text("\n".join(["query,doc_id,grade", *rows]))
    words = ("tune", *source[:3], tmp_path / "timeless.csv", "--out", tmp_path / "m", "--n-estimators", 5)
    run_json(*words, "--trials", 1)
    journal = json.loads((path := tmp_path / "m.trials.json").read_text())
    path.write_text(json.dumps(journal | {"logged_at_ms": 1_700_000_000_000, "trials": []}))
    assert [run_json(*words, "--trials", n)["metrics"]["tuning"]["n_trials"] for n in (1, 2)] == [1, 2]
    assert json.loads(path.read_text())["logged_at_ms"] == 1_700_000_000_000
