"""Rearranges a forest for the vector scorer.

The scorer keeps *rows* of one byte per candidate, and every split becomes "is this row's byte above a
cut?". A numeric feature gets two rows for each 254 of its thresholds: ranks with missing lowest, and
ranks with missing highest. A categorical split gets a row of its own, 1 where the candidate goes right.

Trees stand in groups of 16 of similar size, and a group's splits are interleaved step by step. A tree's
step `i` is the split between its leaves `i` and `i + 1`, counted from the left.
"""

from typing import NamedTuple

import numpy as np

from rerank_server.core.jit import kernel
from rerank_server.core.trees.forest import CATEGORICAL, LEAF, MISSING_RIGHT, ZERO_IS_MISSING, Forest
from rerank_server.core.trees.ranks import MAX_THRESHOLDS, aligned

GROUP = 16
ROW_BYTES = 128
MAX_LEAVES = 256
# Bytes are stored with their top bit flipped, because AVX2 compares signed bytes only.
BIAS = 128


class Layout(NamedTuple):
    """What the scoring kernel reads, apart from the search tables.

    Attributes:
        slots: int32[n_slots, 3]: feature, whether zero is missing, whether its second row is needed.
            Slot `s` fills rows `2s` and `2s + 1`.
        lookups: int32[n, 5] per categorical feature: the feature, its range in `categories`, where its
            part of `directions` starts, and its number of rows, a multiple of 8.
        categories: int32, the sorted categories that each feature's splits name.
        directions: uint8; for every 8 rows, a byte of go-right bits per category, then one for any other
            category and one for missing.
        groups: int32[n_groups, 2]: number of steps, and size of each tree's table of leaves.
        starts: uint32[n_steps * GROUP], where the row of each split begins.
        cuts: int8[n_steps * GROUP].
        lows: int8[n_steps * GROUP], the leftmost leaf under each split.
        leaves: float32, a table per tree.
    """

    slots: np.ndarray
    lookups: np.ndarray
    categories: np.ndarray
    directions: np.ndarray
    groups: np.ndarray
    starts: np.ndarray
    cuts: np.ndarray
    lows: np.ndarray
    leaves: np.ndarray


def lay_out(forest: Forest, trees: np.ndarray) -> tuple[Layout, list[np.ndarray]]:
    """Return the layout of the given trees, and each slot's thresholds."""
    nodes, sizes = forest.nodes, np.diff(forest.offsets)
    is_split = np.repeat(np.isin(np.arange(forest.n_trees), trees), sizes) & (nodes["feature"] != LEAF)
    is_categorical = nodes["flags"] & CATEGORICAL > 0
    rows, cuts = np.zeros(len(nodes), np.int64), np.zeros(len(nodes), np.int64)
    slots, thresholds = _numeric_rows(nodes, np.flatnonzero(is_split & ~is_categorical), rows, cuts)
    lookups = _categorical_rows(forest, np.flatnonzero(is_split & is_categorical), 2 * len(slots), rows)

    trees = trees[np.argsort(-sizes[trees], kind="stable")]
    n_steps = sizes[trees[::GROUP]] // 2
    table_sizes = np.select([n_steps < 32, n_steps < 64], [32, 64], MAX_LEAVES)
    groups = np.column_stack([n_steps, table_sizes]).astype(np.int32)
    steps = _interleave(nodes, forest.offsets, trees, groups, rows, cuts)
    return Layout(slots, *lookups, groups, *map(aligned, steps)), thresholds


def _by_key(keys: np.ndarray, members: np.ndarray) -> list[tuple[int, np.ndarray]]:
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return list(zip(distinct.tolist(), np.split(members[order], starts[1:]), strict=False))


def _numeric_rows(
    nodes: np.ndarray, splits: np.ndarray, rows: np.ndarray, cuts: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    slots: list[tuple[int, int, bool]] = []
    thresholds = []
    keys = 2 * nodes["feature"][splits].astype(np.int64) + (nodes["flags"][splits] & ZERO_IS_MISSING > 0)
    for key, members in _by_key(keys, splits):
        distinct, position = np.unique(nodes["threshold"][members], return_inverse=True)
        missing_right = nodes["flags"][members] & MISSING_RIGHT
        rows[members] = 2 * (len(slots) + position // MAX_THRESHOLDS) + missing_right
        cuts[members] = position % MAX_THRESHOLDS + 1 - missing_right
        for first in range(0, len(distinct), MAX_THRESHOLDS):
            slots.append((key // 2, key % 2, missing_right.any()))
            thresholds.append(distinct[first : first + MAX_THRESHOLDS])
    return np.array(slots, dtype=np.int32).reshape(-1, 3), thresholds


def _categorical_rows(
    forest: Forest, splits: np.ndarray, next_row: int, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    lookups: list[tuple[int, ...]] = []
    categories: list[int] = []
    directions = bytearray()
    for feature, members in _by_key(forest.nodes["feature"][splits], splits):
        tests = [
            (forest.categories[first : first + n].tobytes(), flags & MISSING_RIGHT)
            for first, n, flags in forest.nodes[["first_category", "n_categories", "flags"]][members].tolist()
        ]
        row_of = {test: row for row, test in enumerate(dict.fromkeys(tests))}
        rows[members] = [next_row + row_of[test] for test in tests]
        named = np.unique(np.frombuffer(b"".join(listed for listed, _ in row_of), np.int32))
        goes_right = np.ones((-(-len(row_of) // 8) * 8, len(named) + 2), dtype=bool)
        for (listed, missing_right), row in row_of.items():
            goes_right[row, np.searchsorted(named, np.frombuffer(listed, np.int32))] = False
            goes_right[row, -1] = missing_right
        lookups.append(
            (feature, len(categories), len(categories) + len(named), len(directions), len(goes_right))
        )
        categories += named.tolist()
        directions += np.packbits(goes_right, axis=0, bitorder="little").tobytes()
        next_row += len(goes_right)
    return (
        np.array(lookups, np.int32).reshape(-1, 5),
        np.array(categories, np.int32),
        np.array(directions, np.uint8),
    )


@kernel
def _interleave(
    nodes: np.ndarray,
    offsets: np.ndarray,
    trees: np.ndarray,
    groups: np.ndarray,
    rows: np.ndarray,
    node_cuts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    n_steps = n_leaves = 0
    for group in range(len(groups)):
        n_steps, n_leaves = n_steps + GROUP * groups[group, 0], n_leaves + GROUP * groups[group, 1]
    starts, lows = np.zeros(n_steps, np.uint32), np.zeros(n_steps, np.int8)
    cuts = np.full(n_steps, 255 - BIAS, np.int8)  # no byte is above this, so spare steps move nobody
    leaves = np.zeros(n_leaves, np.float32)
    width, low = np.zeros(2 * MAX_LEAVES, np.int64), np.zeros(2 * MAX_LEAVES, np.int64)
    first_step = first_leaf = 0
    for position in range(len(trees)):
        group, lane = position // GROUP, position % GROUP
        root, size = offsets[trees[position]], offsets[trees[position] + 1] - offsets[trees[position]]
        for at in range(size - 1, -1, -1):
            node = nodes[root + at]
            width[at] = 1 if node["feature"] == LEAF else width[node["left"]] + width[node["right"]]
        for at in range(size):
            node = nodes[root + at]
            if node["feature"] == LEAF:
                leaves[first_leaf + low[at]] = node["value"]
                continue
            low[node["left"]], low[node["right"]] = low[at], low[at] + width[node["left"]]
            step = first_step + (low[node["right"]] - 1) * GROUP + lane
            starts[step], cuts[step] = rows[root + at] * ROW_BYTES, node_cuts[root + at] - BIAS
            lows[step] = low[at] - BIAS
        first_leaf += groups[group, 1]
        if lane == GROUP - 1:
            first_step += GROUP * groups[group, 0]
    return starts, cuts, lows, leaves
