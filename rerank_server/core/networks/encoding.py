"""Turns raw features into a network's inputs, by one kernel in training and in serving.

Every transform is a sum of ramps, each of which rises from 0 to 1 between two knots. So an input is bounded
whatever the feature's value, and one vector loop serves all transforms.
"""

from dataclasses import dataclass, fields

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.jit import kernel, read_only
from rerank_server.core.simd import full, load, maximum, minimum, store, where

LANES = 16
LARGEST = 1e37
MISSING = -1


@dataclass(frozen=True, eq=False)
class Encoding:
    """The inputs are `n_groups` blocks with a column per feature, and then the flags.

    A missing value gives 0, which is the column's mean in training. Arrays by feature are padded to LANES.

    Attributes:
        knots: float32[n_groups, n_ramps, 2, padded]: where a ramp starts, and its slope.
        scales: float32[n_groups, 2, padded]: what is taken from a group's sum, and its factor then.
        flags: int32[n_flags, 2]: a feature, and the category (or MISSING) for which the input is 1.
        typical: float32[n_features], a row from which explanations count.
        takes_logs: bool[]: whether the ramps read sign(x) * log(1 + |x|).
    """

    knots: np.ndarray
    scales: np.ndarray
    flags: np.ndarray
    typical: np.ndarray
    takes_logs: np.ndarray

    def __post_init__(self) -> None:
        knots, flags, padded = self.knots, self.flags, pad(self.typical.size)
        if not (
            [array.dtype for array in self.arrays.values()] == ["f4", "f4", "i4", "f4", "?"]
            and (knots.ndim, self.typical.ndim, self.takes_logs.ndim) == (4, 1, 0)
            and (knots.shape[2:], flags.shape[1:]) == ((2, padded), (2,))
            and self.scales.shape == (len(knots), 2, padded)
            and ((flags[:, 0] >= 0) & (flags[:, 0] < len(self.typical))).all()
            and (np.abs(knots) <= LARGEST).all()
            and np.isfinite(self.scales).all()
        ):
            raise RerankError("its input encoding is damaged")

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {part.name: getattr(self, part.name) for part in fields(self)}

    @property
    def n_inputs(self) -> int:
        return len(self.knots) * len(self.typical) + len(self.flags)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Return float32[n_rows, n_inputs] for `features[n_rows, n_features]`."""
        if features.dtype != np.float32 or not ((flags := features.flags).c_contiguous and flags.aligned):
            with np.errstate(over="ignore"):
                features = np.array(features, np.float32, order="C")
        return _encode(read_only(features), self.knots, self.scales, self.flags, bool(self.takes_logs))


def pad(n_features: int) -> int:
    return -(-n_features // LANES) * LANES


@kernel
def _encode(
    features: np.ndarray, knots: np.ndarray, scales: np.ndarray, flags: np.ndarray, takes_logs: bool
) -> np.ndarray:
    (n_rows, n_features), (n_groups, n_ramps, _, padded) = features.shape, knots.shape
    width, ramps, factors = n_groups * n_features + len(flags), knots.ravel(), scales.ravel()
    # A vector may run past its block, over cells that are written later.
    inputs, row = np.empty(n_rows * width + LANES, np.float32), np.zeros(padded, np.float32)
    for at in range(n_rows):
        for feature in range(n_features):
            row[feature] = features[at, feature]
        for feature in range(n_features if takes_logs else 0):
            row[feature] = np.copysign(np.log1p(abs(row[feature])), row[feature])
        for group in range(n_groups):
            for first in range(0, padded, LANES):
                raw = load(row, first, LANES)
                value, total = minimum(maximum(raw, -LARGEST), LARGEST), full(np.float32(0), LANES)
                for ramp in range(group * n_ramps, (group + 1) * n_ramps):
                    start = 2 * ramp * padded + first
                    height = (value - load(ramps, start, LANES)) * load(ramps, start + padded, LANES)
                    total += minimum(maximum(height, 0.0), 1.0)
                start = 2 * group * padded + first
                total = (total - load(factors, start, LANES)) * load(factors, start + padded, LANES)
                store(inputs, at * width + group * n_features + first, where(raw == raw, total, 0))
        for flag in range(len(flags)):
            seen, category = features[at, flags[flag, 0]], flags[flag, 1]
            inputs[(at + 1) * width - len(flags) + flag] = (
                seen != seen if category == MISSING else seen == category
            )
    return inputs[: n_rows * width].reshape(n_rows, width)
