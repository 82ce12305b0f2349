"""Documents' fields read the same by the column, through JSON, and by a plain walk of each."""

import datetime
import math

import msgspec
import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from rerank_server.core.document_fields import DocumentFields, to_json, values_at
from rerank_server.core.tables import as_text

ODD = [np.float32(0.5), np.float64(2), np.int64(3), np.True_, pd.NA, math.nan, math.inf, "\ud800", "é"]
ODD += [np.array([1.5, math.nan]), (1, 2), datetime.date(2024, 3, 5), np.datetime64("2024-03-05")]
SCALARS = st.none() | st.booleans() | st.integers(-9, 9) | st.sampled_from([0.25, "", "7", "x"])
KEYS = st.sampled_from(["a", "b", "a.b"])
VALUES = st.recursive(
    SCALARS | SCALARS | st.sampled_from(ODD),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


def listed(fields, path, kind):
    counts, values = fields.get((path, kind)) or ([0] * len(fields.documents), [])
    return [list(values[end - count : end]) for count, end in zip(counts, np.cumsum(counts), strict=True)]


@settings(max_examples=400)
@given(st.lists(st.dictionaries(KEYS, VALUES), min_size=1, max_size=3))
def test_columns_equal_a_walk_of_each_document(documents):
    for path in ("a", "b", "a.b", "a.b.a"):
        walked = [[value for value in values_at(each, path) if as_text(value) != "inf"] for each in documents]
        are_numbers = all(
            isinstance(value, int | float | np.number | np.bool_) for row in walked for value in row
        )
        for fields in map(DocumentFields, (documents, msgspec.json.decode(to_json(documents)))):
            assert listed(fields, path, "text") == [list(map(as_text, row)) for row in walked]
            assert listed(fields, path, "number") == [row if are_numbers else [] for row in walked]


@given(
    st.lists(
        st.dictionaries(st.sampled_from(["a", "b"]), st.none() | st.booleans() | st.floats()), min_size=1
    )
)
def test_numbers_read_in_one_go_equal_their_columns(documents):
    fields = DocumentFields(documents)
    for key, row in zip("ab", fields.plain_numbers("ab"), strict=True):
        assert [[] if math.isnan(value) else [value] for value in row] == listed(fields, key, "number")
    assert DocumentFields([*documents, {"a": [1, 2]}]).plain_numbers("ab") is None
