"""Builds a dataset from the arrays or data frames that an estimator is given."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rerank_server.core.errors import RerankError, suggest
from rerank_server.core.parsing import parse_number
from rerank_server.core.tables import as_matrix, column_names, has_categorical_type, holds_text, is_missing
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.tradeoffs.settings import RELEVANCE


def dataset_from_arrays(
    X: Any,
    y: Any,
    qid: Any,
    weights: Any = None,
    *,
    names: Sequence[str] = (),
    categorical: Sequence[str | int] | None = None,
    label_names: Sequence[str] = (),
) -> RankingDataset:
    """Columns without names are called f1, f2 and so on, as in a LETOR file.

    Args:
        names: The features to pick from a table, or to name an array's columns by.
        categorical: Names or positions. Without `names`, columns of text or of a categorical type count too.
        label_names: The tasks or objectives. With them, `y` may have a column for each.
    """
    if qid is None:
        raise RerankError(
            "Pass `qid`, with the query id of each row. In scikit-learn's searches, that takes "
            "`set_config(enable_metadata_routing=True)`."
        )
    present, declared = column_names(X), list(() if categorical is None else categorical)
    chosen = {_name_of(column, tuple(names or present)) for column in declared} if present else set()
    if present and not names:
        chosen |= {name for name in present if name not in chosen and _is_category(name, X[name])}
    features = as_matrix(X, names, chosen)
    names = tuple(names or present or (f"f{i + 1}" for i in range(features.shape[1])))
    if not features.size or features.shape[1] != len(names):
        raise RerankError(f"X has shape {features.shape}; expected rows of {len(names) or 'some'} features.")
    if further := _label_columns(y, label_names, len(features)):
        y = np.nan_to_num(further.get(RELEVANCE, next(iter(further.values()))))
    labels = _finite("y", y, len(features))
    weights = None if weights is None else _finite("sample_weight", weights, len(features))
    if weights is not None and (weights < 0).any():
        raise RerankError(
            f"sample_weight is negative in row {np.argmax(weights < 0)}. Weights are 0 or more."
        )
    ids = _per_row("qid", np.asarray(qid), len(features))
    if ids.dtype.kind in "fO" and (
        absent := [str(i) in ("nan", "None", "<NA>") and not isinstance(i, str) for i in ids.tolist()]
    ).count(True):
        raise RerankError(f"qid is missing in row {absent.index(True)}. Drop such rows.")
    chosen |= {_name_of(column, names) for column in declared}
    with np.errstate(over="ignore"):
        return RankingDataset.from_rows(
            features, labels, ids.astype(str) if ids.dtype == object else ids, names,
            weights=weights, further_labels=further,
            categorical=tuple(name for name in names if name in chosen),
        )  # fmt: skip


def _label_columns(y: Any, names: Sequence[str], n_rows: int) -> dict[str, np.ndarray]:
    if not names or ((present := column_names(y)) is None and np.ndim(y) < 2):
        return {}
    if present and RELEVANCE in names and RELEVANCE not in present:
        raise RerankError(f'y has no column "{RELEVANCE}". {suggest(RELEVANCE, present)}')
    names = present or names
    labels = as_matrix(y, names).astype(np.float64)
    if labels.shape != (n_rows, len(names)):
        raise RerankError(
            f"y has shape {labels.shape}, but needs X's {n_rows} rows and a column for each of {list(names)}."
        )
    if len(infinite := np.argwhere(np.isinf(labels))):
        raise RerankError(f"y is infinite in row {infinite[0, 0]}. Make an unknown label NaN.")
    return dict(zip(names, labels.T, strict=True))


def _is_category(name: str, column: Any) -> bool:
    """Numbers that were read as text are numbers. A word among them is a mistake, not a category."""
    if has_categorical_type(column) or not holds_text(column):
        return has_categorical_type(column)
    known = [
        (row, value) for row, value in enumerate(np.asarray(column, object).tolist()) if not is_missing(value)
    ]
    words = [(row, value) for row, value in known if math.isnan(parse_number(str(value)))]
    if words and 2 * len(words) < len(known):
        raise RerankError(
            f'Column "{name}" holds numbers, but "{words[0][1]}" in row {words[0][0]}. '
            "Make that NaN, or name the column in categorical_features."
        )
    return bool(words)


def _name_of(column: str | int, names: tuple[str, ...]) -> str:
    if isinstance(column, int | np.integer) and not isinstance(column, bool) and 0 <= column < len(names):
        return names[column]
    if column not in names:
        raise RerankError(
            f"categorical_features: {column!r} is no feature's name or position. "
            f"{suggest(str(column), names)}"
        )
    return str(column)


def _per_row(name: str, values: np.ndarray, n_rows: int) -> np.ndarray:
    if values.shape not in ((n_rows,), (n_rows, 1)):
        raise RerankError(
            f"{name} has shape {values.shape}, but needs one value for each of X's {n_rows} rows."
        )
    return values.ravel()


def _finite(name: str, values: Any, n_rows: int) -> np.ndarray:
    numbers = as_matrix({name: _per_row(name, np.asarray(values), n_rows)})[:, 0].astype(np.float64)
    if not (is_finite := np.isfinite(numbers)).all():
        raise RerankError(
            f"{name} is {numbers[~is_finite][0]} in row {np.argmin(is_finite)}. "
            "Drop the rows that are not judged."
        )
    return numbers
