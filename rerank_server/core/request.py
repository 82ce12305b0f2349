"""What goes into a reranker, and what comes out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

FieldKind = Literal["number", "date", "text"]
# A field whose path is this and a feature's name holds that feature's values.
READY_MADE = "@@"
# A later page follows its first page for this long.
SEARCH_MS = 30 * 60_000


class FieldValues(NamedTuple):
    """One field of all candidates: candidate `i` has `counts[i]` of the `values`, in order."""

    counts: np.ndarray
    values: np.ndarray | list[str]


Fields = Mapping[tuple[str, FieldKind], FieldValues]


# Neither of the two big classes is frozen, which would make each take four times as long to build.
@dataclass(slots=True, kw_only=True)
class RankRequest:
    """One search's candidates, column by column. The proto describes each part."""

    query: str
    ids: Sequence[str]
    time_ms: int
    matrix: np.ndarray
    columns: tuple[str, ...] = ()
    fields: Fields = field(default_factory=dict)
    whole_documents: bool = False
    opensearch_majors: Sequence[int] = ()
    first_stage_scores: np.ndarray | None = None
    context: Mapping[str, str] = field(default_factory=dict)
    user_id: str = ""
    query_id: str = ""
    model: str = ""
    arm: str = ""
    weights: Mapping[str, float] = field(default_factory=dict)
    offset: int = 0
    size: int = 0
    explain: bool = False
    # On `time.monotonic`'s clock: when the caller stops waiting.
    deadline: float = math.inf
    # What several features need, and so is worked out once. A changed copy starts without it.
    derived: dict[object, Any] = field(default_factory=dict, init=False, repr=False, compare=False)


class KeptScores(NamedTuple):
    """A first page's scores for its whole window, as float32, and whether a deadline cut them short."""

    values: bytes
    notes: tuple[str, ...]
    is_short: bool


@dataclass(frozen=True)
class Explanation:
    """Rows follow the request's order. A candidate's score is `base` plus its row of `contributions`."""

    features: tuple[str, ...]
    values: np.ndarray
    contributions: np.ndarray
    base: float


@dataclass(slots=True, kw_only=True)
class Ranking:
    """`order` holds positions in the request, best first, and `scores` runs parallel to it.

    With `weights`, the scores are a blend, which `parts` explains by objective. `explanation` is the model's.
    """

    order: np.ndarray
    scores: np.ndarray
    candidate_ids: Sequence[str] = field(repr=False)
    query_id: str
    arm: str
    model: str
    model_version: str
    explanation: Explanation | None = None
    weights: Mapping[str, float] = field(default_factory=dict)
    parts: Explanation | None = None
    notes: tuple[str, ...] = ()

    @property
    def ids(self) -> list[str]:
        """The candidates' ids, best first."""
        return [self.candidate_ids[position] for position in self.order.tolist()]
