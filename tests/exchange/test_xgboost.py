import json

import numpy as np
import pandas as pd
import pytest
import xgboost
from numpy.testing import assert_allclose

from rerank_server import RerankError
from tests.exchange.probing import edge_rows, training_data
from tests.exchange.twins import plugin_scores

NAMES = ["title", "body", "votes", "age", "kind"]
CATEGORY = {"feature_types": [*"qqqqc"], "enable_categorical": True}


def train(X, y, matrix=None, **params):
    data = xgboost.DMatrix(X, y, nthread=1, **(matrix or {}))
    if params.setdefault("objective", "rank:ndcg").startswith("rank"):
        data.set_group([20] * (len(y) // 20))
    if params["objective"] == "survival:aft":
        data.set_info(label_lower_bound=y, label_upper_bound=y)
    return xgboost.train({"nthread": 1, "max_depth": 4, "min_child_weight": 0} | params, data, 6)


def margins(booster, rows, **matrix):
    return booster.predict(xgboost.DMatrix(rows, nthread=1, **matrix), output_margin=True)


def dump(booster, **options):
    return [json.loads(tree) for tree in booster.get_dump(dump_format="json", **options)]


@pytest.mark.parametrize(
    ("params", "matrix"),
    [
        ({}, {}),
        ({"booster": "dart", "rate_drop": 0.5}, {}),
        ({"num_parallel_tree": 3, "subsample": 0.7}, {}),
        ({"objective": "reg:squarederror", "tree_method": "exact", "gamma": 3}, {}),
        ({"objective": "reg:squarederror", "max_depth": 12, "lambda": 0}, {}),
        ({}, CATEGORY),
        ({"max_cat_to_onehot": 100}, CATEGORY),
    ],
    ids=str,
)
def test_scores_match_xgboost_on_every_edge(load, params, matrix):
    X, y = training_data()
    booster = train(X, y, matrix, **params)
    model = load(booster.save_raw("json"))
    assert bool(len(model.forest.categories)) == bool(matrix)
    rows = edge_rows(model.forest, X, infinite=False)
    assert_allclose(model.score(rows), margins(booster, rows, **matrix), atol=3e-6)


def test_infinity_goes_where_inplace_predict_sends_it(load):
    X, y = training_data()
    booster = train(X, y)
    model = load(booster.save_raw("json"))
    rows = edge_rows(model.forest, X)
    assert_allclose(model.score(rows), booster.inplace_predict(rows, predict_type="margin"), atol=3e-6)


@pytest.mark.parametrize(
    "objective",
    "binary:hinge binary:logistic binary:logitraw count:poisson rank:map rank:pairwise reg:absoluteerror "  # noqa: SIM905
    "reg:gamma reg:logistic reg:pseudohubererror reg:quantileerror reg:squaredlogerror reg:tweedie "
    "survival:aft survival:cox".split(),
)
def test_base_score_becomes_a_margin(load, objective):
    X, y = training_data()
    binary = objective.startswith("binary") or objective in ("reg:logistic", "rank:map")
    extra = {"quantile_alpha": 0.7} if "quantile" in objective else {}
    booster = train(X, y > 1 if binary else y + 1, objective=objective, base_score=0.3, **extra)
    assert_allclose(load(booster.save_raw("json")).score(X), margins(booster, X), rtol=1e-5, atol=3e-6)


def test_early_stopping_ends_where_the_estimator_does(load):
    X, y = training_data()
    estimator = xgboost.XGBRegressor(early_stopping_rounds=3, learning_rate=1, num_parallel_tree=2, n_jobs=1)
    booster = estimator.fit(X[:200], y[:200], eval_set=[(X[200:], y[200:])], verbose=False).get_booster()
    assert estimator.best_iteration + 1 < booster.num_boosted_rounds()
    assert_allclose(load(booster.save_raw("json")).score(X), estimator.predict(X), atol=3e-6)


def test_contributions_and_importance_match_xgboost(load):
    X, y = training_data()
    booster = train(X, y, objective="reg:squarederror")
    model = load(booster.save_raw("json"))
    expected = booster.predict(xgboost.DMatrix(X), pred_contribs=True, approx_contribs=True)
    assert_allclose(model.explain(X).contributions, expected[:, :-1], atol=1e-5)
    assert_allclose(model.explain(X).base, expected[:, -1], atol=1e-5)
    for imported in (model, load(dump(booster, with_stats=True))):
        for ours, theirs in (("gain", "total_gain"), ("cover", "total_cover"), ("splits", "weight")):
            totals = booster.get_score(importance_type=theirs)
            shares = {name: total / sum(totals.values()) for name, total in totals.items()}
            assert imported.importance(ours) == pytest.approx(shares, rel=1e-4)


def with_categories(spell):
    X, y = training_data()
    frame = pd.DataFrame({"a": X[:, 0], "kind": pd.Categorical([spell(int(n)) for n in X[:, 4]])})
    return frame, train(frame, y, {"enable_categorical": True})


@pytest.mark.parametrize("spell", [lambda n: f"genre {n}", lambda n: 100 - 2 * n], ids=["text", "numbers"])
def test_pandas_categories_are_read_by_value(load, spell):
    frame, booster = with_categories(spell)
    model = load(booster.save_raw("json"))
    later = frame[:20].assign(kind=pd.Categorical(list(frame["kind"][:20])))
    assert model.importance()["kind"] > 0
    assert_allclose(model.score(later), margins(booster, frame, enable_categorical=True)[:20], atol=3e-6)


def test_category_names_that_xgboost_garbles_are_refused(load):
    with pytest.raises(RerankError, match='"kind" has categories beyond ASCII'):
        load(with_categories(lambda n: f"café {n}")[1].save_raw("json"))


@pytest.mark.parametrize(
    ("params", "form", "message"),
    [
        ({"booster": "gblinear"}, "json", "gblinear"),
        ({"objective": "multi:softprob", "num_class": 4}, "json", "multiclass"),
        ({}, "ubj", r"UBJSON.*save_model\('model.json'\)"),
    ],
)
@pytest.mark.filterwarnings("ignore:(?s).*are not used")
def test_other_models_are_refused_by_name(load, params, form, message):
    with pytest.raises(RerankError, match=message):
        load(train(*training_data(), **params).save_raw(form))


@pytest.mark.parametrize("matrix", [{}, CATEGORY], ids=["numbers", "categories"])
def test_a_dump_with_numbered_features_scores_by_position(load, matrix):
    X, y = training_data()
    X[:, 0] = 1  # never split on, so the dump does not mention it
    booster = train(X, y, matrix, base_score=0)
    model = load(booster.get_dump(dump_format="json"))
    rows = edge_rows(model.forest, X, infinite=False)
    assert_allclose(model.score(rows), margins(booster, rows, **matrix), atol=3e-6)


def test_a_dump_takes_its_order_from_the_plugins_feature_set(load):
    X, y = training_data()
    booster = train(X, y, {"feature_names": NAMES}, base_score=0)
    expected = margins(booster, X, feature_names=NAMES)
    inner = {"type": "model/xgboost+json", "definition": json.dumps(dump(booster)), "feature_normalizers": {}}
    feature_set = {"name": "set", "features": [{"name": name} for name in [*NAMES, "unused"]]}
    reply = {"_source": {"type": "model", "model": {"name": "m", "feature_set": feature_set, "model": inner}}}
    assert_allclose(load(reply).score(np.c_[X, y]), expected, atol=3e-6)
    for bare in (dump(booster), {"splits": dump(booster)}, {"model": {"name": "m", "model": inner}}):
        assert load(bare).feature_names == tuple(sorted(NAMES))
        assert_allclose(load(bare).score(pd.DataFrame(X, columns=NAMES)), expected, atol=3e-6)


def test_the_plugins_missing_as_zero_flag_is_obeyed(load):
    X, y = training_data()
    booster = train(X, y, base_score=0)
    model = load({"splits": dump(booster), "missing_as_zero": True})
    assert_allclose(model.score(X), margins(booster, np.nan_to_num(X)), atol=3e-6)


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        ({"type": "model/linear", "definition": {"title": 1}}, "model/linear"),
        ({"type": "model/ranklib", "definition": "", "feature_normalizers": {"a": {}}}, "normalizers"),
    ],
)
def test_other_plugin_models_are_refused_by_name(load, inner, message):
    with pytest.raises(RerankError, match=message):
        load({"model": {"name": "m", "model": inner}})


def test_a_published_dump_scores_as_in_the_plugin(load, public_data):
    text = (public_data / "formats/ltr_xgboost_dump.json").read_text()
    model = load(text)
    X = np.random.default_rng(0).exponential(30, (50, model.forest.n_features))
    rows = edge_rows(model.forest, X, n_copies=1)
    body = {"model": {"model": {"type": "model/xgboost+json", "definition": text}}}
    assert_allclose(model.score(rows), plugin_scores(body, model.feature_names, rows, (3, 8)), atol=1e-5)


@pytest.mark.parametrize("beside_the_trees", [True, False])
def test_dart_weights_count_in_either_layout(load, beside_the_trees):
    X, *rest = training_data()
    plain = json.loads(train(X, *rest, base_score=0).save_raw("json"))
    unweighted, booster = load(plain).score(X), plain["learner"]["gradient_booster"]
    weights = {"weight_drop": [0.25] * len(booster["model"]["trees"])}
    if beside_the_trees:
        booster["model"] |= weights
    else:
        plain["learner"]["gradient_booster"] = {"name": "dart", "gbtree": booster, **weights}
    assert_allclose(load(plain).score(X), unweighted / 4, atol=1e-6)
