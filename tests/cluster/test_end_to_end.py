"""Judgments to a live pipeline, by the commands and the example config, on three shards."""

import csv
import datetime
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from opensearchpy import OpenSearch, helpers

from rerank_cli.demo.shop import INDEX_SETTINGS, generate_shop
from rerank_server import Reranker, load_model
from rerank_server.config import load_config
from rerank_trainer.cluster import feature_log
from rerank_trainer.datasets.feature_files import read_feature_file
from rerank_trainer.judgments import read_judgments
from tests.commands import refusal, rerank, running

EXAMPLE = Path(__file__).parents[2] / "plugin_config" / "rerank.yaml"
AWKWARD_QUERIES = [
    'red "kettle',
    "tent \\ pegs\\",
    "{{query}} {{now}} kettle }}",
    'lamp"}}, "size": 1',
    "水 kettle 🙂",
]
TIME_MS, WINDOW = 1_800_000_000_000, 50


def context_of(query):
    return {"device": "mobile", "department": "Kitchen"} if len(query) % 2 else {"device": "desktop"}


@pytest.fixture(scope="module")
def shop(opensearch, tmp_path_factory):
    client, folder = OpenSearch(opensearch.url, timeout=60), tmp_path_factory.mktemp("shop")
    documents, judgments = generate_shop(datetime.date(2027, 1, 1))
    client.indices.create(index="products", body={**INDEX_SETTINGS, "settings": {"number_of_shards": 3}})
    helpers.bulk(client, ({"_id": d["id"], "_source": d} for d in documents), index="products", refresh=True)
    queries = list(dict.fromkeys(query for query, _, _ in judgments))[::5]
    rows = [row for row in judgments if row[0] in queries]
    rows += [
        (query, document["id"], n % 3)
        for query in AWKWARD_QUERIES
        for n, document in enumerate(documents[::3])
    ]
    rows += [(queries[0], "not-indexed", 2), (queries[0], "p0900", "")]
    with (folder / "judgments.csv").open("w", newline="", encoding="utf-8") as stream:
        writer = csv.writer(stream)
        writer.writerow(["query", "doc_id", "grade", "query_time", "context.device", "context.department"])
        writer.writerows(
            [*row, TIME_MS, *map(context_of(row[0]).get, ("device", "department"))] for row in rows
        )
    shutil.copy(EXAMPLE, folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENSEARCH_URL", opensearch.url)
        logged = rerank("features", "--judgments", "judgments.csv", cwd=folder)
        trained = rerank("train", "--data", "features.parquet", "--n-estimators", 150, cwd=folder)
        with running("serve", "--grpc-port", 0, cwd=folder) as server:
            config = EXAMPLE.read_text().replace(
                "timeout_ms: 500", f'timeout_ms: 9000, server_address: "{server["grpc"]}"'
            )
            (folder / "rerank.yaml").write_text(config)
            yield SimpleNamespace(
                client=client,
                folder=folder,
                config=config,
                documents={document["id"]: document for document in documents},
                n_judgments=len(rows),
                logged=logged,
                trained=trained,
                deployed=rerank("deploy", cwd=folder),
            )


def search(shop, query, pipeline="products-rerank", **body):
    body = {
        "query": {"multi_match": {"query": query, "fields": ["title", "description"]}},
        "ext": {"grpc_rerank": {"query": query, "context": context_of(query), "time_ms": TIME_MS}},
        **body,
    }
    reply = shop.client.search(index="products", body=body, params={"search_pipeline": pipeline})
    return reply["hits"]["hits"], reply.get("ext", {}).get("grpc_rerank")


def explained(hit):
    """Return the raw score and the feature values that the server used."""
    model = hit["_explanation"]["details"][0]
    pairs = (detail["description"].split(" = ") for detail in model["details"][1:])
    return np.float32(model["value"]), {
        name: np.float32(value.replace("missing", "nan")) for name, value in pairs
    }


def test_every_judgment_is_accounted_for(shop):
    dropped = {reason: rows["count"] for reason, rows in shop.logged["dropped"].items()}
    assert dropped == {"no grade, so unjudged": 1, feature_log.NOT_IN_INDEX: 1}
    assert (shop.logged["n_read"], shop.logged["n_rows"]) == (shop.n_judgments, shop.n_judgments - 2)


def test_the_model_beats_the_first_stage_on_held_out_queries(shop):
    rankers = shop.trained["metrics"]["test"]["rankers"]
    assert rankers["model"]["ndcg@10"] > rankers["first_stage"]["ndcg@10"] + 0.15
    assert shop.deployed["trial"]["reranked"] is True


def test_logged_and_served_vectors_are_identical_and_offline_and_live_scores_equal(shop):
    logged, model = (
        read_feature_file(shop.folder / "features.parquet"),
        load_model(shop.folder / "models/ltr"),
    )
    offline, n_compared = model.score(logged.features), dict.fromkeys(AWKWARD_QUERIES, 0)
    for at in [*range(0, 80, 4), *range(logged.n_queries - len(AWKWARD_QUERIES), logged.n_queries)]:
        query = logged.queries[at]
        row_of = {logged.doc_ids[row]: row for row in range(*logged.offsets[at : at + 2])}
        hits, outcome = search(shop, query, size=WINDOW, explain=True)
        assert outcome["reranked"] is True
        for hit in (hit for hit in hits if hit["_id"] in row_of):
            (score, served), row = explained(hit), row_of[hit["_id"]]
            assert tuple(served) == logged.feature_names
            assert np.array_equal(list(served.values()), logged.features[row], equal_nan=True)
            assert score == offline[row]
            assert hit["_score"] == pytest.approx(offline[row] + outcome["score_offset"], rel=1e-6)
            n_compared[query] = n_compared.get(query, 0) + 1
    assert min(n_compared.values()) > 5 and sum(n_compared.values()) > 700
    assert not np.isnan(logged.features).all(axis=0).any()


def test_documents_in_process_get_the_pipelines_features_and_order(shop):
    query = "red kettle"
    plain, (live, _) = (
        search(shop, query, "_none", size=WINDOW)[0],
        search(shop, query, size=WINDOW, explain=True),
    )
    served = {hit["_id"]: explained(hit)[1] for hit in live}
    ranking = Reranker.from_config(shop.folder / "rerank.yaml").rerank(
        query,
        [{**hit["_source"], "score": hit["_score"]} for hit in plain],
        features={
            name: [served[hit["_id"]][name] for hit in plain]
            for name in ("title", "title_phrase", "in_department")
        },
        context=context_of(query),
        time_ms=TIME_MS,
        explain=True,
    )
    assert ranking.ids == [hit["_id"] for hit in live] != [hit["_id"] for hit in plain]
    assert np.array_equal(
        ranking.explanation.values, [list(served[hit["_id"]].values()) for hit in plain], equal_nan=True
    )


@pytest.mark.parametrize("size", [1, 7, 49, 50, 51, 80])
def test_pages_join_across_the_windows_edge(shop, size):
    whole, _ = search(shop, "blue coffee table", size=120)
    paged = [
        hit
        for start in range(0, 120, size)
        for hit in search(shop, "blue coffee table", size=size, **{"from": start})[0]
    ]
    assert paged[:120] == whole and len({hit["_id"] for hit in whole}) == 120
    scores = [hit["_score"] for hit in whole]
    assert scores == sorted(scores, reverse=True) and scores[-1] >= 0


def test_an_empty_hit_list_works(shop):
    hits, outcome = search(shop, "xyzzy")
    assert (hits, outcome["reranked"]) == ([], True)


def variant(shop, old, new):
    assert old in shop.config
    (shop.folder / "variant.yaml").write_text(shop.config.replace(old, new))
    return "--config", "variant.yaml"


def test_with_the_server_stopped_search_returns_the_engines_page_and_says_why(shop):
    with running("serve", "--grpc-port", 0, cwd=shop.folder) as server:
        config = variant(
            shop,
            f'server_address: "{shop.deployed["grpc"]}"',
            f'name: brief, server_address: "{server["grpc"]}"',
        )
        rerank("deploy", *config, cwd=shop.folder)
        assert search(shop, "tent", "brief")[1]["reranked"] is True
    hits, outcome = search(shop, "tent", "brief", **{"from": 5})
    assert hits == search(shop, "tent", "_none", **{"from": 5})[0]
    assert outcome["reranked"] is False and outcome["reason"].startswith("unavailable")
    assert search(shop, "tent")[1]["reranked"] is True  # another pipeline keeps its own server


def test_a_pipeline_with_a_changed_feature_is_never_scored(shop):
    config = variant(shop, "{match_phrase: {title:", "{match_phrase: {description:")
    assert 'trained with "title_phrase"' in refusal("deploy", *config, cwd=shop.folder)
    bodies = rerank("deploy", *config, "--dry-run", cwd=shop.folder)
    shop.client.transport.perform_request(
        "PUT", "/_search/pipeline/changed", body=bodies["/_search/pipeline/products-rerank"]
    )
    hits, outcome = search(shop, "tent", "changed")
    assert hits == search(shop, "tent", "_none")[0]
    assert outcome["reason"].startswith("feature_mismatch") and "title_phrase" in outcome["reason"]


FAILS_ON_SOME = (
    """{script_score: {query: {match_all: {}}, script: {source: "doc['reviews.rating'].value"}}}"""
)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("index: products", "index: prodcts", 'has no index "prodcts"'),
        ("field: reviews.rating", "field: reviews.ratng", 'features.rating: .*Did you mean "reviews.rating"'),
        ("{match: {title:", "{match: {titel:", 'features.title: .*Did you mean "title"'),
        ("[title, description]", "[title, body^2]", 'first_stage: .*no field "body"'),
        ("field: reviews.rating", "field: title", "categorical: true"),
        ("field: reviews.rating", "field: listed", "age: listed"),
        ("{match: {title:", "{mtach: {title:", "mtach"),
        ('{match: {title: "{{query}}"}}', FAILS_ON_SOME, "title@"),
        ('{multi_match: {query: "{{query}}", fields: [title, description]}}', FAILS_ON_SOME, "failed"),
        (
            '"${OPENSEARCH_URL}"',
            "http://user:secret@127.0.0.1:1",
            "Cannot reach OpenSearch at http://127.0.0.1:1",
        ),
    ],
)
def test_a_wrong_config_gives_one_message_and_no_model(shop, old, new, message):
    said = refusal(
        "train",
        *variant(shop, old, new),
        "--judgments",
        "judgments.csv",
        "--out",
        "unwanted",
        cwd=shop.folder,
    )
    assert re.search(message, said) and "secret" not in said, said
    assert not list(shop.folder.glob("*unwanted*"))


@pytest.mark.parametrize(
    "rows, message",
    [
        ("tent,7,1\ntent,8,0", "No judgment matches a document"),
        ("tent,p0001,0\ntent,p0002,0", "different labels"),
    ],
)
def test_useless_judgments_give_one_message_and_no_model(shop, rows, message):
    (shop.folder / "useless.csv").write_text(f"query,doc_id,grade\n{rows}\n")
    assert message in refusal("train", "--judgments", "useless.csv", "--out", "unwanted", cwd=shop.folder)
    assert not list(shop.folder.glob("*unwanted*"))


def test_a_shard_that_is_not_allocated_is_an_error(shop):
    settings = {"number_of_shards": 2, "number_of_replicas": 0, "routing.allocation.total_shards_per_node": 1}
    shop.client.indices.create(
        index="half", body={**INDEX_SETTINGS, "settings": settings}, params={"wait_for_active_shards": 0}
    )
    try:
        shop.client.indices.put_alias(index="half,products", name="partial")
        config = variant(shop, "index: products", "index: partial")
        assert "shard" in refusal(
            "features", *config, "--judgments", "judgments.csv", "--out", "no.txt", cwd=shop.folder
        )
    finally:
        shop.client.indices.delete(index="half")


def test_a_server_that_holds_an_older_model_is_not_evaluated(shop):
    rerank("train", "--data", "features.parquet", "--n-estimators", 2, "--out", "newer", cwd=shop.folder)
    config = variant(shop, "ltr: models/ltr", "ltr: newer")
    assert "another version" in refusal(
        "evaluate", *config, "--data", "features.parquet", "--live", cwd=shop.folder
    )


def log(shop, path, **options):
    return feature_log.log_features(
        load_config(shop.folder / "rerank.yaml"), read_judgments([path]), **options
    )


def test_positives_alone_get_negatives_from_the_first_stage(shop, tmp_path):
    top = [hit["_id"] for hit in search(shop, "tent", "_none", size=WINDOW)[0]]
    (tmp_path / "positives.csv").write_text(f"query,doc_id,grade\ntent,{top[9]},1\ntent,p0001,1\n")
    result = log(shop, tmp_path / "positives.csv")
    assert result.dataset.doc_ids.tolist() == top and np.flatnonzero(result.dataset.labels).tolist() == [9]
    assert (result.n_added_negatives, result.dropped[feature_log.NOT_IN_WINDOW].count) == (WINDOW - 1, 1)
    assert result.dataset.provenance["unreachable"] == {"tent": [1]}


def test_an_interrupted_log_resumes_without_searching_again(shop, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(feature_log, "_BATCH_QUERIES", 4)
    searched, log_batch = [], feature_log._log_batch
    monkeypatch.setattr(
        feature_log, "_log_batch", lambda *args: searched.append(args[3][0].id) or log_batch(*args)
    )

    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        log(shop, shop.folder / "judgments.csv", progress=interrupt)
    n_before, result = len(searched), log(shop, shop.folder / "judgments.csv")
    resumed = result.dataset
    assert result.n_resumed == 4 * n_before
    assert 0 < n_before < len(searched) == len(set(searched))
    assert np.array_equal(
        resumed.features, read_feature_file(shop.folder / "features.parquet").features, equal_nan=True
    )
    assert not list(tmp_path.rglob("*.npz"))


def test_a_log_does_not_resume_on_an_index_that_was_made_anew(shop, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "rerank.yaml").write_text(
        'opensearch: {url: "${OPENSEARCH_URL}", index: anew}\nfirst_stage: {match_all: {}}\nfeatures: '
        "{n: {field: n}}"
    )
    (tmp_path / "judgments.csv").write_text("query,doc_id,grade\ntent,a,0\n")
    arguments = load_config(tmp_path / "rerank.yaml"), read_judgments([tmp_path / "judgments.csv"])
    shop.client.index(index="anew", id="a", body={"n": 1}, refresh=True)
    with pytest.raises(ZeroDivisionError):
        feature_log.log_features(*arguments, lambda _: 1 / 0)
    shop.client.indices.delete(index="anew")
    shop.client.index(index="anew", id="a", body={"n": 2}, refresh=True)
    assert feature_log.log_features(*arguments).dataset.features.tolist() == [[2]]
