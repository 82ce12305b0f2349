"""Reads XGBoost's JSON forms, and the requests and replies in which the LTR plugin wraps a model."""

import json
from typing import Any

from rerank_server.core.errors import RerankError
from rerank_server.core.importers.adapting import reading_missing_as_zero, with_feature_names
from rerank_server.core.importers.ranklib import read_ranklib
from rerank_server.core.importers.xgboost_dump import read_xgboost_dump
from rerank_server.core.importers.xgboost_saved import read_xgboost_saved
from rerank_server.core.trees.model import TreeModel

_TYPES = ("model/ranklib", "model/xgboost+json", "model/xgboost+json+raw")


def read_json_model(written: Any) -> TreeModel:
    names = None
    while isinstance(written, dict) and (inner := written.get("_source") or written.get("model")):
        if "feature_set" in written:
            names = [feature["name"] for feature in written["feature_set"]["features"]]
        written = inner
    if not (isinstance(written, dict) and "definition" in written):
        return _read_xgboost(written)
    kind, definition = written["type"], written["definition"]
    if kind not in _TYPES:
        raise RerankError(f"the LTR model's type is {kind}. Only trees are supported: {', '.join(_TYPES)}")
    if written.get("feature_normalizers"):
        raise RerankError("it has feature_normalizers, which are not supported. Train on the plain values")
    if kind == "model/ranklib":
        model = read_ranklib(definition)
    else:
        model = _read_xgboost(json.loads(definition) if isinstance(definition, str) else definition)
    if names is None:
        return model
    return with_feature_names(model, names, match="position" if kind == "model/ranklib" else "name")


def _read_xgboost(written: Any) -> TreeModel:
    match written:
        case list():
            return read_xgboost_dump(written)
        case {"splits": list(trees)}:
            model = read_xgboost_dump(trees)
        case {"learner": _}:
            model = read_xgboost_saved(written)
        case {"tree_info": _}:
            raise RerankError("it is LightGBM's dump_model(). Save the model with save_model('model.txt')")
        case _:
            raise RerankError("this JSON is not an XGBoost model, an XGBoost dump or an LTR plugin model")
    return reading_missing_as_zero(model) if written.get("missing_as_zero") in (True, "true") else model
