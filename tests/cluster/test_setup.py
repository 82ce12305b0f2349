"""`rerank init`, `check` and `search`, and the page for trying queries."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest
from opensearchpy import helpers
from playwright.sync_api import expect
from ruamel.yaml import YAML

from rerank_server import Reranker, RerankError
from rerank_server.config import load_config
from rerank_server.core.server_settings import ServerConfig
from rerank_server.transport.grpc_server import serving
from rerank_server.transport.http_server import listening
from rerank_trainer.explore.comparing import comparing
from rerank_trainer.explore.web import page_app
from tests.cluster.shop_index import make_shop
from tests.evaluation.in_process import run, run_json

INDEX, TOKEN = "newcomer", "a-token-of-some-length"
MARKUP = """<img src=x onerror="document.title='ran'"> [red]\x1b[2J"""
EXPERIMENT = {
    "name": "first",
    "arms": {
        "plain": {"share": 0.5},
        "fresh": {"share": 0.5, "weights": {"relevance": 0.2, "freshness": 0.8}},
    },
}


@pytest.fixture(scope="module")
def shop(opensearch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("newcomer")
    client = make_shop(
        opensearch.url,
        INDEX,
        folder,
        lambda each: each | {"title": each["title"] + MARKUP * ("ent" in each["title"])},
    )
    made = run_json(
        "init", "--url", opensearch.url, "--index", INDEX, "--config", config := folder / "rerank.yaml"
    )
    trained = run_json(
        "train", "--config", config, "--judgments", folder / "judgments.csv", "--n-estimators", 100
    )
    written = YAML(typ="safe").load(config)

    def variant(name, **sections):
        YAML().dump(written | sections, path := folder / f"{name}.yaml")
        return path

    return SimpleNamespace(
        folder=folder,
        config=config,
        client=client,
        made=made,
        trained=trained,
        written=written,
        variant=variant,
    )


def test_the_generated_config_beats_the_first_stage_and_has_fitting_objectives(shop):
    rankers = shop.trained["metrics"]["test"]["rankers"]
    assert rankers["model"]["ndcg@10"] > rankers["first_stage"]["ndcg@10"] + 0.15
    assert {"title_bm25", "reviews_rating_value", "listed_age", "department_category"} <= {
        *shop.made["features"]
    }
    assert "id_bm25" not in shop.made["features"]
    objectives = shop.written["objectives"]
    assert (objectives["freshness"]["field"], objectives["diversity"]) == (
        "listed",
        {"fields": ["department"]},
    )
    assert json.loads((shop.folder / "rerank.schema.json").read_text())["title"] == "Config"


def test_awkward_fields_give_a_config_that_logs(opensearch, shop, tmp_path):
    properties = {
        "名称": {"type": "text"},
        "a: b #c": {"type": "text"},
        "a_b_c": {"type": "text"},
        "${HOME}": {"type": "integer"},
        "hidden": {"type": "text", "index": False},
        "notes": {"type": "nested", "properties": {"text": {"type": "text"}}},
        "seen": {"type": "date", "format": "dd.MM.yyyy"},
        "place": {"type": "geo_point"},
        "blob": {"type": "object", "enabled": False},
    }
    shop.client.indices.create(index="awkward", body={"mappings": {"properties": properties}})
    documents = (
        {
            "_id": n,
            "名称": f"台灯{n}号",
            "a: b #c": f"lamp {n}",
            "a_b_c": f"oak {n}",
            "${HOME}": n,
            "hidden": "x y",
        }
        | {
            "notes": [{"text": "a b"}],
            "seen": f"{n + 1:02}.02.2026",
            "place": [1, 2],
            "blob": {"a": [n, "b"]},
        }
        for n in range(20)
    )
    helpers.bulk(shop.client, documents, index="awkward", refresh=True)
    (judgments := tmp_path / "j.csv").write_text("query,doc_id,grade\n台灯,1,1\n台灯,2,0\n", "utf-8")
    run_json("init", "--url", opensearch.url, "--index", "awkward", "--config", config := tmp_path / "c.yaml")
    definitions = [each.model_dump() for each in load_config(config).features.values()]
    for field in ("名称", "a: b #c", "a_b_c"):
        assert {"query": {"match": {field: "{{query}}"}}} in definitions
    logged = run_json(
        "features", "--config", config, "--judgments", judgments, "--out", tmp_path / "f.parquet"
    )
    assert logged["n_rows"] == 2


def test_an_ltr_feature_set_takes_the_place_of_the_suggested_features(opensearch, shop, tmp_path):
    features = [{"name": "t", "params": ["keywords"], "template": {"match": {"title": "{{keywords}}"}}}]
    (path := tmp_path / "set.json").write_text(json.dumps({"featureset": {"features": features}}))
    options = ("--url", opensearch.url, "--index", INDEX, "--config", tmp_path / "c.yaml")
    assert run_json("init", *options, "--feature-set", path)["features"] == ["t"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--index", "newcomr"], "newcomr"),
        (["--index", INDEX, "--username", "ana"], "Set OPENSEARCH_PASSWORD"),
        (["--index", "empty-index"], "has no documents"),
    ],
)
def test_init_says_what_is_wrong_and_writes_nothing(opensearch, shop, tmp_path, options, message):
    shop.client.indices.create(index="empty-index", params={"ignore": 400})
    with pytest.raises(RerankError, match=message):
        run("init", "--url", opensearch.url, "--config", tmp_path / "c.yaml", *options)
    assert not list(tmp_path.iterdir())


def test_init_keeps_a_config_that_exists(opensearch, shop):
    with pytest.raises(RerankError, match="exists already"):
        run("init", "--url", opensearch.url, "--index", INDEX, "--config", shop.config)


def checked(config):
    """Return the first check that failed, with its words."""
    code, printed = run("check", "--config", config, "--json")
    failed = [each for each in json.loads(printed)["checks"] if each["status"] == "failed"]
    assert code == bool(failed)
    return f"{failed[0]['check']}: {failed[0]['detail']}" if failed else None


def test_check_names_each_broken_link_and_its_remedy(shop):
    misspelt = shop.written["features"] | {"more": {"field": "reviews.ratng"}}
    assert checked(shop.variant("broken", featurs={})).startswith("config: ")
    assert checked(shop.variant("broken", models={"ltr": "models/none"})).startswith("models: ")
    assert 'Did you mean "reviews.rating"' in checked(shop.variant("broken", features=misspelt))
    with serving(Reranker.from_config(shop.config)) as address:
        config = shop.variant("live", pipeline=(pipeline := {"server_address": address, "timeout_ms": 9000}))
        assert (
            checked(config) == f"pipeline: The pipeline {INDEX}-rerank does not exist. Run `rerank deploy`."
        )
        run_json("deploy", "--config", config)
        assert checked(config) is None
        assert "differs from the config" in checked(
            shop.variant("wider", pipeline=pipeline | {"timeout_ms": 70})
        )
        other = shop.variant("other", pipeline=pipeline, models={"ltr": "models/other"})
        run_json(
            "train", "--config", other, "--judgments", shop.folder / "judgments.csv", "--n-estimators", 3
        )
        assert checked(other).startswith('server: The server holds another version of "ltr"')
    assert checked(config).startswith("server: A search was not reranked (unavailable")


def test_check_notices_live_scores_that_differ_from_offline_ones(shop, monkeypatch):
    served = Reranker.from_config(shop.config)
    rank = served.rank
    monkeypatch.setattr(served, "rank", lambda request: (r := rank(request), r.scores.__imul__(2))[0])
    with serving(served) as address:
        pipeline = {"name": "drifted", "server_address": address, "timeout_ms": 9000}
        run_json("deploy", "--config", config := shop.variant("drifted", pipeline=pipeline))
        assert checked(config).startswith("scores: ")


def test_search_shows_moves_grades_and_reasons(shop):
    options = ("--config", shop.config, "--judgments", shop.folder / "judgments.csv", "--size", 100)
    first, model, fresh = run_json("search", "Red  Kettle", *options, "--weights", "freshness=1")["columns"]
    first_stage = {"multi_match": shop.written["first_stage"]["multi_match"] | {"query": "red kettle"}}
    hits = shop.client.search(index=INDEX, body={"query": first_stage, "size": 100})["hits"]["hits"]
    ranks, listed = (
        {hit["_id"]: n for n, hit in enumerate(hits)},
        {h["_id"]: h["_source"]["listed"] for h in hits},
    )
    assert [hit["id"] for hit in first["hits"]] == list(ranks)
    assert [hit["move"] for hit in model["hits"]] == [
        ranks[hit["id"]] - n for n, hit in enumerate(model["hits"])
    ]
    assert model["hits"][0]["grade"] >= 2 and model["hits"][0]["reasons"][0]["name"] in shop.made["features"]
    assert [listed[hit["id"]] for hit in fresh["hits"]] == sorted(listed.values(), reverse=True)


def test_a_title_cannot_drive_the_terminal(shop, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    printed = run("search", "tent", "--config", shop.config)[1]
    assert "[red]" in printed and "\x1b" not in printed


@contextmanager
def page_for(config, **settings):
    with (
        comparing(load_config(config), None, {"tent": {"p0700": 2}}) as comparer,
        listening(page_app(comparer, rules := ServerConfig(**settings)), rules, "--port") as url,
    ):
        yield url


def test_the_page_compares_arms_follows_the_sliders_and_opens_the_report(shop, browser):
    config = shop.variant("page", experiment=EXPERIMENT)
    with Reranker.from_config(config) as live:
        live.rerank("q", [], user_id="u", features={name: [] for name in shop.made["features"]})
    page, complaints = browser.new_page(), []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    with page_for(config) as url:
        page.goto(url)
        page.get_by_label("Query").fill("tent")
        page.keyboard.press("Enter")
        expect(page.locator(".column h2")).to_have_text(["first_stage", "plain", "fresh", "your weights"])
        plain, fresh, yours = (page.locator(".column").nth(n).locator(".name") for n in (1, 2, 3))
        assert yours.all_inner_texts() == plain.all_inner_texts() != fresh.all_inner_texts()
        assert "<img src=x" in plain.first.inner_text() and page.locator("img").count() == 0
        for name, weight in EXPERIMENT["arms"]["fresh"]["weights"].items():
            page.locator(f"input[name={name}]").fill(str(weight))
        expect(yours).to_have_text(fresh.all_text_contents())
        page.get_by_text("Experiment report").click()
        expect(page.frame_locator("iframe").locator("h1")).to_contain_text("first")
    assert (page.title(), complaints) == ("Rerank Server", [])


def test_the_page_obeys_the_servers_access_rules(shop, browser):
    with page_for(shop.config) as url, httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        for headers, status in (
            ({}, 200),
            ({"origin": "https://other.example"}, 401),
            ({"host": "a.example"}, 401),
        ):
            assert http.post("/api/search", json={"query": "tent"}, headers=headers).status_code == status
    with page_for(shop.config, token=TOKEN) as url:
        assert httpx.post(f"{url}/api/search", json={"query": "tent"}, trust_env=False).status_code == 401
        (page := browser.new_page()).goto(url)
        page.get_by_label("Token").fill(TOKEN)
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_have_text(INDEX)
    with pytest.raises(RerankError, match="token"):
        run("search", "--web", "--host", "0.0.0.0", "--config", shop.config)
