"""Intervals that hold however often one looks, with the user as the unit.

They are asymptotic confidence sequences with Robbins's normal mixture (Waudby-Smith and others, "Time-uniform
central limit theory and asymptotic confidence sequences").
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

ALPHA, SKEW_P = 0.05, 0.001
LEAST_USERS = 10
# A heavier user counts as this many searches, so that one robot cannot make or hide a result.
MOST_SEARCHES = 100
# The boundary is tightest at about eight times this many users, and widens very slowly past that.
_MIXTURE_USERS = 250


class Ratio(NamedTuple):
    """A sum over users divided by another, with its variance by the delta method."""

    value: float
    variance: float
    n_users: int


class Interval(NamedTuple):
    """The ends are None while there are too few users."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def sign(self) -> int:
        """1 or -1 if all of the interval is on that side of 0, or else 0."""
        return 0 if self.low is None or self.high is None else int(self.low > 0) - int(self.high < 0)


def ratio_by_user(totals: np.ndarray, counts: np.ndarray) -> Ratio | None:
    """Return None if no user has a count."""
    if not (n_users := int(np.count_nonzero(counts))):
        return None
    weights = MOST_SEARCHES / np.maximum(counts, MOST_SEARCHES)
    totals, counts = totals * weights, counts * weights
    value = totals.sum() / counts.sum()
    # One more user, who is off by one, keeps a rare event that has not happened yet from looking certain.
    scatter = np.square(totals - value * counts).sum() * n_users / max(n_users - 1, 1) + 1
    return Ratio(float(value), float(scatter / counts.sum() ** 2), n_users)


def always_valid(ratio: Ratio, baseline: Ratio | None = None, *, alpha: float = ALPHA) -> Interval:
    """Return the ratio, less the baseline if there is one. It ever misses the truth with chance `alpha`."""
    parts = [ratio, baseline] if baseline else [ratio]
    value, variance = ratio.value - (baseline.value if baseline else 0), sum(each.variance for each in parts)
    if min(each.n_users for each in parts) < LEAST_USERS:
        return Interval(value)
    information = sum(each.n_users for each in parts) / _MIXTURE_USERS
    z = np.sqrt((1 + 1 / information) * np.log((1 + information) / alpha**2))
    # Student's t, with Welch's degrees of freedom, pays for a variance that is itself an estimate.
    freedom = variance**2 / sum(each.variance**2 / (each.n_users - 1) for each in parts)
    reach = float(-special.stdtrit(freedom, special.ndtr(-z)) * np.sqrt(variance))
    return Interval(value, value - reach, value + reach)


def split_p_value(n_users: Sequence[int], shares: Sequence[float]) -> float:
    """Return the chance of a split of users this far from the shares, by Pearson's chi-square."""
    seen, expected = np.array(n_users, float), np.array(shares) * sum(n_users)
    if seen[expected == 0].any():
        return 0.0
    seen, expected = seen[expected > 0], expected[expected > 0]
    return (
        float(special.chdtrc(len(seen) - 1, (np.square(seen - expected) / expected).sum()))
        if len(seen) > 1
        else 1.0
    )
