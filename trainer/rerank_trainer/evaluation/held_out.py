"""Measures a training run: on its test queries, or by cross-validation."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.model import Model
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.gains import Gain
from rerank_trainer.evaluation.metrics import Metric, RankedGains
from rerank_trainer.evaluation.offline import DEFAULT_METRIC, gain_of, mean_metrics, rank_offline, score_rows
from rerank_trainer.holdout import Parts, folds, seen_in_training

if TYPE_CHECKING:
    from rerank_trainer.evaluation.comparison import Comparison

MODEL = "model"


class HeldOut(NamedTuple):
    """Queries, each ranked by a model that never saw it."""

    dataset: RankingDataset
    rankings: dict[str, RankedGains]
    gain: Gain

    def compare(self) -> "Comparison | None":
        """None means that no query has a relevant document."""
        from rerank_trainer.evaluation.comparison import Comparison  # SciPy would slow every short run

        metrics = [DEFAULT_METRIC, Metric("map"), Metric("mrr")]
        has_relevant = len(self.rankings[MODEL].ideal[0]) > 0
        return Comparison(self.dataset, self.rankings, metrics, self.gain) if has_relevant else None

    def to_json(self) -> dict[str, Any]:
        rankers = {name: mean_metrics(ranked) for name, ranked in self.rankings.items()}
        return {"n_queries": self.dataset.n_queries, "rankers": rankers}


def rank_test(parts: Parts, model: Model) -> HeldOut | None:
    """An earlier model that this one continues, or a validation file, may have had some of the queries."""
    if parts.test is None or not (test := parts.test.take(~seen_in_training(parts.test, model))).n_queries:
        return None
    # The scale is that of all the labels, so it does not depend on which queries are held out.
    gain = gain_of(model, np.concatenate([part.labels for part in parts if part]))
    return HeldOut(test, rank_offline(test, {MODEL: score_rows(test, model)}, gain), gain)


def cross_validate(
    dataset: RankingDataset, fit: Callable[[RankingDataset], Model], n_folds: int, seed: int
) -> HeldOut:
    """`fit` never sees the fold that it is measured on, not even to stop early."""
    scores, is_scored = np.zeros(dataset.n_rows), np.zeros(dataset.n_queries, bool)
    for to_train, to_measure in folds(dataset, n_folds, seed):
        model = fit(dataset.take(to_train))
        to_measure = to_measure & ~seen_in_training(dataset, model)
        scores[np.repeat(to_measure, dataset.sizes)] = score_rows(dataset.take(to_measure), model)
        is_scored |= to_measure
    if not is_scored.any():
        raise RerankError("Every fold's queries were also trained on. Cross-validate on other queries.")
    scored, gain = dataset.take(is_scored), gain_of(model, dataset.labels)
    return HeldOut(
        scored, rank_offline(scored, {MODEL: scores[np.repeat(is_scored, dataset.sizes)]}, gain), gain
    )
