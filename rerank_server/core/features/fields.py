"""Reads a request's document fields, one value per candidate."""

from functools import lru_cache
from typing import Any

import numpy as np

from rerank_server.core.errors import FeatureMismatchError, RerankError
from rerank_server.core.jit import kernel
from rerank_server.core.parsing import parse_date, parse_number
from rerank_server.core.request import READY_MADE, FieldKind, FieldValues, RankRequest

REDUCTIONS = ("mean", "min", "max", "sum", "first")
_known_date = lru_cache(2**15)(parse_date)  # the same documents come up in search after search


def read_field(request: RankRequest, path: str, kind: FieldKind) -> FieldValues:
    if (found := request.fields.get((path, kind))) is not None:
        return found
    if not request.whole_documents:
        raise FeatureMismatchError(
            f'The model reads the field "{path}" as {kind}, which the request lacks. '
            "Run `rerank deploy` again."
        )
    found = request.fields.get((path, "text"))
    if found is None and kind == "text":
        # A value has no parts, so `title.keyword` can only be the index's other name for `title`.
        found = request.fields.get((path.rpartition(".")[0], "text"))
    counts, texts = found or (np.zeros(len(request.ids), np.int32), [])
    if kind == "text":
        return FieldValues(counts, texts)
    are_short = max(map(len, texts), default=0) < 64
    values = list(map((_known_date if are_short else parse_date) if kind == "date" else parse_number, texts))
    for text, value in zip(texts, values, strict=True):
        is_seconds = 1e8 < value < 1e11 and kind == "date" and text.isdigit() and len(text) > 4
        if is_seconds or (value != value and text):
            expected = "an ISO 8601 date or milliseconds since 1970" if kind == "date" else "a number"
            raise RerankError(f'"{path.removeprefix(READY_MADE)}" is "{text[:100]}"; expected {expected}.')
    return FieldValues(counts, np.array(values, np.float64))


def reduce_values(counts: np.ndarray, values: Any, reduction: str) -> np.ndarray:
    """Return one of REDUCTIONS of each candidate's numbers, or NaN where it has none."""
    if len(counts) == len(values) == np.count_nonzero(counts):
        return np.asarray(values, np.float64)
    return _reduce(np.array(counts, np.int32), np.array(values, np.float64), REDUCTIONS.index(reduction))


@kernel
def _reduce(counts: np.ndarray, values: np.ndarray, reduction: int) -> np.ndarray:
    result, start = np.full(len(counts), np.nan), 0
    for candidate in range(len(counts)):
        n_known, total, lowest, highest, first = 0, 0.0, np.inf, -np.inf, np.nan
        for value in values[start : start + counts[candidate]]:
            if value == value:
                first = first if n_known else value
                n_known, total, lowest, highest = (
                    n_known + 1,
                    total + value,
                    min(lowest, value),
                    max(highest, value),
                )
        if n_known:
            result[candidate] = (total / n_known, lowest, highest, total, first)[reduction]
        start += counts[candidate]
    return result
