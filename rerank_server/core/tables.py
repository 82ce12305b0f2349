"""Reads feature values from an array, a dict of columns, or a pandas or Polars data frame."""

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from rerank_server.core.errors import FeatureMismatchError, RerankError, suggest


@lru_cache(maxsize=2**16)
def category_code(text: str) -> int:
    """Return 24 bits, which float32 holds exactly, so that no vocabulary has to travel with features.

    A small whole number is its own code, whether it comes as a number or as text. Other text is hashed.

    >>> category_code("12"), category_code("012") == 12
    (12, False)
    """
    if re.fullmatch(r"0|[1-9][0-9]{0,6}", text):
        return int(text)
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=3).digest()
    return int.from_bytes(digest, "little")


def column_names(table: Any) -> tuple[str, ...] | None:
    """Return None for a table whose columns go by position."""
    names = list(table if isinstance(table, Mapping) else getattr(table, "columns", ()))
    return tuple(names) if names and all(isinstance(name, str) for name in names) else None


def text_columns(table: Any) -> tuple[str, ...]:
    """Return the names of the columns that hold categories by their type."""
    return tuple(name for name in column_names(table) or () if _holds_categories(table[name]))


def _holds_categories(column: Any) -> bool:
    if str(getattr(column, "dtype", "")).lower().startswith(("categor", "enum")):
        return True
    values = np.asarray(column)
    return values.dtype.kind in "OUT" and any(isinstance(value, str) for value in values.tolist())


def as_matrix(
    table: Any, names: Sequence[str] = (), categorical: Collection[str] | None = None
) -> np.ndarray:
    """Return a 2-D float array. Named columns are picked by `names`; None and NaN are missing.

    Text is allowed in the `categorical` columns only, or in any if that is None.
    """
    if (present := column_names(table)) is None:
        matrix = _numbers(table.toarray() if hasattr(table, "toarray") else table, "The features")
        if matrix.shape == (0,):
            return matrix.reshape(0, len(names))
        if matrix.ndim != 2:
            raise RerankError(f"The features need a row per candidate, but have shape {matrix.shape}.")
        return matrix
    if len(set(present)) < len(present):
        raise RerankError(f'Two columns are named "{max(present, key=present.count)}". Rename one.')
    if absent := [name for name in names if name not in present]:
        raise FeatureMismatchError(f'The input has no column "{absent[0]}". {suggest(absent[0], present)}')
    columns = [
        _column(table[name], name, categorical is None or name in categorical) for name in names or present
    ]
    if len({column.shape for column in columns}) > 1 or columns[0].ndim != 1:
        raise RerankError("Each feature's column needs one value per candidate.")
    return np.stack(columns, axis=1)


def _column(column: Any, name: str, may_hold_text: bool) -> np.ndarray:
    if not (may_hold_text and _holds_categories(column)):
        return _numbers(column, f'Column "{name}"')
    values = np.asarray(column, dtype=object).tolist()
    codes = [category_code(value) if isinstance(value, str) else value for value in values]
    return _numbers(np.array(codes, dtype=object), f'Column "{name}"')


def _numbers(values: Any, what: str) -> np.ndarray:
    try:
        array = np.asarray(values)
        if array.dtype.kind in "Mm":
            raise TypeError("float32 is too coarse for times, so give an age in days")
        if array.dtype == object:  # pandas' NA cannot be cast
            known = [np.nan if type(value).__name__ == "NAType" else value for value in array.flat]
            array = np.array(known, dtype=object).reshape(array.shape)
        return array if array.dtype == np.float32 else array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise RerankError(f"{what} must be numbers: {error}.") from error
