"""The `objectives` section of rerank.yaml."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rerank_server.core.request import FieldKind
from rerank_server.core.settings import DAY_MS, Milliseconds, Name, Section
from rerank_server.core.weights import RELEVANCE

Path = Annotated[str, Field(min_length=1, max_length=255)]
Finite = Annotated[float, Field(allow_inf_nan=False)]


class RelevanceConfig(Section):
    scale: Literal["linear", "rank"] | None = Field(None, description="Rank for a cascade, else linear.")


class FreshnessConfig(Section):
    field: Path
    half_life: Milliseconds = Field(30 * DAY_MS, description="The age at which freshness is 0.5.")
    by_query_type: dict[Name, Milliseconds] = Field({}, description="Other half-lives, for some queries.")


class DiversityConfig(Section):
    fields: list[Path] = Field([], description="Fields whose values are categories.")
    embedding: Path | None = Field(None, description="A field that holds a vector.")
    method: Literal["distance", "xquad"] = "distance"

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.fields) == bool(self.embedding):
            raise ValueError("give either `fields` or `embedding`")
        if self.embedding and self.method == "xquad":
            raise ValueError("xquad takes its intents from `fields`, not from an embedding")
        return self


class FairnessConfig(Section):
    field: Path = Field(description="A document's group is this field's first value.")
    targets: dict[str, Annotated[float, Field(ge=0, le=1)]] = Field(
        {}, description="Shares of the exposure. The other groups divide the rest equally."
    )

    @model_validator(mode="after")
    def _fits_in_one(self) -> Self:
        if (total := sum(self.targets.values())) > 1.001:
            raise ValueError(f"the targets add up to {total:g}; expected at most 1")
        return self


class FieldObjectiveConfig(Section):
    field: Path
    prefer: Literal["high", "low"] = "high"
    scale: Literal["linear", "log", "rank"] = "linear"
    range: tuple[Finite, Finite] | None = Field(None, description="By default, the candidates' own.")

    @model_validator(mode="after")
    def _has_a_rising_range(self) -> Self:
        if self.range and (self.range[0] >= self.range[1] or self.scale == "rank"):
            raise ValueError("a range is [low, high], and needs the linear or the log scale")
        return self


class ObjectivesConfig(Section, extra="allow"):
    """Any other key names an objective that is a numeric field."""

    __pydantic_extra__: dict[str, FieldObjectiveConfig] = Field(init=False)
    relevance: RelevanceConfig = RelevanceConfig()
    freshness: FreshnessConfig | None = None
    diversity: DiversityConfig | None = None
    fairness: FairnessConfig | None = None

    @property
    def numeric(self) -> dict[str, FieldObjectiveConfig]:
        return self.__pydantic_extra__

    @property
    def names(self) -> list[str]:
        built_in = [name for name in ("diversity", "freshness", "fairness") if getattr(self, name)]
        return [RELEVANCE, *built_in, *self.numeric]

    @property
    def fields_to_read(self) -> list[tuple[str, tuple[str, FieldKind]]]:
        reads: list[tuple[str, tuple[str, FieldKind]]] = [
            (name, (each.field, "number")) for name, each in self.numeric.items()
        ]
        if self.freshness:
            reads.append(("freshness", (self.freshness.field, "date")))
        if self.diversity:
            reads += [("diversity", (path, "text")) for path in self.diversity.fields]
        if self.diversity and self.diversity.embedding:
            reads.append(("diversity", (self.diversity.embedding, "number")))
        if self.fairness:
            reads.append(("fairness", (self.fairness.field, "text")))
        return [(f"objectives.{name}", read) for name, read in reads]
