"""The settings of fine-tuning and distilling."""

from typing import Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from rerank_server.core.validation import validated
from rerank_trainer.neural.losses import LossName

LOSS_FAMILIES: dict[str, LossName] = {"pairwise": "ranknet", "listwise": "listnet"}


class Recipe(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    loss: Literal["pairwise", "listwise"] | LossName = "pairwise"
    epochs: int = Field(1, ge=1, le=1000)
    learning_rate: float | None = Field(None, gt=0, le=1)
    batch_queries: int = Field(16, ge=1, le=4096)
    n_negatives: int = Field(10, ge=1, le=1000)
    hard_share: float = Field(0.7, ge=0, le=1)
    refresh_every: int = Field(2000, ge=0)
    frozen_layers: int = Field(0, ge=0)
    random_state: int = Field(0, ge=0, lt=2**63)

    @classmethod
    def checked(cls, **settings: Any) -> "Recipe":
        """None stands for the default."""
        given = {name: value for name, value in settings.items() if value is not None}
        return validated(TypeAdapter(cls), given, "Training settings")

    @property
    def loss_name(self) -> Any:
        return LOSS_FAMILIES.get(self.loss, self.loss)
