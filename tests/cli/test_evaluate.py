import json
import subprocess
import sys

import lightgbm
import numpy as np
import pytest

from rerank_server import RerankError, load_model
from tests.evaluation.in_process import run, run_json
from tests.rankings import learnable, ndcg, write_letor

QUICK = ("--n-estimators", 30, "--threads", 1)


@pytest.fixture(autouse=True)
def trained(tmp_path, monkeypatch):
    """A model of the first two features, and one that sees noise alone."""
    monkeypatch.chdir(tmp_path)
    X, y, qid = learnable()
    run_json("train", "--data", write_letor(tmp_path / "train.txt", X, y, qid), "--out", "good", *QUICK)
    run_json("train", "--data", write_letor(tmp_path / "noise.txt", X[::-1], y, qid), "--out", "poor", *QUICK)
    write_letor(tmp_path / "test.txt", *learnable(40, seed=1))


def test_models_are_compared_with_the_first():
    found = run_json(
        "evaluate", "--data", "test.txt", "--model", "poor", "good", "--metric", "ndcg@3,10", "map"
    )
    X, y, _ = learnable(40, seed=1)
    lists = zip(load_model("good").score(X).reshape(40, -1), y.reshape(40, -1), strict=True)
    expected = np.mean([ndcg(list(2.0 ** labels[np.argsort(-scores)] - 1), 3) for scores, labels in lists])
    assert found["rankers"]["good"]["ndcg@3"] == pytest.approx(expected, abs=0.01)  # ties may fall otherwise
    assert (found["baseline"], found["held_out"], found["n_queries"]) == ("poor", True, 40)
    assert {name: each["verdict"] for name, each in found["changes"]["good"].items()} == dict.fromkeys(
        ["ndcg@3", "ndcg@10", "map"], "better"
    )
    printed = run("evaluate", "--data", "test.txt", "--model", "poor", "good", "--convention", "trec_eval")[1]
    assert all(
        text in printed for text in ("40 held-out", "Most helped", "trec_eval. Gain: the grade itself")
    )


def test_training_queries_are_left_out(tmp_path):
    both = zip(learnable(), learnable(40, seed=1), strict=True)
    X, y, _ = (np.concatenate(pair) for pair in both)
    write_letor(tmp_path / "all.txt", X, y, np.repeat(np.arange(500, 620), 15))
    mixed, clean = (
        run_json("evaluate", "--data", name, "--model", "good") for name in ("all.txt", "test.txt")
    )
    assert (mixed["n_queries"], mixed["rankers"]) == (40, clean["rankers"])


@pytest.mark.parametrize(
    "models, bar, code",
    [(["good"], "0.85", 0), (["good", "poor"], "0.85", 3), (["good"], "precision@15=0.9", 3)],
)
def test_the_gate_sets_the_exit_code(models, bar, code):
    found = run("evaluate", "--data", "test.txt", "--model", *models, "--fail-below", bar, "--json")
    assert (found[0], json.loads(found[1])["passed"]) == (code, code == 0)


def test_the_gate_never_passes_on_training_queries():
    assert run_json("evaluate", "--data", "train.txt", "--model", "good")["held_out"] is False
    with pytest.raises(RerankError, match="training queries"):
        run("evaluate", "--data", "train.txt", "--model", "good", "--fail-below", "0")


def test_another_tools_model_is_not_called_held_out():
    X, y, _ = learnable()
    rows = lightgbm.Dataset(X, y, group=[15] * 80)
    lightgbm.train({"objective": "lambdarank", "verbose": -1, "num_threads": 1}, rows, 5).save_model(
        "other.txt"
    )
    assert run_json("evaluate", "--data", "train.txt", "--model", "other.txt")["held_out"] is None


@pytest.mark.parametrize(
    "words, message",
    [
        (["--fail-below", "80"], "from 0 to 1"),
        (["--fail-below", "nan"], "from 0 to 1"),
        (["--fail-below", "first_stage"], "no first-stage scores"),
        (["--convention", "trec"], "trec_eval"),
        (["--among", "index"], "Add --live"),
        (["--by", "intent"], "--split"),
        (["--split-by", "group"], "no document ids"),
        (["--report", "test.txt"], r"ends in \.html"),
        (["--report", "good/report.html"], "inside the model's folder"),
    ],
)
def test_mistakes_are_explained(words, message):
    with pytest.raises(RerankError, match=message):
        run("evaluate", "--data", "test.txt", "--model", "good", *words)


def test_a_column_of_the_users_breaks_results_down(tmp_path):
    rows = [f"{query},{'brand' if query < 10 else 'generic'}" for query in range(40)]
    (tmp_path / "queries.csv").write_text("\n".join(["query_id,intent", *rows]))
    found = run_json(
        "evaluate", "--data", "test.txt", "--model", "good", "--split", "queries.csv", "--by", "intent"
    )
    assert {name: each["n_measured"] for name, each in found["by_type"].items()} == {
        "generic": 30,
        "brand": 10,
    }


def test_cross_validation_measures_every_query_and_then_trains_on_all():
    found = run_json("train", "--data", "train.txt", "--out", "folded", "--folds", 4, *QUICK)
    assert found["metrics"]["cross_validation"]["n_queries"] == 80
    assert load_model("folded").forest.nodes.tobytes() == load_model("good").forest.nodes.tobytes()


def test_training_loads_no_heavy_library():
    script = (
        "import sys; from rerank_cli.app import create_app\n"
        "words = 'train --data train.txt --out again --test-share 0.2'.split()\n"
        "create_app()(words, result_action='return_value')\n"
        "print([*{'scipy.special', 'sklearn', 'polars', 'optuna', 'jinja2'} & sys.modules.keys()])"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert "16 held-out queries" in printed
    assert printed.splitlines()[-1] == "[]"
