"""Makes scores say an order that float32, or a second scale, would lose."""

import numpy as np


def strictly_falling(values: np.ndarray, is_tie: np.ndarray | None = None) -> np.ndarray:
    """Lower values by the fewest float32 steps that put each below the one before it.

    Args:
        is_tie: For each value but the first, whether it is to stay level with the one before.

    >>> strictly_falling(np.array([1, 1, 1, -2], np.float32), np.array([False, True, False])).tolist()
    [1.0, 0.9999999403953552, 0.9999999403953552, -2.0]
    """
    if not len(values):
        return values
    steps = np.arange(len(values)) if is_tie is None else np.r_[0, np.cumsum(~is_tie)]
    bits = values.astype(np.float32).view(np.int32).astype(np.int64)
    places = np.minimum.accumulate(np.where(bits < 0, -(2**31) - bits, bits) + steps) - steps
    return np.where(places < 0, -(2**31) - places, places).astype(np.int32).view(np.float32)


def with_rest_below(values: np.ndarray, n_rest: int) -> np.ndarray:
    """Append evenly falling scores. They span as much as `values` do, and stay positive if those are.

    >>> with_rest_below(np.array([5.0, -1.0]), 2).tolist()
    [5.0, -1.0, -3.0, -5.0]
    """
    if not n_rest:
        return values
    lowest, span = (float(values.min()), float(np.ptp(values)) or 1.0) if len(values) else (1.0, 1.0)
    span = min(span, lowest) if lowest > 0 else span
    rest = strictly_falling(lowest - span * np.arange(n_rest + 1) / (n_rest + 1))[1:]
    return np.concatenate([values, rest], dtype=np.float32)
