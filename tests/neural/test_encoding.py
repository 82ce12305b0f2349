from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.stats import rankdata

from rerank_server import RerankError
from rerank_trainer.datasets.arrays import dataset_from_arrays
from rerank_trainer.neural.transforms import fit_encoding

TRANSFORMS = ["quantile", "piecewise", "log1p", "standard"]


def encoding_of(X, transform, **options):
    return fit_encoding(dataset_from_arrays(X, np.zeros(len(X)), np.zeros(len(X)), **options), transform)


def standard(values):
    return (values - np.nanmean(values, axis=0)) / np.nanstd(values, axis=0)


@pytest.mark.parametrize(
    "transform, twin, tolerance",
    [
        ("standard", lambda X: X, 1e-4),
        ("log1p", lambda X: np.sign(X) * np.log1p(abs(X)), 1e-4),
        ("quantile", lambda X: rankdata(X, axis=0), 0.2),
    ],
)
def test_a_transform_equals_its_plain_twin(transform, twin, tolerance):
    X = np.random.default_rng(0).standard_t(3, size=(2000, 19)).astype(np.float32)
    assert np.abs(encoding_of(X, transform)(X) - standard(twin(X))).max() < tolerance


def test_piecewise_gives_each_quarter_an_input():
    X = np.arange(1001.0)[:, None]
    inputs = encoding_of(X, "piecewise")(X)
    assert inputs == pytest.approx(standard(np.clip(X - [0, 250, 500, 750], 0, 250)), abs=0.02)


def test_missing_values_and_categories_get_flags():
    X = np.array([[1, 7], [3, 7], [np.nan, 9]] * 5 + [[2, 4]])
    inputs = encoding_of(X, "standard", categorical=[1])(np.array([[np.nan, 9], [2, 7], [2, 4], [2, np.nan]]))
    assert inputs.round(5).tolist() == [[0, 0, 1, 0, 1], [0, 0, 0, 1, 0], [0] * 5, [0] * 5]


@pytest.mark.parametrize("transform", TRANSFORMS)
@given(trained=arrays(np.float32, (20, 3)), served=arrays(np.float64, (5, 4)), seed=st.integers(0, 9))
def test_any_values_give_bounded_inputs(transform, trained, served, seed):
    X = np.c_[trained, np.random.default_rng(seed).random(20)]
    assert np.abs(encoding_of(X, transform)(served)).max() < 1e8


def test_a_flag_past_the_features_is_refused():
    with pytest.raises(RerankError, match="encoding is damaged"):
        replace(encoding_of(np.eye(2), "standard"), flags=np.array([[2, 0]], np.int32))
