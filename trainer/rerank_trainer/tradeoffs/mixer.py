"""Joins several objectives' gradients into one, for trees and networks alike."""

from dataclasses import replace

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_trainer.evaluation.judge import Judge
from rerank_trainer.evaluation.metrics import Metric
from rerank_trainer.fitting import Fit
from rerank_trainer.neural.losses import LossName, LossOptions, Pulls
from rerank_trainer.tradeoffs.settings import Tradeoff

# A bound is held by this many standard errors on the validation queries, so that it also holds on others.
MARGIN_ERRORS = 3.0
_PENALTY, _LARGEST_MULTIPLIER = 30.0, 100.0


class Mixer:
    """Stands in for one `RankingLoss`, and for its judge.

    Attributes:
        multipliers: Of the constraints. `validate` moves them by `step` times the shortfall.
    """

    def __init__(
        self, tradeoff: Tradeoff, fit: Fit, loss: LossName, options: LossOptions, metric: Metric, step: float
    ) -> None:
        self._tradeoff, self._step, self._losses, self._judges = tradeoff, step, [], []
        if tradeoff.tiers and loss != "lambdarank":
            raise RerankError("Tiers go by position, which only the lambdarank loss sees. Use that loss.")
        if tradeoff.at_least and fit.valid is None:
            raise RerankError("A constraint is held on validation queries, and there are too few. Give some.")
        first_rank = 1
        for name in tradeoff.objectives:
            if tradeoff.tiers:
                metric = Metric("ndcg", tradeoff.tiers[name])
                options, first_rank = (
                    replace(options, metric=metric, first_rank=first_rank),
                    tradeoff.tiers[name] + 1,
                )
            self._losses.append(fit.loss(name, loss, options))
            self._judges.append(fit.judge(name, metric))
        self.teaches = np.any([each.teaches for each in self._losses], axis=0)
        self.multipliers = np.zeros((2, len(tradeoff.at_least or ())))  # as summed up, and as last applied
        self._nearest = np.full(len(tradeoff.at_least or ()), -np.inf)

    def __call__(self, scores: np.ndarray, queries: np.ndarray | None = None, seed: int = 0) -> Pulls:
        losses, lambdas, hessians = map(
            np.array, zip(*(each(scores, queries, seed) for each in self._losses), strict=True)
        )
        weights = (pareto_weights(lambdas) if self._tradeoff.pareto else self._weights()).astype(np.float32)
        return Pulls(float(weights @ losses), weights @ lambdas, weights @ hessians)

    def _weights(self) -> np.ndarray:
        weights = np.ones(len(self._losses))
        if self._tradeoff.mix:
            weights[:] = list(self._tradeoff.mix.values())
        elif self._tradeoff.at_least:
            weights[1:] = self.multipliers[1]
        return weights / weights.sum()

    def validate(self, scores: np.ndarray) -> float:
        """Return the value to stop by. It is negative while a constraint is not held."""
        judges: list[Judge] = [judge for judge in self._judges if judge]
        means, errors = np.array([judge.mean_and_error(judge.by_query(scores)) for judge in judges]).T
        if not self._tradeoff.at_least:
            return float(self._weights() @ means)
        assured = (means - MARGIN_ERRORS * errors)[1:]
        shortfalls = list(self._tradeoff.at_least.values()) - assured
        # The augmented Lagrangian's penalty acts at once, which damps the multiplier's swings.
        summed = (self.multipliers[0] + self._step * shortfalls).clip(0, _LARGEST_MULTIPLIER)
        self.multipliers[:] = summed, (summed + _PENALTY * shortfalls).clip(0)
        self._nearest = np.maximum(self._nearest, assured)
        return float(means[0] if (shortfalls <= 0).all() else -shortfalls.max())

    def check_held(self, best_value: float) -> None:
        if self._tradeoff.at_least and best_value < 0:
            reached = ", ".join(map("{} {:.3f}".format, self._tradeoff.at_least, self._nearest))
            raise RerankError(
                f"No model holds the constraint with a margin of {MARGIN_ERRORS:g} standard errors. "
                f"The most that is assured: {reached}. Lower the bound, or add validation queries."
            )


def pareto_weights(lambdas: np.ndarray) -> np.ndarray:
    """Return the weights of the shortest vector among the mixes of the gradients' directions.

    No objective loses by a small step along it (Désidéri, 2012). Taking directions keeps an objective with
    small gradients from ruling the rest.

    >>> pareto_weights(np.array([[3.0, 0], [0, 1]])).round(3).tolist()
    [0.25, 0.75]
    """
    from scipy.optimize import nnls

    lengths, weights = np.linalg.norm(lambdas, axis=1), np.zeros(len(lambdas))
    if not (pulls := lengths > 0).any():
        return weights
    directions = lambdas[pulls] / lengths[pulls, None]
    sizes, axes = np.linalg.eigh((directions @ directions.T).astype(np.float64))
    # With a row that asks for a sum of 1, least squares finds the shortest mix up to its scale.
    system = np.vstack([(axes * np.sqrt(sizes.clip(0))).T, np.ones(len(sizes))])
    weights[pulls] = nnls(system, np.eye(len(system))[-1])[0] / lengths[pulls]
    return weights / weights.sum()
