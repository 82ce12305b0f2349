import json

import numpy as np
import pytest
import xgboost
from numpy.testing import assert_allclose

from rerank_server import RerankError
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.trees.model import TreeModel
from rerank_trainer.exchange import plugin_trees
from rerank_trainer.exchange.export import FORMATS, export_model
from tests.exchange.probing import edge_rows, training_data
from tests.exchange.test_lightgbm import train
from tests.exchange.twins import plugin_scores

MATCH = {"query": {"match": {"title": "{{query}} {{context.brand}}"}}}
DEFINITIONS = {"a": {"field": "a"}, "b": {"field": "b", "reduce": "max"}, "c": {"field": "c"}}
DEFINITIONS |= {"d": {"field": "d"}, "title": MATCH}


@pytest.fixture(scope="module")
def model(load):
    return load(train(*training_data(), num_leaves=20).model_to_string())


@pytest.fixture(scope="module")
def rows(model):
    return edge_rows(model.forest, training_data()[0], infinite=False, n_copies=3).astype(np.float32)


def defined(model, **changes):
    return TreeModel(model.forest, FeatureSet.from_json(DEFINITIONS | changes, "test"))


def assert_same_scores(exported, scores, expected):
    assert min(scores) >= 0
    assert_allclose(np.array(scores) - exported.score_offset, expected, atol=3e-6)


@pytest.mark.parametrize("format", ["xgboost", "xgboost-raw"])
@pytest.mark.parametrize(("target", "version"), [(None, (3, 2)), ("3.5.0", (3, 8)), ("3.8", (3, 8))])
def test_missing_values_keep_their_direction(model, rows, format, target, version):
    exported = export_model(model, format, name="m", opensearch_version=target)
    scores = plugin_scores(exported.model, exported.features, rows, version)
    assert_same_scores(exported, scores, model.score(rows))


@pytest.mark.parametrize("target", ["3.2", "3.8"])
def test_xgboost_itself_scores_the_raw_export(model, rows, target):
    exported = export_model(model, "model/xgboost+json+raw", name="m", opensearch_version=target)
    booster = xgboost.Booster(
        {"nthread": 1}, model_file=bytearray(exported.model["model"]["model"]["definition"], "utf-8")
    )
    scores = booster.predict(xgboost.DMatrix(rows, feature_names=list(exported.features)))
    assert_same_scores(exported, scores, model.score(rows))


@pytest.mark.parametrize("format", FORMATS)
def test_where_missing_is_zero_only_a_model_that_agrees_is_exported(load, model, rows, format):
    with pytest.raises(RerankError, match=r'tells a missing "Column_\d" from 0'):
        export_model(model, format, name="m", opensearch_version="3.1")
    agreeing = load(train(*training_data(missing=False)).model_to_string())
    exported = export_model(agreeing, format, name="m", opensearch_version="3.1")
    for version in ((3, 1), (3, 8)):
        scores = plugin_scores(exported.model, exported.features, rows, version)
        assert_same_scores(exported, scores, agreeing.score(rows))


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_for_complete_rows_imports_again(load, model, rows, format):
    exported = export_model(model, format, name="m", never_missing=True)
    again, complete = load(exported.model), np.nan_to_num(rows)
    assert len(again.forest.nodes) == len(model.forest.nodes) == exported.n_nodes
    assert_same_scores(exported, again.score(complete), model.score(complete))


@pytest.mark.parametrize("format", FORMATS)
def test_our_feature_set_leaves_the_plugin_nothing_missing_or_negative(model, rows, format):
    exported = export_model(defined(model), format, name="m")
    rows = np.c_[rows[:, :4], np.abs(rows[:, 4])]  # a query's score is never negative
    columns = []
    for feature in exported.feature_set["featureset"]["features"]:
        values = rows[:, list(DEFINITIONS).index(feature["name"].partition(":")[0])]
        if script := feature["template"].get("script_score"):
            sign, missing = (script["script"]["params"][key] for key in ("sign", "missing"))
        else:
            matched, rest = feature["template"]["dis_max"]["queries"]
            sign, missing = matched == MATCH["query"], rest["constant_score"]["boost"]
            assert feature["params"] == ["context", "query"]
        columns.append(np.where(np.isnan(values), missing, np.maximum(sign * values, 0)))
    scores = plugin_scores(exported.model, exported.features, np.transpose(columns), (3, 5))
    assert_same_scores(exported, scores, model.score(rows))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("value", [-2, 3])
def test_a_constant_model_is_lifted_only_if_negative(load, format, value):
    exported = export_model(load([{"nodeid": 0, "leaf": value}]), format, name="m")
    assert exported.score_offset == max(-value, 0)
    assert load(exported.model).score([[1]]).tolist() == [max(value, 0)]


@pytest.mark.parametrize(
    "definition", [{"overlap": "title"}, {"relative": "b"}, {"age": "day"}, {"field": "a", "contains": "x"}]
)
def test_a_feature_that_the_plugin_cannot_compute_is_named(model, definition):
    with pytest.raises(RerankError, match='"a"') as refusal:
        export_model(defined(model, a=definition), "xgboost", name="m")
    assert json.dumps(definition) in str(refusal.value)


@pytest.mark.parametrize(
    ("params", "message"),
    [({"categorical": [4]}, 'categories of "Column_4"'), ({"zero_as_missing": True}, "of 0 as missing")],
)
def test_a_split_that_the_plugin_lacks_is_named(load, params, message):
    with pytest.raises(RerankError, match=message):
        export_model(load(train(*training_data(), **params).model_to_string()), "xgboost", name="m")


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_ADDED_NODES", "--never-missing"), ("MAX_DEPTH", "deep")]
)
def test_an_export_that_outgrows_the_plugin_is_refused(model, monkeypatch, limit, message):
    monkeypatch.setattr(plugin_trees, limit, 2)
    with pytest.raises(RerankError, match=message):
        export_model(model, "xgboost", name="m")
