"""What a model gives each objective, and what other weights would give."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rerank_server.core.model import Model
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.matching import columns_for
from rerank_trainer.evaluation.judge import Judge
from rerank_trainer.evaluation.metrics import Metric
from rerank_trainer.evaluation.offline import gain_of
from rerank_trainer.tradeoffs.labels import gains_named
from rerank_trainer.tradeoffs.settings import Tradeoff

SHARES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)


class Objectives:
    """Measures scores on each of a model's tasks or objectives that `dataset` has relevant rows for."""

    def __init__(
        self, model: Model, names: list[str], dataset: RankingDataset, metric: Metric, train: RankingDataset
    ) -> None:
        gain, parts = gain_of(model, dataset.labels), [dataset, train]  # the labels' range sets their gains
        judges = {name: Judge(dataset, gains_named(parts, name, gain)[0], metric) for name in names}
        self._judges = {name: judge for name, judge in judges.items() if judge.can_tell}
        self._model, self._dataset = model, dataset

    def measure(self) -> dict[str, float]:
        """A task is measured by its own head."""
        heads, scores = self._model.heads, self._scores(self._model)
        return {
            name: judge(scores[:, heads.index(name) if heads else 0]) for name, judge in self._judges.items()
        }

    def fronts(self, train_with: Callable[[Tradeoff], Model]) -> Iterator[dict[str, Any]]:
        """Yield, for the first objective and each other one, both values as the other's share rises.

        A multi-task model's heads are mixed as they are. Any other is trained again for each share.
        """
        first, *others = self._judges or [""]
        own, heads = self._scores(self._model), self._model.heads
        for other in others:
            if heads:
                ends = own[:, [heads.index(first), heads.index(other)]]
                mixes = (
                    ends @ (np.array([1 - share, share]) / ends.std(axis=0).clip(1e-9)) for share in SHARES
                )
            else:
                models = (train_with(Tradeoff(mix={first: 1 - share, other: share})) for share in SHARES)
                mixes = (self._scores(model)[:, 0] for model in models)
            points = [
                [self._judges[name](scores) for name in (other, first)] for scores in (own[:, 0], *mixes)
            ]
            yield {"x": other, "y": first, "model": points[0], "shares": SHARES, "points": points[1:]}

    def _scores(self, model: Model) -> np.ndarray:
        return model.score_lists(columns_for(self._dataset, model), self._dataset.offsets)
