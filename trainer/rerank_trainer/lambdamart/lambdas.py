"""Lambda gradients (Burges, 2010): RankNet's pull on each pair, times what swapping it does to a metric.

For NDCG, ERR and MAP alike, swapping ranks i < j changes the metric by

    |value[i] - value[j]| * |upper[i] - slope[i] * lower[j]|

with terms that depend on one rank each. So one vector loop over pairs serves all three.
"""

from typing import Any, NamedTuple

import numpy as np

from rerank_server.core.jit import inner_kernel, kernel
from rerank_server.core.simd import convert, count, full, load, maximum, reinterpret, store, total, where
from rerank_trainer.lambdamart.draws import draw

NDCG, ERR, MAP = range(3)
LEAST_GAP = 0.01
_LANES = 16
_LANE_NUMBERS = np.arange(_LANES, dtype=np.int32)
# Up to this size, counting the keys above each key with vectors beats sorting.
_COUNTING_LIMIT = 1024


class Lists(NamedTuple):
    """Rows grouped by query.

    Attributes:
        offsets: int64[n_queries + 1].
        values: float32[n_rows]: the gain (NDCG), the chance of stopping (ERR), or 0 and 1 (MAP).
        scales: float32[n_queries], one over the metric's normaliser; 0 where no order beats another.
        root_weights: float32[n_rows]. A pair weighs the product of these square roots.
        discounts: float32 by rank, 0 past the metric's cutoff.
        metric: NDCG, ERR or MAP.
        top: A pair counts only if one of its rows ranks this high.
    """

    offsets: np.ndarray
    values: np.ndarray
    scales: np.ndarray
    root_weights: np.ndarray
    discounts: np.ndarray
    metric: int
    top: int


class Scratch(NamedTuple):
    """One query's rows, by rank."""

    keys: np.ndarray
    order: np.ndarray
    floats: np.ndarray


def new_scratch(longest: int) -> Scratch:
    size = (longest // _LANES + 3) * _LANES
    return Scratch(np.zeros(size, np.int64), np.zeros(size, np.int64), np.zeros((9, size), np.float32))


@inner_kernel
def sort_query(scores: np.ndarray, start: int, size: int, seed: int, scratch: Scratch) -> None:
    """Fill `scratch.order` with rows by falling score. Ties fall at random, never by file order."""
    keys, order = scratch.keys, scratch.order
    for i in range(size):
        bits, score = draw(seed, start + i), np.float32(scores[np.uint64(start + i)]).view(np.int32)
        ordered_bits = np.int64(score if score >= 0 else -(score & 0x7FFFFFFF))
        keys[i] = ordered_bits << 32 | (bits >> 48 << 17 ^ i) & 0xFFFFFFFF
    if size > _COUNTING_LIMIT:
        _sort_long_query(keys, start, size, order)
        return
    store(keys, size, full(np.int64(-(2**63)), _LANES))
    for i in range(size):
        rank = 0
        for j in range(0, size, _LANES):
            rank += count(load(keys, j, _LANES) > keys[i])
        order[np.uint64(rank)] = start + i


@kernel(_nrt=True, no_cpython_wrapper=True)
def _sort_long_query(keys: np.ndarray, start: int, size: int, order: np.ndarray) -> None:
    for rank, i in enumerate(np.argsort(keys[:size], kind="mergesort")):
        order[size - 1 - rank] = start + i


@inner_kernel
def metric_of_order(lists: Lists, query: int, order: np.ndarray) -> float:
    result, carried = 0.0, 1.0 if lists.metric == ERR else 0.0
    for rank in range(lists.offsets[query + 1] - lists.offsets[query]):
        if not lists.discounts[rank]:
            break
        value = lists.values[order[rank]]
        if lists.metric == MAP:
            carried += value
        result += lists.discounts[rank] * value * (1.0 if lists.metric == NDCG else carried)
        if lists.metric == ERR:
            carried *= 1 - value
    return result * lists.scales[query]


@inner_kernel
def _fill_swap_terms(lists: Lists, size: int, floats: np.ndarray) -> None:
    value, upper, slope, lower, discounts = floats[0], floats[1], floats[2], floats[3], lists.discounts
    if lists.metric == NDCG:
        for rank in range(size):
            upper[rank], slope[rank], lower[rank] = discounts[rank], 1.0, discounts[rank]
    elif lists.metric == MAP:
        n_above = between = 0.0
        for rank in range(size):
            lower[rank], slope[rank] = (n_above + value[rank]) * discounts[rank] - between, 1.0
            between += value[rank] * discounts[rank]
            upper[rank] = (n_above + 1) * discounts[rank] - between
            n_above += value[rank]
    else:
        reach, tail = 1.0, 0.0
        for rank in range(size):
            upper[rank], slope[rank] = discounts[rank] * reach, 1 / (1 - value[rank])
            reach *= 1 - value[rank]
        for rank in range(size - 1, -1, -1):  # sums from the end keep their precision as they shrink
            own = upper[rank]
            upper[rank] = own - slope[rank] * tail
            tail += own * value[rank]
            lower[rank] = own - tail


@inner_kernel(forceinline=True)
def _exp(x: Any) -> Any:
    """e^x to six digits for x <= 0, and never below e^-80."""
    twos = maximum(x, -80.0) * 1.442695041
    whole = convert(twos - 0.5, np.int32)
    f = twos - convert(whole, np.float32)
    series = 1 + f * (
        0.6931472
        + f * (0.2402265 + f * (0.05550327 + f * (0.009618057 + f * (0.001340043 + f * 0.000154614))))
    )
    return series * reinterpret((whole + 127) << 23, np.float32)


@inner_kernel
def query_lambdas(
    lists: Lists, query: int, scores: np.ndarray, scratch: Scratch, lambdas: np.ndarray, hessians: np.ndarray
) -> None:
    """Write each row's upward pull and its curvature, given `scratch.order`.

    As in LightGBM, pairs whose scores are close weigh more, since they are the ones about to swap, and a
    query's total pull grows only as its logarithm.
    """
    size, order, floats = lists.offsets[query + 1] - lists.offsets[query], scratch.order, scratch.floats
    value, upper, slope, lower, score = floats[0], floats[1], floats[2], floats[3], floats[4]
    odds, weight, pull, curve = floats[5], floats[6], floats[7], floats[8]
    best, worst = np.float32(-np.inf), np.float32(np.inf)
    for rank in range(size):
        row = np.uint64(order[rank])
        value[rank], score[rank], weight[rank] = lists.values[row], scores[row], lists.root_weights[row]
        best, worst = max(best, scores[row]), min(worst, scores[row])
    _fill_swap_terms(lists, size, floats)
    zero = full(np.float32(0), _LANES)
    store(weight, size, zero)
    store(score, size, zero + best)
    for j in range(0, size, _LANES):
        store(odds, j, _exp(load(score, j, _LANES) - best))
        store(pull, j, zero)
        store(curve, j, zero)

    uses_gap, all_pulls, lane = best > worst, zero, load(_LANE_NUMBERS, 0, _LANES)
    for i in range(min(lists.top, size - 1)):
        own_pull, own_curve, own_weight = zero, zero, weight[i] * lists.scales[query]
        for j in range((i + 1) // _LANES * _LANES, size, _LANES):
            better = value[i] - load(value, j, _LANES)
            swap = better * (upper[i] - slope[i] * load(lower, j, _LANES))
            swap = where(lane > i - j, maximum(swap, 0 - swap) * load(weight, j, _LANES) * own_weight, 0)
            if uses_gap:
                gap = score[i] - load(score, j, _LANES)
                swap /= maximum(gap, 0 - gap) + LEAST_GAP
            other = load(odds, j, _LANES)
            per_odds = 1 / (other + odds[i])
            wins, loses = odds[i] * per_odds, other * per_odds
            force, bend = swap * where(better > 0, loses, 0 - wins), swap * wins * loses
            store(pull, j, load(pull, j, _LANES) - force)
            store(curve, j, load(curve, j, _LANES) + bend)
            own_pull, own_curve, all_pulls = (
                own_pull + force,
                own_curve + bend,
                all_pulls + maximum(force, 0 - force),
            )
        lambdas[order[i]], hessians[order[i]] = total(own_pull), total(own_curve)

    scale, pulled = 1.0, 2.0 * total(all_pulls)
    if pulled > 0:
        scale = np.log1p(pulled) / (np.log(2.0) * pulled)
    for rank in range(size):
        row, led = np.uint64(order[rank]), rank < min(lists.top, size - 1)
        lambdas[row] = scale * (pull[rank] + (lambdas[row] if led else 0))
        hessians[row] = scale * (curve[rank] + (hessians[row] if led else 0))
