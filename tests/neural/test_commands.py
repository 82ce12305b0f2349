"""Every method through train, tune, evaluate and model show, on a table with a second label."""

import numpy as np
import pandas as pd
import pytest

from rerank_server import RerankError, load_model
from rerank_trainer.datasets.feature_files import read_feature_file, write_feature_file
from rerank_trainer.judgments import read_judgments
from tests.evaluation.in_process import run_json
from tests.rankings import learnable

METHODS = {
    "neural": ["--epochs", 8],
    "multitask": ["--epochs", 8, "--task-weights", "uncertainty"],
    "hybrid": ["--epochs", 8, "--n-estimators", 40],
    "rankboost": ["--n-estimators", 40],
}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    X, y, qid = learnable(100)
    frame = pd.DataFrame(X, columns=list("abcdef")).assign(qid=qid, label=y)
    frame["Label.Click"] = (frame["c"] > 0.5).where(qid % 4 > 0)
    frame.to_csv(path := tmp_path_factory.mktemp("labels") / "features.csv", index=False)
    return path


@pytest.mark.parametrize("method", METHODS)
def test_a_method_is_trained_tuned_evaluated_and_shown(method, table, tmp_path):
    common = ["--data", table, "--method", method, "--test-share", 0.2, *METHODS[method]]
    trained = run_json("train", *common, "--out", tmp_path / "model", "--report", tmp_path / "r.html")
    held_out = trained["metrics"]["test"]["rankers"]["model"]["ndcg@10"]
    assert trained["method"] == method and held_out > 0.88

    evaluated = run_json("evaluate", "--data", table, "--model", tmp_path / "model")
    assert evaluated["held_out"]
    assert evaluated["rankers"][str(tmp_path / "model")]["ndcg@10"] == pytest.approx(held_out)
    shown = run_json("model", "show", tmp_path / "model", "--data", table)
    assert [feature["name"] for feature in shown["features"][:2]] == ["a", "b"] and shown["n_features"] == 6
    top = shown["explanation"]["hits"][0]
    parts = sum(feature["contribution"] for feature in top["features"].values())
    assert shown["explanation"]["base"] + parts == pytest.approx(top["score"], abs=1e-4)

    tuned = run_json("tune", *common, "--out", tmp_path / "tuned", "--trials", 2, "--folds", 2)
    assert tuned["metrics"]["tuning"]["best"] >= tuned["metrics"]["tuning"]["default"] > 0.85
    assert tuned["settings"].items() <= load_model(tmp_path / "tuned").facts["params"].items()


@pytest.mark.parametrize(
    "flags",
    [
        ["--tradeoff", "mix:relevance=1,click=1", "--n-estimators", 30],
        ["--method", "multitask", "--epochs", 40],
    ],
)
def test_the_report_plots_the_front(flags, table, tmp_path):
    report = tmp_path / "report.html"
    trained = run_json(
        "train", "--data", table, "--test-share", 0.3, "--out", tmp_path / "m", "--report", report, *flags
    )
    assert list(trained["metrics"]["by_label"]["values"]) == ["relevance", "click"]
    (front,) = load_model(tmp_path / "m").facts["fronts"]
    click, relevance = np.array(front["points"]).T
    assert click[-1] > click[0] + 0.3 and relevance[0] > relevance[-1] + 0.3
    assert "Trade-off: ndcg@10 of relevance against click" in report.read_text()


def test_a_flag_of_another_method_is_refused(table, tmp_path):
    with pytest.raises(RerankError, match="--loss is no setting of lambdamart"):
        run_json("train", "--data", table, "--out", tmp_path / "m", "--loss", "listnet")


@pytest.mark.parametrize("name", ["again.parquet", "again.txt"])
def test_further_labels_survive_our_files_and_are_no_features(name, table, tmp_path):
    dataset = read_feature_file(table)
    write_feature_file(dataset, tmp_path / name)
    again = read_feature_file(tmp_path / name)
    expected = np.where(np.arange(1500) // 15 % 4 > 0, dataset.features[:, 2] > 0.5, np.nan)
    assert again.feature_names == tuple("abcdef")
    assert again.further_labels["click"] == pytest.approx(expected, nan_ok=True)


def test_judgments_carry_further_labels_and_average_repeats(tmp_path):
    (path := tmp_path / "j.csv").write_text("query;doc;grade;label.cart\nq;a;1;0,5\nq;a;1;1\nq;b;0;\n")
    assert read_judgments([path]).table["label.cart"].to_list() == [0.75, None]
    path.write_text("query,doc,grade,label.cart\nq,a,1,often\n")
    with pytest.raises(RerankError, match=r'line 2: label\.cart is "often"'):
        read_judgments([path])
