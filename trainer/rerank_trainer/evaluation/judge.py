"""Measures many sets of scores on the same labels, as training does."""

import numpy as np

from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.evaluation.metrics import Metric, RankedGains, per_query
from rerank_trainer.evaluation.ordering import order_by_score


class Judge:
    """Rows whose gain is NaN are left out of their lists, and so are queries with nothing relevant."""

    def __init__(self, dataset: RankingDataset, gains: np.ndarray, metric: Metric) -> None:
        self._rows = np.flatnonzero(~np.isnan(gains))
        self._metric, self._offsets = metric, np.searchsorted(self._rows, dataset.offsets)
        self._ranked = RankedGains(gains[self._rows].copy(), self._offsets, gains[self._rows], self._offsets)
        weights = np.ones(dataset.n_rows) if dataset.weights is None else dataset.weights
        weights = np.add.reduceat(weights, dataset.offsets[:-1]) / dataset.sizes
        self._is_measured = (np.diff(self._ranked.ideal[1]) > 0) & (weights > 0)
        self._weights = weights[self._is_measured] / (weights[self._is_measured].sum() or 1)
        self.n_queries = len(self._weights)
        self.can_tell = bool((self._is_measured & dataset.varies(gains)).any())

    def by_query(self, scores: np.ndarray) -> np.ndarray:
        order = order_by_score(scores[self._rows], self._offsets)
        self._ranked.gains[:] = self._ranked.judged_gains[order]
        return per_query(self._metric, self._ranked)[self._is_measured]

    def __call__(self, scores: np.ndarray) -> float:
        return float(self.by_query(scores) @ self._weights) if len(self._weights) else np.nan

    def mean_and_error(self, values: np.ndarray) -> tuple[float, float]:
        """Return the weighted mean of values by query, and its standard error."""
        mean = float(values @ self._weights)
        return mean, float(np.linalg.norm((values - mean) * self._weights))
