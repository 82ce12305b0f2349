"""Finds a node's best split in one block's histogram, with a feature in each lane."""

from typing import Any

import numpy as np

from rerank_server.core.jit import inner_kernel
from rerank_server.core.simd import convert, count, full, load, maximum, minimum, store, where
from rerank_trainer.lambdamart.binning import LANES
from rerank_trainer.lambdamart.draws import as_share, draw
from rerank_trainer.lambdamart.histograms import BIN_SIZE, HISTOGRAM_SIZE

MIN_HESSIAN = 1e-3

# The settings that kernels read. Each thread has a copy, and fills in the last row for each tree.
# A shift is what a worker adds to its own number for a query or a row, to get the number in the whole data.
RULES = np.dtype(
    [
        *((name, "i8") for name in ("max_leaves", "max_depth", "min_samples_leaf", "n_thresholds")),
        *((name, "i8") for name in ("n_features", "is_constrained", "has_given_lambdas", "seed")),
        *((name, "i8") for name in ("query_shift", "row_shift", "valid_row_shift")),
        *((name, "f8") for name in ("learning_rate", "l2", "max_features", "subsample")),
        *[("tree_seed", "i8"), ("tree_l2", "f8"), ("lambda_unit", "f8"), ("hessian_unit", "f8")],
    ]
)
# `sums` are the integer amounts (lambda, hessian, rows). A leaf's value must stay within `bounds`.
GROWING = np.dtype(
    [("sums", "i8", 3), ("bounds", "f8", 2), ("value", "f8"), ("depth", "i8"), ("slot", "i8"), ("left", "i8")]
)
SPLIT = np.dtype(
    [
        ("gain", "f8"),
        *((name, "i8") for name in ("feature", "block", "lane", "bin")),
        ("left_sums", "i8", 3),
        ("goes_left", "u1", 256),
    ]
)

# Rows of a thread's `lanes` array, which says what `_scan` may try and holds what it found.
FIRST, STRIDE, LAST, _BEST_BIN, _MISSING_LEFT = range(5)


def new_split_scratch() -> tuple[np.ndarray, ...]:
    return (
        np.zeros((5, LANES), np.int32),
        np.zeros(LANES, np.float32),
        np.zeros(HISTOGRAM_SIZE, np.int32),
        np.zeros((2, 256)),
    )


@inner_kernel
def newton_step(node: Any, rules: Any) -> float:
    step = (
        node["sums"][0]
        * rules["lambda_unit"]
        / (node["sums"][1] * rules["hessian_unit"] + rules["tree_l2"] + 1e-12)
    )
    return min(max(step, node["bounds"][0]), node["bounds"][1])


@inner_kernel(forceinline=True)
def choose_tries(block: Any, seed: int, rules: Any, lanes: np.ndarray) -> int:
    """Draw the features and thresholds to try. Return the lanes of the categories among them, as bits."""
    always_tried, categorical_lanes = seed % rules["n_features"], 0
    for lane in range(LANES):
        feature, last = block["feature"][lane], block["last_bin"][lane]
        bits = draw(seed, feature)
        is_tried = lane < block["width"] and (
            as_share(bits) < rules["max_features"] or feature == always_tried
        )
        if is_tried and block["is_categorical"][lane]:
            categorical_lanes, is_tried = categorical_lanes | 1 << lane, False
        stride = max((last - 1) // rules["n_thresholds"], 1)
        lanes[FIRST, lane] = 1 + ((bits >> 32) * stride >> 31) if is_tried else 0
        lanes[STRIDE, lane], lanes[LAST, lane] = stride, last if is_tried else 0
    return categorical_lanes


@inner_kernel
def find_split(
    histogram: np.ndarray, block: Any, node: Any, seed: int, rules: Any, scratch: Any, split: Any
) -> None:
    """Fill in `split`, apart from its block. Its gain is 0 if no split helps."""
    lanes, gains, _, _ = scratch
    categorical_lanes = choose_tries(block, seed, rules, lanes)
    has_missing = count(load(histogram, 2 * LANES, LANES) > 0) > 0
    _scan(
        histogram, block["n_bins"], has_missing, load(block["monotone"], 0, LANES), node, rules, lanes, gains
    )

    split["gain"], split["feature"] = 0.0, -1
    for lane in range(block["width"]):
        if beats(gains[lane], block["feature"][lane], split):
            split["gain"], split["feature"], split["lane"] = gains[lane], block["feature"][lane], lane
    if split["gain"] > 0:
        lane = split["lane"]
        split["bin"] = lanes[_BEST_BIN, lane]
        for bin in range(256):
            split["goes_left"][bin] = bin <= split["bin"]
        split["goes_left"][0] = lanes[_MISSING_LEFT, lane]
    for lane in range(block["width"]):
        if categorical_lanes >> lane & 1:
            _try_categories(histogram, block, lane, node, rules, scratch, split)
    if split["gain"] > 0:
        _sum_left(histogram, block, node, split)


@inner_kernel
def beats(gain: float, feature: int, split: Any) -> bool:
    """Ties go to the earlier feature, so that the arrangement in blocks does not matter."""
    return gain > split["gain"] or (gain == split["gain"] and feature < split["feature"])


@inner_kernel
def _sum_left(histogram: np.ndarray, block: Any, node: Any, split: Any) -> None:
    lane, pull, hessian, n_rows = split["lane"], 0, 0, 0
    for bin in range(block["last_bin"][lane] + 1 if block["is_categorical"][lane] else split["bin"] + 1):
        if split["goes_left"][bin]:
            at = np.uint64(bin * BIN_SIZE + lane)
            pull, hessian = pull + histogram[at], hessian + histogram[at + np.uint64(LANES)]
            n_rows += histogram[at + np.uint64(2 * LANES)]
    split["left_sums"][0], split["left_sums"][1], split["left_sums"][2] = pull, hessian, n_rows
    if not block["is_categorical"][lane] and not histogram[2 * LANES + lane]:
        split["goes_left"][0] = 2 * n_rows >= node["sums"][2]  # never seen missing here: join the majority


@inner_kernel
def _scan(
    histogram: np.ndarray,
    n_bins: int,
    has_missing: bool,
    monotone: Any,
    node: Any,
    rules: Any,
    lanes: np.ndarray,
    gains: np.ndarray,
) -> None:
    """Try each lane's bins from its first by its stride, and its last, with missing values on either side."""
    pull_unit, hessian_unit, l2 = (
        np.float32(rules["lambda_unit"]),
        np.float32(rules["hessian_unit"]),
        np.float32(rules["tree_l2"]),
    )
    all_pull, all_hessian, all_rows = node["sums"][0], node["sums"][1], node["sums"][2]
    fewest, lowest, highest = (
        rules["min_samples_leaf"],
        np.float32(node["bounds"][0]),
        np.float32(node["bounds"][1]),
    )
    step, is_constrained = newton_step(node, rules), rules["is_constrained"]
    unsplit = step * (2 * all_pull * rules["lambda_unit"] - step * (all_hessian * rules["hessian_unit"] + l2))
    stride, last, zero = (
        load(lanes, STRIDE * LANES, LANES),
        load(lanes, LAST * LANES, LANES),
        full(np.int32(0), LANES),
    )
    best, best_bin, best_side = full(np.float32(unsplit * (1 + 1e-5) + 1e-12), LANES), zero, zero

    for missing_left in range(1 + has_missing):
        pull, hessian, n_rows, due = zero, zero, zero, load(lanes, FIRST * LANES, LANES)
        for bin in range(1 - missing_left, n_bins):
            pull += load(histogram, bin * BIN_SIZE, LANES)
            hessian += load(histogram, bin * BIN_SIZE + LANES, LANES)
            n_rows += load(histogram, bin * BIN_SIZE + 2 * LANES, LANES)
            if bin == 0:
                continue
            is_due = due == bin
            due = where(is_due, due + stride, due)
            left_g, right_g = (
                convert(pull, np.float32) * pull_unit,
                convert(all_pull - pull, np.float32) * pull_unit,
            )
            left_h = convert(hessian, np.float32) * hessian_unit + l2
            right_h = convert(all_hessian - hessian, np.float32) * hessian_unit + l2
            allowed = (is_due | (last == bin)) & (minimum(n_rows, all_rows - n_rows) >= fewest)
            allowed &= minimum(left_h, right_h) >= l2 + np.float32(MIN_HESSIAN)
            if is_constrained:
                left = minimum(maximum(left_g / left_h, lowest), highest)
                right = minimum(maximum(right_g / right_h, lowest), highest)
                gain = left * (2 * left_g - left * left_h) + right * (2 * right_g - right * right_h)
                allowed &= (right - left) * monotone >= 0
            else:
                gain = (left_g * left_g * right_h + right_g * right_g * left_h) / (left_h * right_h)
            better = allowed & (gain > best)
            best, best_bin = where(better, gain, best), where(better, bin, best_bin)
            best_side = where(better, missing_left, best_side)
    store(gains, 0, where(best_bin > 0, best - np.float32(unsplit), 0))
    store(lanes, _BEST_BIN * LANES, best_bin)
    store(lanes, _MISSING_LEFT * LANES, best_side)


@inner_kernel
def _try_categories(
    histogram: np.ndarray, block: Any, lane: int, node: Any, rules: Any, scratch: Any, split: Any
) -> None:
    """Order the categories by their smoothed step, and scan that order from each end like a number (Fisher).

    Categories that are rare at this node go right, with missing and unseen ones.
    """
    lanes, gains, sorted_histogram, table = scratch
    steps, categories = table[0], table[1]
    prior, n_kept = 10.0 * node["sums"][1] / node["sums"][2] + 1, 0
    for bin in range(1, block["last_bin"][lane] + 1):
        at = bin * BIN_SIZE + lane
        if histogram[at + 2 * LANES] >= min(rules["min_samples_leaf"], 10):
            step, place = histogram[at] / (histogram[at + LANES] + prior), n_kept
            while place > 0 and steps[place - 1] > step:
                steps[place], categories[place], place = steps[place - 1], categories[place - 1], place - 1
            steps[place], categories[place], n_kept = step, bin, n_kept + 1
    for end in range(LANES):
        lanes[FIRST, end], lanes[STRIDE, end], lanes[LAST, end] = end < 2, 1, 0
    for place in range(n_kept):
        for amount in range(0, BIN_SIZE, LANES):
            found = histogram[int(categories[place]) * BIN_SIZE + amount + lane]
            sorted_histogram[(place + 1) * BIN_SIZE + amount] = found
            sorted_histogram[(n_kept - place) * BIN_SIZE + amount + 1] = found
    _scan(
        sorted_histogram, n_kept + 1, np.bool_(False), full(np.float32(0), LANES), node, rules, lanes, gains
    )
    end = int(gains[1] > gains[0])
    if beats(gains[end], block["feature"][lane], split):
        split["gain"], split["feature"], split["lane"], split["bin"] = (
            gains[end],
            block["feature"][lane],
            lane,
            0,
        )
        for bin in range(256):
            split["goes_left"][bin] = 0
        for place in range(lanes[_BEST_BIN, end]):
            split["goes_left"][int(categories[n_kept - 1 - place if end else place])] = 1
