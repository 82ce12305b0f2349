import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from rerank_server import RerankError, load_model
from rerank_trainer import tuning
from rerank_trainer.lambdamart.params import Params
from tests.evaluation.in_process import run, run_json
from tests.rankings import learnable, write_letor

TUNE = ("tune", "--data", "data.txt", "--n-estimators", 15, "--threads", 1)


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_letor(tmp_path / "data.txt", *learnable(50))


def trials_of(out):
    return json.loads(Path(f"{out}.trials.json").read_text())["trials"]


def test_the_search_starts_at_the_defaults_and_saves_the_best():
    found, trials = run_json(*TUNE, "--out", "m", "--trials", 6, "--max-leaves", 4), trials_of("m")
    run_json("train", *TUNE[1:], "--out", "plain", "--test-share", 0.2, "--max-leaves", 4)
    defaults = load_model("plain").facts["params"]
    assert trials[0]["settings"] == {name: defaults[name] for name in Params.steps if name != "max_leaves"}
    assert len({json.dumps(trial["settings"]) for trial in trials}) == 6
    assert found["settings"] == max(trials, key=lambda trial: trial["value"] or 0)["settings"]
    assert load_model("m").facts["params"].items() >= {**found["settings"], "max_leaves": 4}.items()
    again = run_json("evaluate", "--data", "data.txt", "--model", "m")
    assert found["comparison"]["n_queries"] == again["n_queries"] == 10
    assert found["comparison"]["rankers"]["model"]["ndcg@10"] == again["rankers"]["m"]["ndcg@10"]


def test_the_printed_settings_train_the_same_model():
    flags = run(*TUNE, "--out", "m", "--trials", 4)[1].splitlines()[0].partition(": ")[2].split()
    run_json("train", *TUNE[1:], "--out", "same", "--test-share", 0.2, *flags)
    assert load_model("same").forest.nodes.tobytes() == load_model("m").forest.nodes.tobytes()


def test_the_test_queries_have_no_say(tmp_path):
    (tmp_path / "split.csv").write_text(
        "query_id,split\n" + "".join(f"{query},test\n" for query in range(10))
    )
    before = run_json(*TUNE, "--split", "split.csv", "--out", "a", "--trials", 4)
    X, y, qid = learnable(50)
    write_letor(tmp_path / "data.txt", X, np.where(qid < 10, 3 - y, y), qid)
    after = run_json(*TUNE, "--split", "split.csv", "--out", "b", "--trials", 4)
    assert trials_of("a") == trials_of("b")
    assert (
        after["comparison"]["rankers"]["model"]["ndcg@10"]
        < before["comparison"]["rankers"]["model"]["ndcg@10"] - 0.3
    )


def test_a_killed_search_resumes_and_ends_as_an_unbroken_one(monkeypatch):
    words = map(str, (*TUNE, "--out", "killed", "--trials", 10_000))
    with subprocess.Popen(
        [sys.executable, "-c", "from rerank_cli.app import main; main()", *words]
    ) as process:
        while process.poll() is None and not Path("killed.trials.json").exists():
            time.sleep(0.01)
        process.kill()
    n_done = len(trials_of("killed"))
    n_trials = max(n_done + 2, 13)  # past Optuna's random start
    run_json(*TUNE, "--out", "unbroken", "--trials", n_trials)
    validated, validate = set(), tuning._validate
    monkeypatch.setattr(tuning, "_validate", lambda *given: validated.add(str(given[2])) or validate(*given))
    run_json(*TUNE, "--out", "killed", "--trials", n_trials)
    assert trials_of("killed") == trials_of("unbroken")
    assert 0 < len(validated) <= n_trials - n_done


@pytest.mark.parametrize("words", [(), ("--seed", 1), ("--objective", "map"), ("--folds", 3)])
def test_trials_of_another_search_are_not_mixed_in(tmp_path, words):
    run_json(*TUNE, "--out", "m", "--trials", 1)
    if not words:
        X, y, qid = learnable(50)
        write_letor(tmp_path / "data.txt", X, np.minimum(y, 2), qid)
    with pytest.raises(RerankError, match="holds trials on other data"):
        run(*TUNE, "--out", "m", "--trials", 2, *words)
    assert len(trials_of("m")) == 1


def test_folds_with_nothing_to_measure_are_passed_over(tmp_path):
    X, y, qid = learnable(8)
    write_letor(tmp_path / "data.txt", X, y * (qid < 4), qid)
    found = run_json(*TUNE, "--out", "m", "--trials", 2, "--folds", 8, "--test-share", 0)
    assert found["metrics"]["tuning"]["best"] > 0.7
    assert found["comparison"] is None


def test_a_damaged_list_of_trials_is_named():
    Path("m.trials.json").write_text("{")
    with pytest.raises(RerankError, match=r"m\.trials\.json is not a readable"):
        run(*TUNE, "--out", "m")
