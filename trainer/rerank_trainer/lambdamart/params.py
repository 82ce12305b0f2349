"""LambdaMART's settings."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field, TypeAdapter, field_validator

from rerank_server.core.errors import RerankError, suggest
from rerank_server.core.validation import validated
from rerank_trainer.evaluation.metrics import Metric


class Params(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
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
    objective: str | None = None
    gain: Literal["exponential", "linear"] | dict[float, float] | None = None
    monotone: dict[str, Literal[-1, 0, 1]] | list[Literal[-1, 0, 1]] | None = None
    patience: int | None = Field(None, ge=1)
    random_state: int = Field(0, ge=0, lt=2**63)

    @classmethod
    def checked(cls, **settings: Any) -> "Params":
        """None stands for the default."""
        given = {
            name: value.tolist() if isinstance(value, np.ndarray | np.generic) else value
            for name, value in settings.items()
            if value is not None
        }
        return validated(TypeAdapter(cls), given, "LambdaMART settings")

    @field_validator("objective")
    @classmethod
    def _has_lambdas(cls, objective: str | None) -> str | None:
        if objective and objective.lower().partition("@")[0] not in ("ndcg", "err", "map"):
            raise ValueError("use ndcg, err or map, with or without a cutoff such as ndcg@10")
        return objective and str(Metric.parse(objective))

    @property
    def target(self) -> Metric:
        return Metric.parse(self.objective or "ndcg")

    @property
    def stopping_metric(self) -> Metric:
        target = self.target
        return target if target.k or target.name == "map" else Metric(target.name, 10)

    def resolved(self, n_rows: int, n_queries: int) -> "Params":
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
        return self.model_copy(
            update={name: value for name, value in defaults.items() if getattr(self, name) is None}
        )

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
