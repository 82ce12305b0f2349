from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import config_context
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, GroupKFold

from rerank_server import Reranker, RerankError, load_model
from rerank_server.core.trees.forest import LEAF
from rerank_trainer import LambdaMARTRanker
from rerank_trainer.datasets.arrays import dataset_from_arrays
from rerank_trainer.lambdamart import training
from rerank_trainer.lambdamart.params import Params
from rerank_trainer.lambdamart.training import RunOptions, train_lambdamart
from tests.rankings import learnable

X, Y, QID = learnable()
X_TEST, Y_TEST, QID_TEST = TEST = learnable(seed=1)
PLAIN = {"subsample": 1, "max_features": 1, "n_thresholds": 255, "l2": 0}


def fit(X=X, y=Y, qid=QID, n_estimators=60, fit_options=None, **settings):
    return LambdaMARTRanker(n_estimators, **settings).fit(X, y, qid=qid, **fit_options or {})


def same_trees(one, other):
    return one.forest.nodes.tobytes() == other.forest.nodes.tobytes()


@pytest.mark.parametrize("objective", ["ndcg", "ndcg@5", "err", "map"])
def test_it_learns_and_the_saved_model_scores_the_same(objective, tmp_path):
    ranker = fit(n_estimators=None, objective=objective)
    assert ranker.score(X_TEST, Y_TEST, qid=QID_TEST) > 0.93
    ranker.save(tmp_path / "ltr")
    assert np.array_equal(load_model(tmp_path / "ltr").score(X_TEST), ranker.predict(X_TEST))
    assert set(np.argsort(-ranker.feature_importances_)[:2]) == {0, 1}


def test_the_first_tree_has_the_best_split_and_newtons_step():
    """With two rows a query and equal scores, every lambda is +-c and every hessian c / 2."""
    rng = np.random.default_rng(0)
    y, qid = np.tile([1, 0], 100), np.repeat(np.arange(100), 2)
    X = (rng.normal(size=(200, 3)) + y[:, None] * [0.3, 1, 0.5]).astype(np.float32)
    X[rng.random(200) < 0.3 * y, 1] = np.nan
    sign = 2 * y - 1
    splits = [
        (column <= cut) | (np.isnan(column) & side)
        for column in X.T
        for cut in np.unique(column)[:-2]
        for side in (False, True)
    ]
    best = max(
        splits, key=lambda left: sign[left].sum() ** 2 / left.sum() + sign[~left].sum() ** 2 / (~left).sum()
    )
    ranker = fit(X, y, qid, 1, max_leaves=2, min_samples_leaf=1, learning_rate=0.5, **PLAIN)
    assert ranker.predict(X) == pytest.approx(np.where(best, sign[best].mean(), sign[~best].mean()), abs=1e-3)


def messy():
    rng = np.random.default_rng(2)
    X, y, qid = learnable(n_queries=300, size=30, n_features=37)
    X[:, 2], X[:, 3], X[:, 4] = rng.integers(300, size=len(X)), X[:, 0], np.round(X[:, 1])
    X[rng.random(X.shape) < 0.1] = np.nan
    return X, y, qid


@pytest.mark.parametrize("n_threads", [2, 3, 7])
def test_any_number_of_threads_grows_the_same_trees(n_threads, monkeypatch):
    monkeypatch.setattr(training, "usable_cpus", lambda: 8)
    X, y, qid = messy()
    settings = {
        "n_estimators": 8,
        "categorical_features": [2],
        "fit_options": {"eval_set": (X[:900], y[:900], qid[:900])},
    }
    one, many = (fit(X, y, qid, n_jobs=n, **settings).model_ for n in (1, n_threads))
    assert same_trees(one, many) and one.facts == many.facts
    assert not same_trees(one, fit(X, y, qid, random_state=1, **settings).model_)


def test_training_sees_the_rows_that_scoring_sends_to_each_leaf():
    X, y, qid = messy()
    varied = np.repeat(np.ptp(y.reshape(-1, 30), axis=1) > 0, 30)
    ranker = fit(
        X, y, qid, 1, categorical_features=[2], max_leaves=200, min_samples_leaf=7, max_depth=9, **PLAIN
    )
    leaves = ranker.model_.forest.nodes[ranker.model_.forest.nodes["feature"] == LEAF]
    values, counts = np.unique(ranker.predict(X[varied]), return_counts=True)
    assert counts.tolist() == [leaves["cover"][leaves["value"] == value].sum() for value in values]
    assert leaves["cover"].min() >= 7 and len(leaves) > 100


def test_depth_is_limited():
    assert max(map(len, fit(max_depth=2, max_leaves=31).model_.forest.trees)) == 7
    assert max(map(len, fit(max_depth=6, min_samples_leaf=1).model_.forest.trees)) > 2 * 31


def test_early_stopping_keeps_the_trees_up_to_the_best_recent_mean():
    ranker = fit(n_estimators=5000, learning_rate=0.05, patience=20, fit_options={"eval_set": TEST})
    history = ranker.model_.facts["history"]
    best = max(range(100, len(history) + 1), key=lambda n: np.mean(history[n // 2 : n]))
    assert (ranker.n_estimators_, len(history)) == (best, best + 20) and best < 4000
    assert ranker.score(X_TEST, Y_TEST, qid=QID_TEST) == pytest.approx(history[best - 1], abs=2e-3)


@pytest.mark.parametrize("missing_is_good", [True, False])
def test_missing_values_learn_their_side_and_are_not_zero(missing_is_good):
    column = np.where((Y > 1) == missing_is_good, np.nan, np.round(X[:, 2]))[:, None]
    missing, zero = fit(column, Y > 1).predict([[np.nan], [0]])
    assert (missing > zero + 1) if missing_is_good else (missing < zero - 1)


@pytest.mark.parametrize(
    "frame", [pd.DataFrame, pl.DataFrame, lambda columns: pd.DataFrame(columns).astype({"brand": "category"})]
)
def test_text_columns_are_categories(frame):
    brand = np.random.default_rng(0).integers(30, size=len(Y))
    ranker = fit(frame({"noise": X[:, 2], "brand": [f"b{n}" for n in brand]}), brand % 3 == 0)
    scores = ranker.predict(
        frame({"brand": [*(f"b{n}" for n in range(30)), "unseen", None], "noise": np.zeros(32)})
    )
    assert set(np.argsort(-scores[:30])[:10]) == set(range(0, 30, 3)) and scores[30] == scores[31]


@pytest.mark.parametrize(
    "ids", [np.arange(8), 10**8 + np.arange(8), np.arange(-8, 0), np.arange(8) / 8, list("abcdefgh")]
)
def test_any_values_are_categories_in_frames_and_documents_alike(ids):
    which = np.random.default_rng(0).integers(8, size=len(Y))
    ranker = fit(pd.DataFrame({"c": pd.Categorical(np.array(ids)[which])}), which % 2)
    scores, reranker = ranker.predict({"c": ids}), Reranker(ranker.model_)
    assert scores[1::2].min() > scores[::2].max()
    documents = [{"c": i} for i in np.array(ids).tolist()]
    for ranking in (
        reranker.rerank("", documents),
        reranker.rerank("", features=pd.DataFrame({"c": ids}, dtype="category")),
    ):
        assert np.array_equal(ranking.scores, scores[ranking.order])


def test_numbers_that_were_read_as_text_stay_numbers():
    assert same_trees(fit({"a": X[:, 0].astype(str)}).model_, fit({"a": X[:, 0]}).model_)


def test_scikit_learns_search_finds_the_better_setting():
    search = GridSearchCV(LambdaMARTRanker(), {"n_estimators": [1, 50]}, cv=GroupKFold(2))
    with config_context(enable_metadata_routing=True):
        assert search.fit(X, Y, groups=QID, qid=QID).best_params_ == {"n_estimators": 50}


def test_monotone_features_never_turn_back():
    grid = np.repeat(X_TEST[:40, None, :], 50, axis=1)
    ranker = fit(y=Y + (np.sin(4 * X[:, 0]) > 0) * 2, monotone={"f1": 1, "f2": -1})
    for feature, sign in ((0, 1), (1, -1)):
        swept = grid.copy()
        swept[:, :, feature] = np.linspace(-3, 3, 50)
        steps = sign * np.diff(ranker.predict(swept.reshape(-1, 6)).reshape(40, 50))
        assert steps.min() >= 0 and steps.max() > 0


def test_weights_decide_between_queries_that_disagree():
    y = np.where(QID % 2, X[:, 0] > 0, X[:, 0] < 0)
    for favoured in (0, 1):
        weights = np.where(favoured == QID % 2, 1000, 100)
        low, high = fit(X[:, :1], y, fit_options={"sample_weight": weights}).predict([[-1], [1]])
        assert (high > low) == favoured


def test_explicit_gains_override_the_labels_order():
    ranker = fit(gain={0: 5, 1: 2, 2: 1, 3: 0})
    assert ranker.score(X_TEST, Y_TEST, qid=QID_TEST) > 0.93
    assert np.corrcoef(ranker.predict(X_TEST), Y_TEST)[0, 1] < -0.7


def test_continued_training_adds_to_the_saved_trees(tmp_path):
    first = fit(n_estimators=3)
    first.save(tmp_path / "ltr")
    more = fit(n_estimators=40, fit_options={"init_model": tmp_path / "ltr"})
    assert more.n_estimators_ == 43 and more.model_.forest.nodes.tobytes().startswith(
        first.model_.forest.nodes.tobytes()
    )
    assert more.score(X, Y, qid=QID) > first.score(X, Y, qid=QID)


@pytest.mark.parametrize("validates", [True, False])
def test_an_interrupted_run_resumes_to_the_very_same_model(tmp_path, validates):
    train, valid = (
        dataset_from_arrays(*messy(), categorical=[2]),
        dataset_from_arrays(*learnable(n_features=37, seed=5)),
    )
    arguments, grown = (train, valid if validates else None, Params(n_estimators=40)), []

    def interrupt(n_trees):
        grown.append(n_trees)
        if sum(grown) > 10:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_lambdamart(*arguments, RunOptions(checkpoint=tmp_path / "kept", progress=interrupt))
    resumed = train_lambdamart(*arguments, RunOptions(checkpoint=tmp_path / "kept", progress=grown.append))
    assert sum(grown) == 40 and not (tmp_path / "kept").exists()
    assert same_trees(resumed, train_lambdamart(*arguments))


def test_rankers_clone_and_train_side_by_side():
    ranker = LambdaMARTRanker(5, n_jobs=2)
    with ThreadPoolExecutor(3) as pool:
        one, *others = pool.map(lambda _: clone(ranker).fit(X, Y, qid=QID).model_, range(3))
    assert all(same_trees(one, other) for other in others)


SHUFFLED = np.random.default_rng(0).permutation(len(Y))
AWKWARD = {
    "scattered text ids": (X[SHUFFLED], Y[SHUFFLED], [f"q{n}" for n in QID[SHUFFLED]]),
    "labels 0/1/10/100": (X, np.array([0, 1, 10, 100])[Y], QID),
    "fractional labels": (X, Y / 3.3, QID),
    "huge labels": (X, Y * 1e20, QID),
    "negative labels": (X, Y - 1, QID),
    "only negative labels": (X, Y - 5, QID),
    "one-document queries": (X, Y, np.where(QID < 30, 1000 + np.arange(len(Y)), QID)),
    "30 rows": (X[:30], Y[:30], QID[:30]),
    "infinite and constant features": (
        np.c_[
            np.where(abs(X[:, :2]) > 1.5, X[:, :2] * np.inf, X[:, :2]),
            np.ones((len(X), 2)),
            np.full((len(X), 2), np.nan),
        ],
        Y,
        QID,
    ),
    "one query of 50,000 rows": learnable(n_queries=1, size=50_000),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_data_gives_a_useful_model(case):
    ranker = fit(*AWKWARD[case], n_estimators=None)
    assert ranker.score(X_TEST, Y_TEST, qid=QID_TEST) > 0.8  # a random order scores 0.5


@pytest.mark.parametrize(
    "options, message",
    [
        ({"y": np.ones(len(Y))}, "No training query has two documents with different labels"),
        ({"qid": np.arange(len(Y))}, "No training query has two documents with different labels"),
        ({"X": np.ones_like(X)}, "Every feature has one value"),
        ({"X": X[:0], "y": [], "qid": []}, "X has shape"),
        ({"y": np.where(Y == 3, np.nan, Y)}, "y is nan in row"),
        ({"y": Y[1:]}, "one value for each"),
        ({"qid": None}, "Pass `qid`"),
        ({"qid": np.where(QID == 1, np.nan, QID)}, "qid is missing in row 15"),
        ({"X": {"a": ["n/a", *X[1:, 0].tolist()]}}, '"n/a" in row 0'),
        ({"X": X * 1e9, "categorical_features": [0]}, "whole number below"),
        ({"y": Y + 1, "objective": "map"}, "For MAP"),
        ({"min_samples_leaf": 5000}, "Lower min_samples_leaf"),
        ({"learning_rate": 0}, "learning_rate: input should be greater than 0"),
        ({"objective": "mrr"}, "use ndcg, err or map"),
        ({"monotone": {"f11": 1}}, 'Did you mean "f1"'),
        ({"gain": {0: 0}}, "for label 1"),
        ({"categorical_features": [9]}, "no feature's name or position"),
        ({"fit_options": {"sample_weight": -Y}}, "negative"),
        ({"fit_options": {"eval_set": (X, 0 * Y, QID)}}, "No validation query"),
        ({"fit_options": {"eval_set": (X[:, :3], Y, QID)}}, "rows of 6 features"),
    ],
)
def test_bad_input_names_the_cause(options, message):
    with pytest.raises(RerankError, match=message):
        fit(**options)
