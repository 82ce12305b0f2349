"""Cuts a histogram down to what one search reads of it, which is all that workers need to exchange.

A search tries some features, at a few thresholds each. So it finds the same split in a histogram that has
everything between two of those thresholds in one bin. The full histogram stays with its worker, who gets a
sibling's from it by subtraction.
"""

from typing import Any

import numpy as np

from rerank_server.core.jit import inner_kernel
from rerank_server.core.simd import full, load, store
from rerank_trainer.lambdamart.binning import LANES
from rerank_trainer.lambdamart.histograms import BIN_SIZE
from rerank_trainer.lambdamart.splits import FIRST, LAST, STRIDE, choose_tries

SKIP, CONDENSE, EXPAND = range(3)


def most_words(last_bins: np.ndarray) -> int:
    """Return how many words two leaves can need."""
    return 2 * 3 * int((last_bins + 1).sum())


@inner_kernel
def move_sums(
    action: int,
    histogram: np.ndarray,
    block: Any,
    seed: int,
    rules: Any,
    lanes: np.ndarray,
    summed: np.ndarray,
    words: np.ndarray,
    at: int,
) -> int:
    """Condense `histogram` to the words from `at`, or expand those to `summed`. Return where they end.

    The words hold running sums, feature by feature, in an order that does not depend on the blocks' widths.
    """
    categorical_lanes = choose_tries(block, seed, rules, lanes)
    if action != SKIP:
        for amount in range(0, BIN_SIZE, LANES):
            running = full(np.int32(0), LANES)
            for cell in range(amount, block["n_bins"] * BIN_SIZE, BIN_SIZE):
                if action == CONDENSE:
                    running += load(histogram, cell, LANES)
                store(summed, cell, running)
    for lane in range(block["width"]):
        first, stride, last = int(lanes[FIRST, lane]), lanes[STRIDE, lane], lanes[LAST, lane]
        if categorical_lanes >> lane & 1:
            first, stride, last = 1, 1, block["last_bin"][lane]
        bin = 0
        while last:
            for amount in range(3 * (action != SKIP)):
                cell = bin * BIN_SIZE + amount * LANES + lane
                if action == CONDENSE:
                    words[at + amount] = summed[cell]
                else:
                    summed[cell] = words[at + amount] - (words[at + amount - 3] if bin else 0)
            at += 3
            if bin == last:
                break
            bin = min(bin + stride if bin else first, last)
    return at
