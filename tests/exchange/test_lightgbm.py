import lightgbm
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from rerank_server import RerankError
from tests.exchange.probing import edge_rows, training_data


def train(X, y, categorical="auto", **params):
    defaults = {"verbose": -1, "num_threads": 1, "min_data_in_leaf": 3, "min_data_per_group": 3}
    data = lightgbm.Dataset(X, y, group=[20] * (len(y) // 20), categorical_feature=categorical)
    defaults |= {"objective": "lambdarank", "num_leaves": 12, "cat_smooth": 1, "cat_l2": 0}
    return lightgbm.train(defaults | params, data, 6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"use_missing": False},
        {"zero_as_missing": True},
        {"categorical": [4]},
        {"boosting": "dart"},
        {"objective": "poisson"},
        {"objective": "regression", "num_leaves": 300, "min_data_in_leaf": 1},
        {"objective": "regression", "min_gain_to_split": 1e9},
    ],
    ids=str,
)
def test_scores_match_lightgbm_on_every_edge(load, params, dtype):
    X, y = training_data()
    booster = train(X, y, **params)
    model = load(booster.model_to_string())
    assert bool(len(model.forest.categories)) == ("categorical" in params)
    with np.errstate(over="ignore"):
        rows = edge_rows(model.forest, X).astype(dtype)
    assert_allclose(model.score(rows), booster.predict(rows, raw_score=True, num_threads=1), atol=2e-6)


def test_a_random_forest_gives_the_mean_of_its_trees(load):
    X, y = training_data()
    booster = train(X, y, objective="regression", boosting="rf", bagging_freq=1, bagging_fraction=0.7)
    assert_allclose(load(booster.model_to_string()).score(X), booster.predict(X), atol=2e-6)


@pytest.mark.parametrize(("ours", "theirs"), [("gain", "gain"), ("splits", "split")])
def test_importance_matches_lightgbm(load, ours, theirs):
    booster = train(*training_data())
    totals = booster.feature_importance(theirs)
    expected = dict(zip(booster.feature_name(), totals / totals.sum(), strict=True))
    assert load(booster.model_to_string()).importance(ours) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "spell",
    [lambda n: f"genre é{n}", lambda n: 100 - 2 * n, lambda n: 1e7 + n],
    ids=["text", "numbers", "floats"],
)
def test_pandas_categories_are_read_by_value(load, spell):
    X, y = training_data()
    frame = pd.DataFrame({"a": X[:, 0], "same": pd.Categorical(["x"] * len(X)), "b": X[:, 1]})
    frame["kind"] = pd.Categorical([spell(int(n)) for n in X[:, 4]])
    booster = train(frame, y)
    model = load(booster.model_to_string())
    # Other categories, and so other codes, than in training.
    later = frame[:50].assign(kind=pd.Categorical([None, spell(45), *frame["kind"][2:50]]))
    assert model.importance()["kind"] > 0
    assert_allclose(model.score(later[["kind", "b", "a", "same"]]), booster.predict(later), atol=2e-6)


def test_an_array_gives_text_categories_by_their_codes(load):
    X, y = training_data()
    frame = pd.DataFrame({"a": X[:, 0], "kind": pd.Categorical([f"k{n}" for n in X[:, 4]])})
    booster = train(frame, y)
    codes = np.c_[frame["a"], frame["kind"].cat.codes]
    assert_allclose(load(booster.model_to_string()).score(codes), booster.predict(codes), atol=2e-6)


def test_ordered_categories_are_refused_with_a_fix_that_works(load):
    X, y = training_data()
    frame = pd.DataFrame({"size": pd.Categorical(X[:, 4].astype(int) * 10, ordered=True)})
    booster = train(frame, y)
    with pytest.raises(RerankError, match="delete the file's last line"):
        load(booster.model_to_string())
    model = load(booster.model_to_string().partition("pandas_categorical")[0])
    assert_allclose(model.score({"size": frame["size"].cat.codes}), booster.predict(frame), atol=2e-6)


@pytest.mark.parametrize(
    ("params", "message"),
    [({"linear_tree": True}, "linear trees"), ({"objective": "multiclass", "num_class": 4}, "multiclass")],
)
def test_what_is_not_a_sum_of_leaves_is_refused_by_name(load, params, message):
    with pytest.raises(RerankError, match=message):
        load(train(*training_data(), **params).model_to_string())


def test_the_json_dump_is_refused_with_the_fix(load):
    with pytest.raises(RerankError, match="save_model"):
        load(train(*training_data()).dump_model())


def test_text_is_refused_where_the_file_has_only_codes(load):
    model = load(train(*training_data(), categorical=[4]).model_to_string())
    with pytest.raises(RerankError, match='"Column_4" must be numbers'):
        model.score({name: [0] for name in model.feature_names} | {"Column_4": ["drama"]})
