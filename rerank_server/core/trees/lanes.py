"""The vector scorer's kernels: a byte lane per candidate, several trees at once, and no branch on data.

Each lane holds the leaf at which its candidate stands, at first the leftmost. Step `i` moves it to leaf
`i + 1` if it stands under that step's split and goes right there. A split that comes later but lies higher
in the tree overrules the move. `layout` describes the arrays.
"""

import numpy as np

from rerank_server.core.jit import inner_kernel, kernel
from rerank_server.core.simd import (
    convert,
    full,
    has_wide_registers,
    load,
    load_each,
    load_repeated,
    look_up,
    store,
    where,
)
from rerank_server.core.trees.forest import NEAR_ZERO
from rerank_server.core.trees.layout import BIAS, GROUP, ROW_BYTES
from rerank_server.core.trees.ranks import find_category, rank_of


@kernel
def score_in_lanes(
    features: np.ndarray,
    tables: np.ndarray,
    slots: np.ndarray,
    lookups: np.ndarray,
    categories: np.ndarray,
    directions: np.ndarray,
    groups: np.ndarray,
    starts: np.ndarray,
    cuts: np.ndarray,
    lows: np.ndarray,
    leaves: np.ndarray,
    base: float,
) -> np.ndarray:
    """Return float32 scores. The order of additions is fixed, so a score never depends on its neighbours."""
    n_rows = 2 * len(slots)
    for lookup in range(len(lookups)):
        n_rows += lookups[lookup, 4]
    scratch = np.empty((n_rows + GROUP) * ROW_BYTES + 64, np.int8)
    scratch = scratch[-np.int64(scratch.ctypes.data) % 64 :]
    reached, rows = scratch[: GROUP * ROW_BYTES], scratch[GROUP * ROW_BYTES :]
    sums, codes = np.empty(ROW_BYTES), np.empty(ROW_BYTES, np.int64)
    scores = np.empty(len(features), np.float32)

    first = 0
    while first < len(features):
        lanes = _lanes_for(len(features) - first)
        block = features[first : first + lanes]
        _fill_numeric_rows(block, tables, slots, rows)
        _fill_categorical_rows(
            block, lookups, categories, directions, codes, rows[2 * len(slots) * ROW_BYTES :]
        )
        for lane in range(lanes):
            sums[lane] = base
        step = leaf = np.int64(0)
        for group in range(len(groups)):
            stop, table_size = step + GROUP * groups[group, 0], int(groups[group, 1])
            if lanes == 16:
                _descend(rows, starts, cuts, lows, step, stop, reached, 16, 16)
            elif lanes == 32:
                _descend(rows, starts, cuts, lows, step, stop, reached, 8, 32)
            elif has_wide_registers() and lanes == 64:
                _descend(rows, starts, cuts, lows, step, stop, reached, 8, 64)
            elif has_wide_registers():
                _descend(rows, starts, cuts, lows, step, stop, reached, 4, 128)
            elif lanes == 64:
                _descend(rows, starts, cuts, lows, step, stop, reached, 2, 64)
            else:
                _descend(rows, starts, cuts, lows, step, stop, reached, 1, 128)
            _add_leaves(leaves, leaf, table_size, reached, lanes, len(block), sums)
            step, leaf = stop, leaf + GROUP * table_size
        for lane in range(len(block)):
            scores[first + lane] = sums[lane]
        first += lanes
    return scores


@inner_kernel
def _lanes_for(n_left: int) -> int:
    return 128 if n_left > 64 else 64 if n_left > 32 else 32 if n_left > 16 else 16


@inner_kernel
def _fill_numeric_rows(block: np.ndarray, tables: np.ndarray, slots: np.ndarray, rows: np.ndarray) -> None:
    for slot in range(len(slots)):
        feature, row = np.uint64(slots[slot, 0]), 2 * slot * ROW_BYTES
        for lane in range(len(block)):
            rows[np.uint64(row + lane)] = rank_of(block[np.uint64(lane), feature], tables, slot) - BIAS
        if slots[slot, 1]:
            for lane in range(len(block)):
                if abs(block[lane, feature]) <= NEAR_ZERO:
                    rows[row + lane] = -BIAS
    # A second pass, since a vector load would stall on bytes stored just before.
    for slot in range(len(slots)):
        if slots[slot, 2]:
            for at in range(2 * slot * ROW_BYTES, 2 * slot * ROW_BYTES + len(block), 64):
                store(rows, at + ROW_BYTES, load(rows, at, 64) - 1)  # wraps missing around to the top


@inner_kernel
def _fill_categorical_rows(
    block: np.ndarray,
    lookups: np.ndarray,
    categories: np.ndarray,
    directions: np.ndarray,
    codes: np.ndarray,
    rows: np.ndarray,
) -> None:
    row = 0
    for lookup in range(len(lookups)):
        start, stop = np.int64(lookups[lookup, 1]), np.int64(lookups[lookup, 2])
        for lane in range(len(block)):
            value = block[lane, lookups[lookup, 0]]
            found = find_category(value, categories, start, stop)
            codes[lane] = (found if found >= 0 else stop + (value != value)) - start
        for eight in range(lookups[lookup, 4] // 8):
            table = lookups[lookup, 3] + eight * (stop - start + 2)
            for lane in range(len(block)):
                rows[np.uint64(row + lane)] = directions[np.uint64(table + codes[lane])]
            for at in range(row, row + len(block), 64):
                bits = load(rows, at, 64)
                for bit in range(8):
                    store(rows, at + bit * ROW_BYTES, ((bits >> bit) & 1) - BIAS)
            row += 8 * ROW_BYTES


@inner_kernel
def _descend(
    rows: np.ndarray,
    starts: np.ndarray,
    cuts: np.ndarray,
    lows: np.ndarray,
    first_step: int,
    stop: int,
    reached: np.ndarray,
    n_trees: int,
    lanes: int,
) -> None:
    """Write the leaf that each candidate reaches in each tree of a group, `n_trees` trees at a time."""
    for tree in range(0, GROUP, n_trees):
        leaf = (load_repeated(lows, 0, n_trees, lanes) & 0) - BIAS
        next_leaf = full(np.int8(-BIAS), 64)
        for step in range(first_step + tree, stop, GROUP):
            next_leaf += 1
            is_under = leaf >= load_repeated(lows, step, n_trees, lanes)
            values = load_each(rows, starts, step, n_trees, lanes)
            leaf = where(is_under & (values > load_repeated(cuts, step, n_trees, lanes)), next_leaf, leaf)
        store(reached, tree * lanes, leaf ^ BIAS)


@inner_kernel
def _add_leaves(
    leaves: np.ndarray,
    first_leaf: int,
    table_size: int,
    reached: np.ndarray,
    lanes: int,
    n_used: int,
    sums: np.ndarray,
) -> None:
    for lane in range(0, n_used, 16):
        subtotal = full(np.float32(0), 16)
        for tree in range(GROUP):
            table, at = first_leaf + tree * table_size, tree * lanes + lane
            if table_size == 32 or not has_wide_registers():
                subtotal += look_up(leaves, table, 32, reached, at)
            elif table_size == 64:
                subtotal += look_up(leaves, table, 64, reached, at)
            else:
                subtotal += look_up(leaves, table, 256, reached, at)
        store(sums, lane, load(sums, lane, 16) + convert(subtotal, np.float64))
