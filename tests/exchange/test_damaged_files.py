"""Whatever a file holds, loading gives a model that scores, or a RerankError."""

import json
import re
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rerank_server import RerankError
from rerank_server.core.importers import detect
from tests.exchange import test_lightgbm, test_xgboost
from tests.exchange.probing import training_data
from tests.exchange.test_ranklib import ranklib, stump

KINDS = ["lightgbm", "xgboost", "dump", "ranklib", "wrapped"]
TOKEN = re.compile(r'-?\d[\d.eE+-]*|"[^"\\]*"|\[[^\[\]{}]*\]|\w+')
ODD = [*"-1 0 1 7 -7 0.5 99999999 2147483648 1e30 1e999 NaN null true [] {} [[1]] [-1]".split(), '"x"', ""]  # noqa: SIM905


@pytest.fixture(scope="module")
def files():
    X, y = training_data()
    frame = pd.DataFrame({"a": X[:, 2], "kind": pd.Categorical([f"k{n % 6:.0f}" for n in X[:, 4]])})
    saved = test_lightgbm.train(frame, y, num_leaves=4).model_to_string(num_iteration=2)
    booster = test_xgboost.train(frame, y, {"enable_categorical": True}, max_depth=2)[:2]
    ensemble = ranklib(stump(2, 0.5, 1, 2) + stump(1, -1, 3, 4))
    inner = {"type": "model/xgboost+json", "definition": test_xgboost.dump(booster)}
    return {
        "lightgbm": re.sub(r"\n\[(?!categorical).*", "", saved),
        "xgboost": booster.save_raw("json").decode(),
        "dump": json.dumps(test_xgboost.dump(booster, with_stats=True), indent=1),
        "ranklib": ensemble,
        "wrapped": json.dumps(
            {"feature_set": {"features": [{"name": "a"}, {"name": "kind"}]}, "model": inner}
        ),
    }


def probe(model):
    return np.tile([[np.nan], [-1], [0], [3], [1e9]], model.forest.n_features)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=150)
@given(random=st.randoms(use_true_random=True), n_changes=st.integers(1, 3))
def test_a_mutated_file_scores_or_is_refused(load, files, kind, random, n_changes):
    text = files[kind]
    for _ in range(n_changes):
        start, stop = random.choice(list(TOKEN.finditer(text))).span()
        text = text[:start] + random.choice(ODD) + text[stop:]
    model = None
    with suppress(RerankError):
        model = load(text)
    if model:
        assert np.isfinite(model.score(probe(model))).all()
        assert np.isfinite(model.explain(probe(model)).contributions).all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_cut_short_is_refused(load, files, kind):
    for length in range(0, len(files[kind].partition("end of trees")[0].rstrip()), 23):
        with pytest.raises(RerankError):
            load(files[kind][:length])


@pytest.mark.parametrize("kind", KINDS)
def test_windows_line_ends_and_a_byte_order_mark_change_nothing(load, files, kind):
    plain, windows = load(files[kind]), load("\ufeff" + files[kind].replace("\n", "\r\n"))
    assert windows.feature_names == plain.feature_names
    assert windows.score(probe(plain)).tolist() == plain.score(probe(plain)).tolist()


@pytest.mark.parametrize(
    ("kind", "pattern", "wrong", "message"),
    [
        ("lightgbm", r"(split_feature=)\d+", "2", "feature beyond"),
        ("lightgbm", r"(left_child=)\S+", "0", "out of range"),
        ("lightgbm", r"(right_child=)\S+", "-99", "out of range"),
        ("lightgbm", r"(leaf_count=).*", "5", "leaf_count has 1 values"),
        ("xgboost", r'("left_children":\[)1', "0", "used twice"),
        ("xgboost", r'("right_children":\[)2', "99", "out of range"),
        ("xgboost", r'("split_indices":\[)\d', "2", "feature beyond"),
        ("dump", r'("yes": )\d', "99", "not its child"),
        ("ranklib", r"(<feature>) 2", "0", "count from 1"),
        ("ranklib", r"(<feature>) 2", "2000000000", "the limit is 100,000"),
    ],
)
def test_an_index_out_of_range_is_refused(load, files, kind, pattern, wrong, message):
    with pytest.raises(RerankError, match=message):
        load(re.sub(pattern, rf"\g<1>{wrong}", files[kind], count=1))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        (b"\x80\x04\x95", "pickle"),
        (b"\xff\xfet\x00", "not UTF-8"),
        (b"a,b\n1,2\n", "not a LightGBM"),
        (b'{"a": 1}', "not an XGBoost"),
        (b"[]", "no trees"),
    ],
)
def test_another_kind_of_file_is_named(load, content, message):
    with pytest.raises(RerankError, match=message):
        load(content)


def test_a_huge_file_is_refused(load, monkeypatch):
    monkeypatch.setattr(detect, "MAX_BYTES", 2**20)
    with pytest.raises(RerankError, match="larger than 1 MiB"):
        load(b" " * 2**21)
