"""Confidence intervals and paired tests over queries."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit

ALPHA = 0.05
# Smaller changes come from rounding.
LEAST_CHANGE = 1e-9


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% interval, which takes at least two independent queries."""

    mean: float
    low: float | None
    high: float | None


def estimate(values: np.ndarray, groups: np.ndarray, *, lowest: float = 0) -> Estimate:
    """Return Student's interval for a mean that lies between `lowest` and 1."""
    mean, (error, n_groups) = float(values.mean()), _standard_error(values, groups)
    if n_groups < 2:
        return Estimate(mean, None, None)
    margin = float(stdtrit(n_groups - 1, 1 - ALPHA / 2) * error)
    return Estimate(mean, max(mean - margin, lowest), min(mean + margin, 1))


def paired_p_value(changes: np.ndarray, groups: np.ndarray) -> float:
    """Return the two-sided p-value of the paired t-test.

    It is never below the chance that every group that changed went the same way by luck: three queries that
    each gain the same have no variance, but prove little.
    """
    error, n_groups = _standard_error(changes, groups)
    n_changed = len(np.unique(groups[np.abs(changes) > LEAST_CHANGE]))
    if n_changed < 2:
        return 1.0
    p_value = 2 * stdtr(n_groups - 1, -abs(changes.mean()) / max(error, 1e-300))
    return max(float(p_value), 0.5 ** (n_changed - 1))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust p-values, so that the chance of any false finding among them stays at the level tested.

    >>> holm([0.04, 0.01, 0.03])
    [0.06, 0.03, 0.06]
    """
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(p_values), 0, -1))
    return np.minimum(adjusted, 1).tolist()


def _standard_error(values: np.ndarray, groups: np.ndarray) -> tuple[float, int]:
    """Variants of one query rise and fall together, so each group counts as one observation."""
    residuals = np.bincount(np.unique(groups, return_inverse=True)[1], values - values.mean())
    n_groups = len(residuals)
    return float(np.sqrt((residuals**2).sum() * n_groups / max(n_groups - 1, 1)) / len(values)), n_groups
