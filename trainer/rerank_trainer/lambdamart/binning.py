"""Turns features into bytes, in blocks of up to 16 features.

A block's histogram fits the first-level cache, and its features fill the lanes of one vector in the search
for a split. Bin 0 holds missing values and rare categories.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.jit import lean_kernel, read_only
from rerank_server.core.trees.ranks import MAX_THRESHOLDS, find_category, rank_of, search_tables
from rerank_trainer.datasets.stored import Rows, by_piece, sampled_rows

LANES = 16
_CHUNK_ROWS, _JOB_ROWS = 1024, 32_768

BLOCK = np.dtype(
    [
        ("start", "i8"),  # the block is a row-major matrix of `width` columns at this place in `bins`
        ("width", "i8"),
        ("n_bins", "i8"),
        ("feature", "i4", LANES),
        ("last_bin", "i4", LANES),
        ("is_categorical", "i4", LANES),
        ("monotone", "f4", LANES),
    ]
)


class Cuts(NamedTuple):
    """By feature. `meanings[feature, bin]` is the bin's upper threshold, or its category."""

    meanings: np.ndarray
    last_bins: np.ndarray
    is_categorical: np.ndarray


def choose_cuts(features: np.ndarray, is_categorical: np.ndarray, *, max_bins: int, n_threads: int) -> Cuts:
    sampled, n_features = sampled_rows(len(features)), features.shape[1]

    def choose(first: int) -> list[np.ndarray]:
        columns = np.ascontiguousarray(features[:, first : first + LANES][sampled].T)
        return [
            _choose_categories(column, max_bins) if categorical else _choose_thresholds(column, max_bins)
            for column, categorical in zip(columns, is_categorical[first:], strict=False)
        ]

    with ThreadPoolExecutor(n_threads) as pool:
        choices = [choice for group in pool.map(choose, range(0, n_features, LANES)) for choice in group]
    if not any(map(len, choices)):
        raise RerankError(
            "Every feature has one value in all training rows, so nothing can be learned. Check the features."
        )
    meanings = np.zeros((n_features, 256))
    for row, choice in zip(meanings, choices, strict=True):
        row[1 : len(choice) + 1] = choice
    return Cuts(meanings, np.array([len(choice) for choice in choices]), is_categorical)


def bin_features(
    parts: Sequence[Rows], cuts: Cuts, monotone: np.ndarray, n_threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the bins of all parts, one after the other, and their blocks. Stored rows pass through once."""
    meanings, last_bins, is_categorical = cuts
    n_rows = sum(map(len, parts))
    blocks = _arrange(last_bins, n_rows, n_threads)
    blocks["is_categorical"], blocks["monotone"] = (
        is_categorical[blocks["feature"]],
        monotone[blocks["feature"]],
    )
    bins = np.empty(n_rows * blocks["width"].sum(), np.uint8)
    thresholds = [row[1 : max(last, 1)] for row, last in zip(meanings, last_bins, strict=True)]
    tables = search_tables(thresholds, np.float32)
    categories = np.where(is_categorical[:, None], meanings, 0).astype(np.int32).ravel()

    def fill(matrix: np.ndarray, places: slice | np.ndarray, first_row: int, job: slice) -> None:
        own = places[job] if isinstance(places, np.ndarray) else np.arange(job.start, job.stop) + places.start
        _fill(matrix[job], own + first_row, blocks, tables, categories, bins)

    with ThreadPoolExecutor(n_threads) as pool:
        for part, first_row in zip(parts, np.cumsum([0, *map(len, parts)]), strict=False):
            for places, matrix in by_piece(part, read_only):
                n_jobs = n_threads * (1 + len(matrix) // (n_threads * _JOB_ROWS))
                ends = np.linspace(0, len(matrix), n_jobs + 1).astype(int)
                list(pool.map(partial(fill, matrix, places, first_row), map(slice, ends[:-1], ends[1:])))
    return bins, blocks


def _choose_thresholds(column: np.ndarray, max_bins: int) -> np.ndarray:
    """Return each bin's upper threshold, the last being infinity; or none for a constant feature."""
    column.sort()
    known = column[: np.searchsorted(column, np.float32(np.nan))]
    gaps = np.flatnonzero(known[1:] != known[:-1])
    if not len(gaps) and len(known) in (0, len(column)):
        return np.zeros(0)
    if len(gaps) > max_bins - 2:
        # Bins hold equal shares. A common value weighs at most two bins, which puts a cut on each side of it.
        weights = np.diff(gaps, prepend=-1, append=len(known) - 1).astype(np.float64)
        for _ in range(3):
            np.minimum(weights, 2 * weights.sum() / max_bins, out=weights)
        ends = np.cumsum(weights)
        wanted = np.linspace(0, ends[-1], max_bins)[1:-1]
        inside = np.searchsorted(ends, wanted)
        nearest = inside - (ends[inside] - wanted > weights[inside] / 2)
        gaps = gaps[np.unique(nearest.clip(0, len(gaps) - 1))]
    below, above = known[gaps], known[gaps + 1]
    with np.errstate(invalid="ignore"):
        middle = below / 2 + above / 2
    return np.r_[np.where((below <= middle) & (middle < above), middle, below), np.inf]


def _choose_categories(column: np.ndarray, max_bins: int) -> np.ndarray:
    categories, counts = np.unique(
        column[(column > -1) & (column < 2**31)].astype(np.int32), return_counts=True
    )
    commonest = np.argsort(-counts, kind="stable")[: min(max_bins - 1, MAX_THRESHOLDS)]
    return np.sort(categories[commonest[counts[commonest] < len(column)]])


def _arrange(last_bins: np.ndarray, n_rows: int, n_threads: int) -> np.ndarray:
    """Put features with like numbers of bins together, in blocks that the threads can share evenly."""
    features = np.argsort(-last_bins, kind="stable")[: np.count_nonzero(last_bins)]
    n_blocks = min(-(-len(features) // (LANES * n_threads)) * n_threads, -(-len(features) // 4))
    blocks, start = np.zeros(n_blocks, BLOCK), 0
    for block, members in zip(blocks, np.array_split(features, n_blocks), strict=True):
        block["start"], block["width"], block["n_bins"] = start, len(members), last_bins[members].max() + 1
        block["feature"][: len(members)], block["last_bin"][: len(members)] = members, last_bins[members]
        start += n_rows * len(members)
    return blocks


@lean_kernel
def _fill(
    features: np.ndarray,
    places: np.ndarray,
    blocks: np.ndarray,
    tables: np.ndarray,
    categories: np.ndarray,
    bins: np.ndarray,
) -> None:
    for chunk in range(0, len(features), _CHUNK_ROWS):
        for block in blocks:
            for lane in range(block["width"]):
                feature, width = np.int64(block["feature"][lane]), block["width"]
                first, is_categorical = block["start"] + lane, block["is_categorical"][lane]
                start, stop = 256 * feature + 1, 256 * feature + 1 + block["last_bin"][lane]
                for row in range(chunk, min(chunk + _CHUNK_ROWS, len(features))):
                    value = features[np.uint64(row), np.uint64(feature)]
                    if is_categorical:
                        found = max(find_category(value, categories, start, stop) - start + 1, 0)
                    else:
                        found = rank_of(value, tables, feature)
                    bins[np.uint64(first + places[np.uint64(row)] * width)] = found
