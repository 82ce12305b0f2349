"""Sorts each query's rows by score."""

import numpy as np


def order_by_score(
    scores: np.ndarray, offsets: np.ndarray, ties: str = "shuffled", doc_ids: np.ndarray | None = None
) -> np.ndarray:
    """Return each query's rows by falling score. NaN counts as the lowest.

    Files often come sorted by label, so ties are shuffled, the same way every time. With `ties="file"` they
    keep their order, and with "id" the larger id goes first, if there are ids.

    >>> order_by_score(np.array([1, 2, 1, 5]), np.array([0, 3, 4]), "id", np.array(list("abcd"))).tolist()
    [1, 2, 0, 3]
    """
    falling = np.fmin(0.0 - np.asarray(scores, np.float64), np.inf)
    order, is_level = _rough_order(falling, offsets)
    tied = np.flatnonzero(is_level[:-1] | is_level[1:])
    rows, runs = order[tied], np.cumsum(~is_level[tied])
    if ties == "id" and doc_ids is not None:
        last_resort = -np.unique(doc_ids[rows].astype(str), return_inverse=True)[1]
    elif ties != "file":
        last_resort = np.random.default_rng(0).random(len(scores))[rows]
    elif ((falling[rows[1:]] == falling[rows[:-1]]) | (runs[1:] != runs[:-1])).all():
        return order
    else:
        last_resort = rows
    order[tied] = rows[np.lexsort((last_resort, falling[rows], runs))]
    return order


def _rough_order(values: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort by each value's leading bits, and say which rows those leave level with the row above.

    The query, those bits and the row's place share one integer, since NumPy sorts integers with SIMD.
    """
    sizes = np.diff(offsets)
    query_bits, place_bits = len(sizes).bit_length(), int(sizes.max(initial=0)).bit_length()
    starts, bits = np.repeat(offsets[:-1], sizes), values.view(np.int64)
    keys = (bits ^ (bits >> 63 | -(2**63))).view(np.uint64)  # now in the same order as the floats
    keys >>= query_bits + place_bits
    keys <<= place_bits
    keys |= np.repeat(np.arange(len(sizes), dtype=np.uint64) << 64 - query_bits, sizes)
    keys |= (np.arange(len(values)) - starts).view(np.uint64)
    keys.sort()
    is_level = np.r_[False, keys[1:] ^ keys[:-1] < 2**place_bits, False]
    return starts + (keys & 2**place_bits - 1).view(np.int64), is_level[: len(values) + 1]
