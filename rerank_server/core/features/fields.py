"""Reads a request's document fields, one value per candidate."""

import numpy as np

from rerank_server.core.errors import FeatureMismatchError
from rerank_server.core.jit import kernel
from rerank_server.core.parsing import parse_date, parse_number
from rerank_server.core.request import FieldKind, FieldValues, RankRequest

REDUCTIONS = ("mean", "min", "max", "sum", "first")


def read_field(request: RankRequest, path: str, kind: FieldKind) -> FieldValues:
    if (found := request.fields.get((path, kind))) is not None:
        return found
    if not request.whole_documents:
        raise FeatureMismatchError(
            f'The model reads the field "{path}" as {kind}, which the request lacks. '
            "Run `rerank deploy` again."
        )
    absent = FieldValues(np.zeros(len(request.ids), np.int32), [])
    # A document has no `.keyword`: that is the index's name for the same values.
    counts, texts = request.fields.get((path, "text")) or request.fields.get(
        (path.removesuffix(".keyword"), "text"), absent
    )
    parse = {"number": parse_number, "date": parse_date}.get(kind)
    return FieldValues(counts, np.array([parse(text) for text in texts], np.float64) if parse else texts)


def reduce_values(counts: np.ndarray, values: object, reduction: str) -> np.ndarray:
    """Return one of REDUCTIONS of each candidate's numbers, or NaN where it has none."""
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
