"""What the reranker asks of every kind of model."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple, Protocol

import numpy as np

from rerank_server.core.request import Explanation, RankRequest


class Scores(NamedTuple):
    """Arrays follow the request's order, and are finite float32.

    Attributes:
        values: Higher is better, on the scorer's own scale.
        heads: A multi-task model's score by task.
        explanation: Given if the request asks and the scorer can.
        notes: What the caller should know, such as that a deadline cut the work short.
        is_short: Whether a deadline did.
    """

    values: np.ndarray
    heads: Mapping[str, np.ndarray] = MappingProxyType({})
    explanation: Explanation | None = None
    notes: tuple[str, ...] = ()
    is_short: bool = False


def working_deadline(request: RankRequest, now: float) -> float:
    """Return when to stop scoring, so that the reply still arrives: 5 ms and a tenth of the time early."""
    return now + 0.9 * (request.deadline - now) - 0.005


def absence_notes(paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(f'No document has the field "{path}".' for path in dict.fromkeys(paths))


class Scorer(Protocol):
    """Safe to share between threads. One that a deadline can cut short also has `texts(request)`."""

    @property
    def version(self) -> str:
        """A short hash of all that decides a score."""

    @property
    def heads(self) -> tuple[str, ...]:
        """The keys of `Scores.heads`."""

    @property
    def is_slow(self) -> bool:
        """Whether a request takes milliseconds. Such requests queue apart from the rest."""

    def score(self, request: RankRequest) -> Scores: ...

    def warm_up(self) -> None:
        """Load or compile all that a request can reach."""
