"""Measures a training run: on its test queries, or by cross-validation."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.model import Model
from rerank_server.core.text.manifest import Manifest
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.gains import Gain
from rerank_trainer.evaluation.metrics import Metric, RankedGains
from rerank_trainer.evaluation.offline import DEFAULT_METRIC, gain_of, mean_metrics, rank_offline, score_rows
from rerank_trainer.fitting import RunOptions
from rerank_trainer.holdout import Parts, folds, seen_in_training
from rerank_trainer.learners import train_each
from rerank_trainer.settings import LearnerParams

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


def unseen_test(parts: Parts, learner: Model | Manifest) -> RankingDataset | None:
    """An earlier model or stage, a teacher or a validation file may have had some of the test queries."""
    test = parts.test and parts.test.take(~seen_in_training(parts.test, learner))
    return test if test and test.n_queries else None


def rank_test(parts: Parts, model: Model) -> HeldOut | None:
    if (test := unseen_test(parts, model)) is None:
        return None
    gain = gain_of(model, parts.labels)
    return HeldOut(test, rank_offline(test, {MODEL: score_rows(test, model)}, gain), gain)


def cross_validate(
    parts: Parts, params: LearnerParams, n_folds: int, options: RunOptions, progress: Callable[[int], None]
) -> HeldOut:
    """No model sees the fold that it is measured on, not even to stop early."""
    dataset, masks = parts.train, list(folds(parts.train, n_folds, params.random_state))
    models = train_each(((dataset.take(to_train), parts.valid) for to_train, _ in masks), params, options)
    scores, is_scored = np.zeros(dataset.n_rows), np.zeros(dataset.n_queries, bool)
    for (_, to_measure), model in zip(masks, models, strict=True):
        progress(1)
        to_measure = to_measure & ~seen_in_training(dataset, model)
        scores[np.repeat(to_measure, dataset.sizes)] = score_rows(dataset.take(to_measure), model)
        is_scored |= to_measure
    if not is_scored.any():
        raise RerankError("Every fold's queries were also trained on. Cross-validate on other queries.")
    scored, gain = dataset.take(is_scored), gain_of(model, dataset.labels)
    return HeldOut(
        scored, rank_offline(scored, {MODEL: scores[np.repeat(is_scored, dataset.sizes)]}, gain), gain
    )
