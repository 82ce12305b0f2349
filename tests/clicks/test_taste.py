import numpy as np
import polars as pl
import pytest

from benchmarks.click_taste import with_taste


def test_taste_comes_from_the_same_users_earlier_lists_alone():
    def taste(clicks):
        rows = {"user": list("aaaaaabb"), "turn": [1, 1, 2, 2, 3, 3, 0, 0], "film": [0, 1] * 4}
        rows = pl.DataFrame({**rows, "click": clicks, "rate_doc_id": 0.25})
        return with_taste(rows, {"x": np.array([[1, 0.5], [0.5, 1]])}).select("^taste_.*$").to_numpy()

    before = taste([1, 0, 0, 0, 0, 0, 0, 0])
    assert np.isnan(before[:2]).all()
    assert before[2:4] == pytest.approx(np.array([[1, 0.75 - 0.25 / 2], [0.5, 0.75 / 2 - 0.25]]))
    np.testing.assert_array_equal(taste([1, 0, 1, 1, 1, 1, 1, 1])[:4], before[:4])
