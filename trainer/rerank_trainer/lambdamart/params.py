"""LambdaMART's settings."""

import math
from collections.abc import Sequence
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from rerank_server.core.errors import RerankError, suggest
from rerank_trainer.settings import LearnerParams
from rerank_trainer.tradeoffs.settings import Tradeoff

# Until the learning rates add up to this, a peak is luck rather than the start of overfitting.
_WARM_UP = 5.0


class Params(LearnerParams):
    method: ClassVar = "lambdamart"
    title: ClassVar = "LambdaMART"
    unit: ClassVar = "trees"
    steps: ClassVar = {
        "learning_rate": (0.01, 0.02, 0.03, 0.05, 0.08, 0.12, 0.2),
        "max_leaves": (3, 5, 7, 11, 15, 23, 31, 63, 127, 255),
        "min_samples_leaf": (1, 2, 5, 10, 20, 50, 100, 200, 500),
        "l2": (0, 0.1, 1, 3, 10, 30, 100, 300),
        "subsample": (0.3, 0.5, 0.7, 0.85, 1),
        "max_features": (0.1, 0.2, 0.3, 0.5, 0.7, 1),
        "n_thresholds": (1, 2, 4, 8, 16, 64, 255),
    }

    n_estimators: int | None = Field(None, ge=1, le=100_000)
    learning_rate: float | None = Field(None, gt=0, le=10)
    max_leaves: int | None = Field(None, ge=2, le=4096)
    max_depth: int | None = Field(None, ge=1)
    min_samples_leaf: int | None = Field(None, ge=1, le=2**30)
    l2: float | None = Field(None, ge=0, le=1e9)
    subsample: float | None = Field(None, gt=0, le=1)
    max_features: float | None = Field(None, gt=0, le=1)
    n_thresholds: int | None = Field(None, ge=1)
    max_bins: int = Field(255, ge=3, le=255)
    monotone: dict[str, Literal[-1, 0, 1]] | list[Literal[-1, 0, 1]] | None = None
    patience: int | None = Field(None, ge=1)
    tradeoff: Tradeoff | None = None

    def best_round(self, history: list[float]) -> int:
        """Return the count at which the metric's mean over the later half of the trees is highest.

        One tree's value is too noisy to choose by, on the few dozen queries that many teams can spare.

        >>> Params(learning_rate=2).best_round([0.5, 0.9, 0.5, 0.8, 0.8, 0.8, 0.1])
        6
        """
        if self.tradeoff and self.tradeoff.at_least:  # which the very last tree must hold
            return super().best_round(history)
        sums, counts = np.cumsum([0, *history]), np.arange(1, len(history) + 1)
        recent = (sums[counts] - sums[counts // 2]) / (counts - counts // 2)
        fewest = min(math.ceil(_WARM_UP / (self.learning_rate or 1)), len(history))
        return fewest + int(np.argmax(recent[fewest - 1 :].round(9)))

    def resolved(self, n_rows: int, n_queries: int) -> Self:
        """Fill in the defaults. They regularise hard, unless the data is large or the run is short."""
        n_trees = self.n_estimators or math.inf
        learning_rate = self.learning_rate or float(np.clip(10 / n_trees, 0.05, 0.2))
        largeness = np.interp(math.log(n_rows), np.log([200_000, 2_000_000]), [0, 1])
        shortness = np.interp(math.log(n_trees * learning_rate), np.log([10, 40]), [1, 0])
        freedom = float(max(largeness, shortness))
        defaults = {
            "learning_rate": learning_rate,
            "max_leaves": round(8 * max(8**largeness, 3.9**shortness)),
            "min_samples_leaf": int(np.clip(n_rows // 20, 1, 20)),
            "l2": round(max(40 ** (1 - freedom), 5 if n_rows < 20_000 else 1), 1),
            "subsample": round(0.5 + 0.2 * freedom, 2) if n_queries >= 20 else 1.0,
            "max_features": round(0.35 + 0.45 * freedom, 2),
            "n_thresholds": round(2 * 4**freedom),
            "objective": "ndcg@10" if freedom < 0.5 else "ndcg",
            "patience": 200,
        }
        if self.max_depth:  # whoever sets a depth expects it to be the limit
            defaults["max_leaves"] = 2 ** min(self.max_depth, 8)
        return self._with_defaults(defaults)

    def monotone_signs(self, names: Sequence[str], categorical: Sequence[str]) -> np.ndarray:
        if isinstance(self.monotone, list) and len(self.monotone) != len(names):
            raise RerankError(
                f"monotone has {len(self.monotone)} entries, but there are {len(names)} features."
            )
        signs = (
            dict(zip(names, self.monotone, strict=True))
            if isinstance(self.monotone, list)
            else self.monotone or {}
        )
        for name, sign in signs.items():
            if name not in names:
                raise RerankError(f'monotone: no feature is named "{name}". {suggest(name, names)}')
            if sign and name in categorical:
                raise RerankError(f'monotone: "{name}" is a category, which has no order to follow.')
        return np.array([signs.get(name, 0) for name in names], np.float32)
