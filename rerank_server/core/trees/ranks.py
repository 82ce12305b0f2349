"""Turns a feature's values into one-byte ranks among its thresholds, for training and for scoring.

Rank 0 means missing. Any other value has rank 1 plus the number of thresholds below it, so
`value <= thresholds[i]` is the same as `1 <= rank <= i + 1`.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from rerank_server.core.jit import inner_kernel
from rerank_server.core.simd import count, load

MAX_THRESHOLDS = 254
TABLE_SIZE = 16 + 256


def search_tables(thresholds: Sequence[np.ndarray], dtype: DTypeLike) -> np.ndarray:
    """Return a table per sorted threshold list, for `rank_of` on values of `dtype`.

    A table holds 16 signposts, then 256 edges: minus infinity, the first value of `dtype` above each
    threshold, and NaN, which no value reaches.
    """
    exact = np.full((len(thresholds), 255), np.nan)
    for row, values in zip(exact, thresholds, strict=True):
        row[: len(values)] = values
    with np.errstate(over="ignore"):
        nearest = exact.astype(dtype)
        above = np.where(nearest > exact, nearest, np.nextafter(nearest, np.inf, dtype=dtype))
    tables = np.full((len(thresholds), TABLE_SIZE), np.nan, dtype=dtype)
    tables[:, 16] = -np.inf
    tables[:, 17:] = np.where(exact == np.inf, np.nan, above)
    tables[:, :15] = tables[:, 32::16]
    return aligned(tables)


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return an array that starts a cache line, so that no vector straddles two."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    spare = np.empty(n_bytes + 64, dtype=np.uint8)
    start = -spare.ctypes.data % 64
    return spare[start : start + n_bytes].view(dtype).reshape(shape)


def aligned(array: np.ndarray) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


@inner_kernel(forceinline=True)
def rank_of(value: float, tables: np.ndarray, table: int) -> int:
    """Search in two vector steps, with no branch."""
    start = table * TABLE_SIZE
    passed = 16 * count(load(tables, start, 16) <= value)
    return passed + count(load(tables, start + 16 + passed, 16) <= value)


@inner_kernel(forceinline=True)
def find_category(value: float, categories: np.ndarray, start: int, stop: int) -> int:
    """Return where a value's whole part stands in the sorted, non-empty `categories[start:stop]`, or -1."""
    if not -1 < value < 2.0**31:
        return -1
    category, size = int(value), stop - start
    while size > 1:
        half = size // 2
        start += half * (categories[start + half] <= category)
        size -= half
    return start if categories[start] == category else -1
