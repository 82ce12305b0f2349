"""The kinds of feature that rerank.yaml can define. The first key of each class names its kind."""

import hashlib
import json
from typing import Annotated, Any, Literal, Self, Union

import numpy as np
from pydantic import BaseModel, Discriminator, Field, Tag, model_validator

from rerank_server.core.errors import FeatureMismatchError
from rerank_server.core.features.fields import read_field, reduce_values
from rerank_server.core.features.terms import field_terms, overlap, query_terms
from rerank_server.core.parsing import parse_number
from rerank_server.core.request import FieldKind, RankRequest
from rerank_server.core.tables import category_code
from rerank_server.core.templates import QueryTemplate
from rerank_server.core.text.settings import TextSettings

FieldPath = Annotated[str, Field(min_length=1, description="Dotted path in the document.")]
DAY_MS = 86_400_000


class Definition(BaseModel, extra="forbid", frozen=True, coerce_numbers_to_str=True):
    def reads(self) -> tuple[str, FieldKind] | None:
        """Return the document field that the shard must send."""
        return None

    def all_reads(self) -> list[tuple[str, FieldKind]]:
        return [read] if (read := self.reads()) else []

    def compute(self, request: RankRequest) -> np.ndarray | float:
        """Return a value per candidate, or one for all. Missing is NaN."""
        raise NotImplementedError

    def written(self) -> dict[str, Any]:
        """Return the definition as a config would spell it."""
        return self.model_dump(exclude_defaults=True)


class QueryFeature(Definition):
    """The score of a query at the shard; missing where it does not match."""

    query: QueryTemplate

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.query, sort_keys=True).encode()).hexdigest()[:12]


class FieldFeature(Definition):
    """A field's number, its category, or whether it holds a given value."""

    field: FieldPath
    reduce: Literal["mean", "min", "max", "sum", "first", "count"] = Field(
        "mean", description="How several values become one."
    )
    categorical: bool = Field(False, description="Treat the first value as a category.")
    contains: str | None = Field(None, description="1 if any value equals this one, else 0.")

    @model_validator(mode="after")
    def _one_option(self) -> Self:
        if len(self.written()) > 2:
            raise ValueError("use only one of reduce, categorical and contains")
        return self

    def reads(self) -> tuple[str, FieldKind]:
        is_text = self.categorical or self.contains is not None or self.reduce == "count"
        return self.field, "text" if is_text else "number"

    def compute(self, request: RankRequest) -> np.ndarray:
        counts, values = read_field(request, *self.reads())
        if self.categorical:
            return reduce_values(counts, list(map(category_code, values)), "first")
        if self.contains is not None:
            return reduce_values(counts, list(map(self.contains.__eq__, values)), "max")
        return counts if self.reduce == "count" else reduce_values(counts, values, self.reduce)


class AgeFeature(Definition):
    """Days from a date field's latest value to the request."""

    age: FieldPath

    def reads(self) -> tuple[str, FieldKind]:
        return self.age, "date"

    def compute(self, request: RankRequest) -> np.ndarray:
        return (request.time_ms - reduce_values(*read_field(request, *self.reads()), "max")) / DAY_MS


class FirstStageFeature(Definition):
    """The score of the caller's own query."""

    first_stage: Literal["score"]

    def compute(self, request: RankRequest) -> np.ndarray:
        if request.first_stage_scores is None:
            raise FeatureMismatchError(
                "The model reads the first stage's scores. Give each document a `score`."
            )
        return request.first_stage_scores


class ContextFeature(Definition):
    """A number or a category from the request's context."""

    context: str = Field(min_length=1, description="Key in the request's context.")
    categorical: bool = False

    def compute(self, request: RankRequest) -> float:
        if (text := request.context.get(self.context)) is None:
            return np.nan
        return category_code(text) if self.categorical else parse_number(text)


class QueryLengthFeature(Definition):
    """How long the query is."""

    query_length: Literal["terms", "characters"]

    def compute(self, request: RankRequest) -> float:
        return len(query_terms(request) if self.query_length == "terms" else request.query.strip())


class FieldLengthFeature(Definition):
    """How many terms a text field has."""

    field_length: FieldPath

    def reads(self) -> tuple[str, FieldKind]:
        return self.field_length, "text"

    def compute(self, request: RankRequest) -> np.ndarray:
        return field_terms(request, self.field_length).lengths


class OverlapFeature(Definition):
    """The terms that the query and a text field share."""

    overlap: FieldPath
    form: Literal["query_share", "field_share", "count", "pairs"] = "query_share"

    def reads(self) -> tuple[str, FieldKind]:
        return self.overlap, "text"

    def compute(self, request: RankRequest) -> np.ndarray:
        return overlap(request, self.overlap, self.form)


class TextFeature(Definition, TextSettings):
    """A bi-encoder's similarity or a cross-encoder's logit; missing where a document has no text."""

    feedback: bool = Field(False, description="Compare with the window's best matches, not with the query.")

    @model_validator(mode="after")
    def _names_its_text(self) -> Self:
        if not (self.paths or self.vector_field):
            raise ValueError("say which text it reads, with fields, template or vector_field")
        return self

    def all_reads(self) -> list[tuple[str, FieldKind]]:
        return self.fields_read()

    def written(self) -> dict[str, Any]:
        """Leaves out how it is served, which may change without training again."""
        served = {"vectors", "cache_size", "precision"}
        return self.model_dump(mode="json", exclude_defaults=True, exclude=served)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TextFeature) and self.written() == other.written()


class RelativeFeature(Definition):
    """Another feature, set against its values in the whole window."""

    relative: str = Field(description="Name of the other feature.")
    form: Literal["ratio", "rank", "z_score"] = "ratio"

    def compare(self, values: np.ndarray, window: np.ndarray) -> np.ndarray | float:
        """Return each value over the window's largest size, its rank from 1, or its standard score.

        >>> values = np.array([2.0, 8.0, np.nan, 2.0])
        >>> RelativeFeature(relative="x", form="rank").compare(values, values).tolist()
        [2.0, 1.0, nan, 2.0]
        """
        # Sorted, so that the candidates' order cannot change how a sum rounds.
        known = np.sort(window[np.isfinite(window)]).astype(np.float64)
        if not len(known):
            return np.nan
        if self.form == "rank":
            return np.where(np.isnan(values), np.nan, 1 + len(known) - known.searchsorted(values, "right"))
        if self.form == "ratio":
            return values / (max(-known[0], known[-1]) or np.float64(1))
        return (values - known.mean()) / (known.std() or 1)


_KINDS = {next(iter(kind.model_fields)): kind for kind in Definition.__subclasses__()}


def _kind_of(value: Any) -> str | None:
    keys = type(value).model_fields if isinstance(value, Definition) else value
    found = [key for key in keys if key in _KINDS] if isinstance(keys, dict) else []
    return f"<{found[0]}>" if len(found) == 1 else None


AnyDefinition: Any = Annotated[
    Union[tuple(Annotated[kind, Tag(f"<{key}>")] for key, kind in _KINDS.items())],  # noqa: UP007
    Discriminator(
        _kind_of,
        custom_error_type="feature_kind",
        custom_error_message=f"a feature needs exactly one of the keys {', '.join(_KINDS)}",
    ),
]
