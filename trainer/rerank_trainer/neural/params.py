"""The settings of neural rankers."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field

from rerank_trainer.neural.losses import LossName, LossOptions
from rerank_trainer.settings import LearnerParams
from rerank_trainer.tradeoffs.settings import Tradeoff, parse_pairs

Transform = Literal["quantile", "piecewise", "log1p", "standard"]


def _items(given: Any) -> Any:
    """Read "64,32" or "none", as the command line spells a list."""
    if isinstance(given, int | str):
        return (
            []
            if str(given).lower() in ("", "0", "none")
            else [each.strip() for each in str(given).split(",")]
        )
    return given


def _table(given: Any) -> Any:
    return parse_pairs(given) if isinstance(given, str) and "=" in given else given


class NetworkParams(LearnerParams):
    unit: ClassVar = "epochs"
    steps: ClassVar = {
        "learning_rate": (0.0003, 0.001, 0.002, 0.003, 0.005, 0.01, 0.02),
        "noise": (0, 0.05, 0.1, 0.2, 0.3, 0.5, 0.8, 1.2),
        "weight_decay": (0, 0.01, 0.03, 0.1, 0.3, 1),
        "batch_queries": (4, 8, 16, 32, 64, 128),
    }

    loss: LossName | None = None
    top_k: int | None = Field(None, ge=1)
    pointwise_weight: float = Field(0.5, ge=0, le=1)
    hidden: (
        Annotated[list[Annotated[int, Field(ge=1, le=8192)]], Field(max_length=32), BeforeValidator(_items)]
        | None
    ) = None
    attention: bool | None = None
    input_transform: Transform | None = None
    noise: float | None = Field(None, ge=0, le=100)
    weight_decay: float | None = Field(None, ge=0, le=100)
    learning_rate: float | None = Field(None, gt=0, le=1e30)
    max_grad_norm: float = Field(1.0, gt=0)
    batch_queries: int | None = Field(None, ge=1)
    epochs: int | None = Field(None, ge=1, le=100_000)
    patience: int | None = Field(None, ge=1)
    device: str | None = Field(None, exclude=True, repr=False)

    @property
    def loss_options(self) -> LossOptions:
        return LossOptions(self.target, self.top_k, self.pointwise_weight)

    def resolved(self, n_rows: int, n_queries: int) -> Self:
        """Few queries call for small batches, and more noise and decay."""
        plenty = float(np.interp(math.log(n_queries), np.log([500, 10_000]), [0, 1]))
        batch_queries = self.batch_queries or round(8 * 4**plenty)
        n_steps = 500 * 8**plenty
        epochs = self.epochs or int(np.clip(n_steps * batch_queries / n_queries, 10, 100))
        return self._with_defaults(
            {
                "hidden": [64, 32] if n_rows < 300_000 else [128, 64],
                "attention": False,
                "input_transform": "quantile" if self.hidden != [] else "standard",
                "noise": round(0.3 - 0.1 * plenty, 2),
                "weight_decay": round(0.1**plenty, 2),
                "learning_rate": round(0.002 + 0.001 * plenty, 4),
                "batch_queries": batch_queries,
                "epochs": epochs,
                "patience": max(epochs // 2, 5),
            }
        )


class NeuralParams(NetworkParams):
    method: ClassVar = "neural"
    title: ClassVar = "Neural"

    loss: LossName = "lambdarank"
    tradeoff: Tradeoff | None = None


class MultiTaskParams(NetworkParams):
    method: ClassVar = "multitask"
    title: ClassVar = "Multi-task"

    tasks: Annotated[list[str], Field(min_length=1), BeforeValidator(_items)] | None = None
    task_weights: Annotated[
        Literal["uncertainty", "gradnorm"] | dict[str, Annotated[float, Field(ge=0)]] | None,
        BeforeValidator(_table),
    ] = None

    @property
    def label_names(self) -> list[str]:
        return self.tasks or []
