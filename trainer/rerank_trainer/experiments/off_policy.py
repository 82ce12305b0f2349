"""What a policy that was not run would have earned, from a log of choices and their probabilities.

SNIPS is the self-normalised inverse propensity estimate (Swaminathan and Joachims, 2015). The doubly robust
one (Dudík, Langford and Li, 2011) corrects a table of rewards by context and choice with the same weights.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from rerank_trainer.experiments.statistics import ALPHA, Interval

# A context's mean for a choice starts from this many searches at the context's own mean.
_PRIOR_SEARCHES = 5


class PolicyValue(NamedTuple):
    """`n_effective` is how many searches under the policy itself would say as much."""

    snips: Interval
    doubly_robust: Interval
    n_effective: float


@dataclass(frozen=True)
class LoggedChoices:
    """Arrays by search. Contexts, choices and users count from 0."""

    contexts: np.ndarray
    choices: np.ndarray
    probabilities: np.ndarray
    rewards: np.ndarray
    users: np.ndarray
    n_choices: int

    @cached_property
    def reward_tables(self) -> np.ndarray:
        """Return rewards by a user's parity, context and choice, each fitted on the other users."""
        shape = (2, int(self.contexts.max()) + 1, self.n_choices)
        cells = np.ravel_multi_index((1 - self.users % 2, self.contexts, self.choices), shape)
        n, sums = (np.bincount(cells, each, np.prod(shape)).reshape(shape) for each in (None, self.rewards))
        mean = np.zeros(())
        for axes, prior in (((1, 2), 1e-9), (2, _PRIOR_SEARCHES), ((), _PRIOR_SEARCHES)):
            mean = (sums.sum(axes, keepdims=True) + prior * mean) / (n.sum(axes, keepdims=True) + prior)
        return mean

    def value_of(self, policy: np.ndarray) -> PolicyValue | None:
        """Return None if the log never chose as the policy would.

        Args:
            policy: Chances by context and choice, or by choice alone.
        """
        tables, half, n = self.reward_tables, self.users % 2, len(self.rewards)
        policy = np.broadcast_to(policy, tables.shape[1:])
        weights = policy[self.contexts, self.choices] / self.probabilities
        if not weights.any():
            return None
        snips = weights @ self.rewards / weights.sum()
        errors = self.rewards - tables[half, self.contexts, self.choices]
        terms = (tables * policy).sum(2)[half, self.contexts] + weights * errors
        n_effective = float(weights.sum() ** 2 / (weights @ weights))
        least = self._least_variance(weights)

        def interval(value: float, influence: np.ndarray) -> Interval:
            variance = max(np.square(np.bincount(self.users, influence)).sum(), least)
            reach = -special.stdtrit(max(n_effective - 1, 1), ALPHA / 2) * np.sqrt(variance)
            low, high = np.clip([value - reach, value + reach], min(value, 0), max(value, 1)).tolist()
            return Interval(float(value), low, high)

        return PolicyValue(
            interval(snips, weights * (self.rewards - snips) / weights.sum()),
            interval(terms.mean(), (terms - terms.mean()) / n),
            n_effective,
        )

    def _least_variance(self, weights: np.ndarray) -> float:
        """A bandit seldom tries what it dislikes, and a few searches can agree by luck.

        So each context is taken to be known no better than its effective number of searches allows.
        """
        n, total, squares = (np.bincount(self.contexts, each) for each in (None, weights, weights**2))
        n_effective = np.maximum(total**2 / np.maximum(squares, 1e-300), 1)
        return float(self.rewards.var() * (np.square(n / n.sum()) / n_effective).sum())


def as_mixture(weights: Mapping[str, float], choices: Sequence[Mapping[str, float]]) -> np.ndarray | None:
    """Return chances of the nearest choices whose average is `weights`, or None if those lie outside them."""
    names = sorted({name for each in (weights, *choices) for name in each})
    points = np.array([[each.get(name, 0) for name in names] for each in (weights, *choices)], float)
    wanted, *tried = points / points.sum(1, keepdims=True)
    solved = optimize.linprog(np.square(tried - wanted).sum(1), A_eq=np.transpose(tried), b_eq=wanted)
    return solved.x.round(9).clip(0) if solved.success else None
