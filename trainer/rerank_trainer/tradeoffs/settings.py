"""How several objectives become one gradient."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, model_validator

from rerank_server.core.weights import RELEVANCE as RELEVANCE


def parse_pairs(text: str) -> dict[str, str]:
    """Read a table as the command line spells it.

    >>> parse_pairs("relevance=0.7, click")
    {'relevance': '0.7', 'click': ''}
    """
    return {
        name.strip(): value.strip() for name, _, value in (pair.partition("=") for pair in text.split(","))
    }


class Tradeoff(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """One of four methods. It may be spelt as text, as in "mix:relevance=0.7,click=0.3"."""

    mix: dict[str, Annotated[float, Field(ge=0)]] | None = None
    pareto: list[str] | None = None
    at_least: dict[str, Annotated[float, Field(gt=0, lt=1)]] | None = None
    tiers: dict[str, Annotated[int, Field(ge=1)]] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        method, _, rest = given.partition(":")
        method, pairs = method.strip().lower().replace("-", "_"), parse_pairs(rest)
        return {method: list(pairs) if method == "pareto" else pairs}

    @model_validator(mode="after")
    def _has_one_method(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError("use one of mix, pareto, at_least and tiers")
        if len(set(self.objectives)) < max(len(self.objectives), 2):
            raise ValueError(f"name two or more different objectives; at_least always raises {RELEVANCE}")
        if self.mix and not any(self.mix.values()):
            raise ValueError("give some objective a weight above 0")
        if self.tiers and (ends := list(self.tiers.values())) != sorted(set(ends)):
            raise ValueError("list the tiers from the top, each with its last position")
        return self

    @property
    def objectives(self) -> list[str]:
        return (
            [RELEVANCE, *self.at_least] if self.at_least else [*(self.mix or self.pareto or self.tiers or ())]
        )
