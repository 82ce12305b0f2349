"""The settings that every learner has."""

from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, TypeAdapter, field_validator

from rerank_server.core.validation import validated
from rerank_trainer.evaluation.metrics import Metric


class LearnerParams(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """A setting left as None takes a default that follows the data.

    Attributes:
        unit: What a run counts its progress in.
        steps: The values that a search tries. They read well in a command, and can hold 0 on a log scale.
    """

    method: ClassVar[str]
    title: ClassVar[str]
    unit: ClassVar[str]
    steps: ClassVar[dict[str, tuple[float, ...]]]

    objective: str | None = None
    gain: Literal["exponential", "linear"] | dict[float, float] | None = None
    random_state: int = Field(0, ge=0, lt=2**63)

    @classmethod
    def checked(cls, **settings: Any) -> Self:
        """None stands for the default."""
        given = {
            name: value.tolist() if isinstance(value, np.ndarray | np.generic) else value
            for name, value in settings.items()
            if value is not None
        }
        return validated(TypeAdapter(cls), given, f"{cls.title} settings")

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

    @property
    def label_names(self) -> list[str]:
        """The tasks or objectives, if there are several."""
        tradeoff = getattr(self, "tradeoff", None)
        return tradeoff.objectives if tradeoff else []

    def resolved(self, n_rows: int, n_queries: int) -> Self:
        """Fill in the defaults."""
        return self

    def best_round(self, history: list[float]) -> int:
        """Return how many rounds to keep, given the validation value after each."""
        return 1 + int(np.argmax(history))

    def _with_defaults(self, defaults: dict[str, Any]) -> Self:
        return self.model_copy(
            update={name: value for name, value in defaults.items() if getattr(self, name) is None}
        )
