"""Sums of lambdas, hessians and rows per bin, in integers, which add up the same in any order.

A row's three amounts are packed in one 64-bit word, so one addition updates a bin. Every 4,095 rows,
before a part can overflow, the packed sums move to a histogram of int32[bin, amount, lane].
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rerank_server.core.jit import inner_kernel
from rerank_server.core.simd import address, convert, emit_prefetch, load, store
from rerank_trainer.lambdamart.binning import LANES

BIN_SIZE = 3 * LANES
HISTOGRAM_SIZE = 256 * BIN_SIZE
PACKED_SIZE = 256 * LANES

COUNT_BITS, HESSIAN_BITS, LAMBDA_BITS = 12, 25, 27
MAX_HESSIAN = 2 ** (HESSIAN_BITS - COUNT_BITS) - 2
MAX_LAMBDA = 2 ** (LAMBDA_BITS - COUNT_BITS - 1) - 2
_BATCH_ROWS = 2**COUNT_BITS - 1
# Rows are asked for this far ahead, so a row list needs as many spare entries at its end.
PREFETCH_ROWS = 48


@inner_kernel
def pack(pull: int, hessian: int) -> int:
    return (pull << (HESSIAN_BITS + COUNT_BITS)) + (hessian << COUNT_BITS) + 1


@inner_kernel
def build_histogram(
    bins: np.ndarray,
    block: Any,
    rows: np.ndarray,
    amounts: np.ndarray,
    ranges: np.ndarray,
    packed: np.ndarray,
    histogram: np.ndarray,
) -> None:
    """Sum `amounts[i]` into the bins of `rows[i]`, over each of `ranges`. `packed` is left at zero."""
    n_packed, is_first = 0, True
    for part in range(len(ranges)):
        start, stop = ranges[part, 0], ranges[part, 1]
        while start < stop:
            if n_packed == _BATCH_ROWS:
                _unpack(packed, block["n_bins"], is_first, histogram)
                n_packed, is_first = 0, False
            end = min(stop, start + _BATCH_ROWS - n_packed)
            _add_rows(bins, block["start"], block["width"], rows, amounts, start, end, packed)
            start, n_packed = end, n_packed + end - start
    _unpack(packed, block["n_bins"], is_first, histogram)


@inner_kernel
def _unpack(packed: np.ndarray, n_bins: int, is_first: bool, histogram: np.ndarray) -> None:
    for bin in range(n_bins):
        words, at = load(packed, bin * LANES, LANES), bin * BIN_SIZE
        store(packed, bin * LANES, words & 0)
        pulls = convert(words >> (HESSIAN_BITS + COUNT_BITS), np.int32)
        hessians = convert(words >> COUNT_BITS, np.int32) & (2**HESSIAN_BITS - 1)
        counts = convert(words, np.int32) & _BATCH_ROWS
        if not is_first:
            pulls += load(histogram, at, LANES)
            hessians += load(histogram, at + LANES, LANES)
            counts += load(histogram, at + 2 * LANES, LANES)
        store(histogram, at, pulls)
        store(histogram, at + LANES, hessians)
        store(histogram, at + 2 * LANES, counts)


@inner_kernel
def subtract_histogram(parent: np.ndarray, child: np.ndarray, n_bins: int) -> None:
    """Turn a parent's histogram into that of its other child."""
    for at in range(0, n_bins * BIN_SIZE, LANES):
        store(parent, at, load(parent, at, LANES) - load(child, at, LANES))


@intrinsic
def _add_rows(
    _: Any, bins: Any, first: Any, width: Any, rows: Any, amounts: Any, start: Any, stop: Any, packed: Any
) -> Any:
    """The hottest loop, unrolled once for each block width, which numba could not do quickly:

    for i in range(start, stop):
        for lane in range(width):
            packed[bins[first + rows[i] * width + lane] * LANES + lane] += amounts[i]
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        byte, int32, word = ir.IntType(8), ir.IntType(32), ir.IntType(64)

        def element(argument: int, index: Any, pointee: Any) -> Any:
            return address(context, builder, signature.args[argument], args[argument], index, pointee)

        def row_bins(i: Any, n_lanes: int) -> Any:
            row = builder.zext(builder.load(element(3, i, int32)), word)
            return element(0, builder.add(args[1], builder.mul(row, word(n_lanes))), byte)

        done = builder.append_basic_block("done")
        switch = builder.switch(args[2], done)
        for n_lanes in range(1, LANES + 1):
            switch.add_case(word(n_lanes), case := builder.append_basic_block(f"width{n_lanes}"))
            builder.position_at_end(case)
            with cgutils.for_range_slice(builder, args[5], args[6], word(1)) as (i, _):
                ahead = row_bins(builder.add(i, word(PREFETCH_ROWS)), n_lanes)
                for end in (0, n_lanes - 1):  # a row may straddle two cache lines
                    emit_prefetch(builder, builder.gep(ahead, [word(end)]))
                amount, own_bins = builder.load(element(4, i, word)), row_bins(i, n_lanes)
                for lane in range(n_lanes):
                    bin = builder.zext(builder.load(builder.gep(own_bins, [word(lane)])), word)
                    cell = element(7, builder.add(builder.mul(bin, word(LANES)), word(lane)), word)
                    builder.store(builder.add(builder.load(cell), amount), cell)
            builder.branch(done)
        builder.position_at_end(done)

    return types.none(bins, types.int64, types.int64, rows, amounts, types.int64, types.int64, packed), emit
