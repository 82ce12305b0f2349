"""Reads feature values from an array, a dict of columns, or a pandas or Polars data frame."""

import datetime
import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from rerank_server.core.errors import FeatureMismatchError, RerankError, suggest

N_CODES = 2**24


def category_code(text: str) -> int:
    """Return 24 bits, which float32 holds exactly, so that no vocabulary has to travel with features.

    A small whole number is its own code, whether it comes as a number or as text. Other text is hashed.

    >>> category_code("12"), category_code("012") == 12
    (12, False)
    """
    return _remembered_code(text) if len(text) <= 100 else _code(text)


def _code(text: str) -> int:
    text = re.sub(r"^(-?[0-9]+)\.0$", r"\1", text)  # a column of ids turns into floats when one is missing
    if re.fullmatch(r"0|[1-9][0-9]{0,7}", text) and int(text) < N_CODES:
        return int(text)
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=3).digest()
    return int.from_bytes(digest, "little")


_remembered_code = lru_cache(maxsize=2**16)(_code)


def is_missing(value: Any) -> bool:
    return (
        value is None or type(value).__name__ == "NAType" or value != value
    )  # pandas' NA has no truth value


def as_text(value: Any) -> str:
    """Spell a scalar as JSON would, without the quotes."""
    if type(value) is str and value.isascii():
        return value
    if isinstance(value, np.datetime64):
        return str(value)
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, datetime.date):
        return value.isoformat()
    # Half of a surrogate pair cannot be sent.
    return json.dumps(value) if isinstance(value, bool) else str(value).encode(errors="replace").decode()


def column_names(table: Any) -> tuple[str, ...] | None:
    """Return None for a table whose columns go by position."""
    if hasattr(table, "collect"):
        raise RerankError("The features are a lazy frame. Call its `collect()` first.")
    names = list(table if isinstance(table, Mapping) else getattr(table, "columns", ()))
    if not names or not all(isinstance(name, str) for name in names):
        return None
    if len(set(names)) < len(names):
        raise RerankError(f'Two columns are named "{max(names, key=names.count)}". Rename one.')
    return tuple(names)


def has_categorical_type(column: Any) -> bool:
    return str(getattr(column, "dtype", "")).lower().startswith(("categor", "enum"))


def holds_text(column: Any) -> bool:
    values = np.asarray(column)
    return values.dtype.kind in "OUT" and any(isinstance(value, str) for value in values.tolist())


def as_matrix(table: Any, names: Sequence[str] = (), categorical: Collection[str] = ()) -> np.ndarray:
    """Return a 2-D float array. Named columns are picked by `names`; None and NaN are missing.

    The values of the named `categorical` columns become their codes.
    """
    if (present := column_names(table)) is None:
        matrix = as_numbers(table.toarray() if hasattr(table, "toarray") else table, "The features")
        if matrix.shape == (0,):
            return matrix.reshape(0, len(names))
        if matrix.ndim != 2:
            raise RerankError(f"The features need a row per candidate, but have shape {matrix.shape}.")
        return matrix
    if absent := [name for name in names if name not in present]:
        raise FeatureMismatchError(f'The input has no column "{absent[0]}". {suggest(absent[0], present)}')
    columns = [
        _codes(table[name]) if name in categorical else as_numbers(table[name], f'Column "{name}"')
        for name in names or present
    ]
    if len({column.shape for column in columns}) > 1 or columns[0].ndim != 1:
        raise RerankError("Each feature's column needs one value per candidate.")
    return np.stack(columns, axis=1)


def _codes(column: Any) -> np.ndarray:
    values = column.to_list() if hasattr(column, "to_list") else np.asarray(column, dtype=object).tolist()
    return np.array(
        [np.nan if is_missing(value) else category_code(as_text(value)) for value in values], np.float32
    )


def as_numbers(values: Any, what: str) -> np.ndarray:
    try:
        array = np.asarray(values)
        if array.dtype.kind in "Mm":
            raise TypeError("float32 is too coarse for times, so give an age in days")
        if array.dtype == object:
            known = [np.nan if is_missing(value) else value for value in array.flat]
            array = np.array(known, dtype=object).reshape(array.shape)
        return array if array.dtype == np.float32 else array.astype(np.float64, copy=False)
    except (TypeError, ValueError, OverflowError) as error:
        raise RerankError(f"{what} must be numbers: {error}.") from error
