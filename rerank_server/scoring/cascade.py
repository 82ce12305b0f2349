"""Lets each dearer model reorder only the best few of the one before it."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Annotated, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
from pydantic import BaseModel, Field, model_validator

from rerank_server.core.document_fields import DocumentFields
from rerank_server.core.errors import DeadlineError
from rerank_server.core.request import Fields, FieldValues, RankRequest
from rerank_server.scoring.falling import with_rest_below
from rerank_server.scoring.scorer import Scorer, Scores, working_deadline

_Count = Annotated[int, Field(ge=1, le=1000)]


class CascadeSettings(BaseModel, extra="forbid", frozen=True, coerce_numbers_to_str=True):
    cascade: list[str] = Field(min_length=2, max_length=8, description="Names of models, the cheapest first.")
    top: _Count | list[_Count] = Field(10, description="How many each stage after the first reorders.")

    @model_validator(mode="after")
    def _narrows(self) -> Self:
        if len(self.tops) != len(self.cascade) - 1 or self.tops != sorted(self.tops, reverse=True):
            raise ValueError(
                "top needs a count for each model after the first, and none above the one before"
            )
        return self

    @property
    def tops(self) -> list[int]:
        return self.top if isinstance(self.top, list) else [self.top] * (len(self.cascade) - 1)


class Stage(NamedTuple):
    name: str
    scorer: Scorer
    top: int | None = None


@runtime_checkable
class _Interruptible(Protocol):
    def score_first(self, request: RankRequest, rows: Sequence[int], deadline: float) -> Scores: ...

    def texts(self, request: RankRequest) -> list[str]: ...


class CascadeScorer:
    """The best have the last stage's scores, and the rest follow below them, in the earlier stages' order.

    A stage that the deadline cuts short reorders those that it reached, and a note says how many.
    """

    heads = ()

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages, self.is_slow = stages, any(stage.scorer.is_slow for stage in stages)
        identity = [(stage.scorer.version, stage.top) for stage in stages]
        self.version = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]

    def score(self, request: RankRequest) -> Scores:
        deadline, notes = working_deadline(request, time.monotonic()), list[str]()
        order, best, is_short = np.arange(len(request.ids)), np.zeros(0, np.float32), False
        for stage in self.stages if len(order) else ():
            rows = order[: stage.top]
            scores = _score(stage, request, rows, deadline)
            notes += scores.notes
            if (n_scored := len(scores.values)) < len(rows):
                is_short = True
                notes.append(f'The deadline shortened "{stage.name}" to {n_scored} of {len(rows)} documents.')
            if n_scored:
                ranked = np.argsort(-scores.values, kind="stable")
                order[:n_scored], best = rows[ranked], scores.values[ranked]
        values = np.empty(len(order), np.float32)
        values[order] = with_rest_below(best, len(order) - len(best))
        return Scores(values, notes=tuple(dict.fromkeys(notes)), is_short=is_short)

    def texts(self, request: RankRequest) -> list[str]:
        readers = (stage.scorer for stage in self.stages if isinstance(stage.scorer, _Interruptible))
        return [text for reader in readers for text in reader.texts(request)]

    def warm_up(self) -> None:
        for stage in self.stages:
            stage.scorer.warm_up()


def _score(stage: Stage, request: RankRequest, rows: np.ndarray, deadline: float) -> Scores:
    """Return the scores of all the rows, or of as many leading ones as there was time for."""
    if isinstance(stage.scorer, _Interruptible):
        return stage.scorer.score_first(request, rows.tolist(), deadline)
    kept = np.sort(rows)
    part = request if len(rows) == len(request.ids) else _only(request, kept)
    try:
        scores = stage.scorer.score(replace(part, deadline=deadline, explain=False))
    except DeadlineError:
        return Scores(np.zeros(0, np.float32))
    return Scores(scores.values[kept.searchsorted(rows)], notes=scores.notes)


def _only(request: RankRequest, rows: np.ndarray) -> RankRequest:
    """`rows` must rise."""
    scores = request.first_stage_scores
    return replace(
        request,
        ids=[request.ids[row] for row in rows.tolist()],
        matrix=request.matrix[rows],
        fields=_fields_of(request, rows),
        first_stage_scores=None if scores is None else scores[rows],
    )


def _fields_of(request: RankRequest, rows: np.ndarray) -> Fields:
    if isinstance(request.fields, DocumentFields):
        return request.fields.only(rows.tolist())
    is_kept = np.zeros(len(request.ids), bool)
    is_kept[rows] = True
    fields = {}
    for key, (counts, values) in request.fields.items():
        mask = np.repeat(is_kept, counts)
        kept = list(compress(values, mask.tolist())) if isinstance(values, list) else values[mask]
        fields[key] = FieldValues(counts[rows], kept)
    return fields
