import json
from pathlib import Path

import pandas as pd
import pytest

from rerank_cli.commands.model import model_app
from rerank_server import RerankError, load_model
from rerank_server.core.model_store import save_model
from rerank_server.core.trees.model import TreeModel
from tests.exchange.probing import training_data
from tests.exchange.test_lightgbm import train
from tests.exchange.test_ranklib import ranklib, stump

CONFIG = """
features:
  title: {query: {match: {title: "{{query}}"}}}
  votes: {field: votes}
  unused: {overlap: title}
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("ranklib.txt").write_text(ranklib(stump(1, 0.5, -2, 2) + stump(2, 10, 0, 8)))
    Path("rerank.yaml").write_text(CONFIG)
    Path("rows.txt").write_text("0 qid:1 1:1 2:1\n0 qid:7 1:1 2:3\n2 qid:7 1:0 2:30\n")

    def run(line):
        model_app(line, result_action="return_value", exit_on_error=False)
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in line else printed

    return run


def test_show_prints_size_definitions_and_facts_but_no_history(run):
    run("import ranklib.txt --out m --config rerank.yaml")
    model = load_model("m")
    save_model(TreeModel(model.forest, model.features, {"metrics": {"ndcg@10": 0.5}, "history": [1]}), "m")
    printed = run("show m")
    assert "2 trees, 4 leaves, 3 features" in printed
    assert '{"field": "votes"}' in printed
    assert 'metrics: {"ndcg@10": 0.5}' in printed
    assert run("show m --json")["facts"] == {"metrics": {"ndcg@10": 0.5}}


def test_show_explains_one_query_best_hit_first(run):
    explanation = run("show ranklib.txt --data rows.txt --query-id 7 --json")["explanation"]
    assert explanation["base"] == 0.5 * ((-2 + 2) / 2 + (0 + 8) / 2)
    assert [hit["score"] for hit in explanation["hits"]] == [0.5 * (-2 + 8), 0.5 * (2 + 0)]
    assert explanation["hits"][0]["features"]["f2"] == {"value": 30, "contribution": 0.5 * (8 - 4)}
    assert "f2 +2.000, f1 -1.000" in run("show ranklib.txt --data rows.txt --query-id 7")


def test_import_matches_named_features_by_name_unless_told(run):
    X, y = training_data()
    booster = train(pd.DataFrame(X[:, :2], columns=["votes", "title"]), y)
    booster.save_model("lightgbm.txt")
    run("import lightgbm.txt --out m --features title,votes")
    assert load_model("m").score(X[:, [1, 0]]) == pytest.approx(booster.predict(X[:, :2]), abs=1e-6)
    with pytest.raises(RerankError, match='"title" is not among'):
        run("import lightgbm.txt --out m --features votes,name")
    run("import lightgbm.txt --out m --features votes,name --match position")
    assert load_model("m").score(X[:, :2]) == pytest.approx(booster.predict(X[:, :2]), abs=1e-6)


def test_import_refuses_a_config_that_would_hash_a_number(run):
    Path("rerank.yaml").write_text(CONFIG.replace("{field: votes}", "{field: votes, categorical: true}"))
    with pytest.raises(RerankError, match='reads "votes" as a number'):
        run("import ranklib.txt --out m --config rerank.yaml")


def test_export_writes_the_model_and_the_features_that_it_uses(run):
    run("import ranklib.txt --out m --config rerank.yaml")
    result = run("export m --format ranklib --out shop.json --json")
    features = json.loads(Path(result["feature_set"]).read_text())["featureset"]["features"]
    assert [feature["name"] for feature in features] == result["features"] == ["title", "votes"]
    assert json.loads(Path("shop.json").read_text())["model"]["name"] == "shop"
    assert load_model("shop.json").score([[0, 0]]).tolist() == [0.5 * -2 + result["score_offset"]] == [0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("show ranklib.txt --data rows.txt --query-id 3", 'no query "3"'),
        ("show ranklib.txt --query-id 3", "--data"),
        ("import ranklib.txt --out m --features a", "2 features, but 1"),
        ("import ranklib.txt --out m --features a,a", "named twice"),
        ("export ranklib.txt --format onnx --out m.json", "xgboost, xgboost-raw, ranklib"),
        ("export ranklib.txt --format ranklib --out ranklib.txt", "part of the model"),
        ("export ranklib.txt --format xgboost-raw --out m.json --opensearch-version 2.19", "does not read"),
    ],
)
def test_a_mistake_is_named(run, line, message):
    with pytest.raises(RerankError, match=message):
        run(line)
