"""Scores a request with a bi-encoder or a cross-encoder."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.request import RankRequest
from rerank_server.core.text.document_text import texts_of
from rerank_server.core.text.matcher import Matcher
from rerank_server.scoring.falling import strictly_falling, with_rest_below
from rerank_server.scoring.scorer import Scores, absence_notes, working_deadline

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "tanh": np.tanh,
}
# The logit of a document without text.
_NO_TEXT = -20.0


class TextScorer:
    """A document without text comes last. Those that a deadline leaves unread follow in their own order."""

    heads, is_slow = (), True

    def __init__(self, matcher: Matcher) -> None:
        self.matcher, self.version, manifest = matcher, matcher.version, matcher.encoder.manifest
        self._activation = _ACTIVATIONS.get(manifest.activation)
        self._floor = -1.0 if (manifest.kind, manifest.similarity) == ("bi-encoder", "cosine") else _NO_TEXT

    def score(self, request: RankRequest) -> Scores:
        if not (n_candidates := len(request.ids)):
            return Scores(np.zeros(0, np.float32))
        scores = self.score_first(request, range(n_candidates), working_deadline(request, time.monotonic()))
        if (n_read := len(scores.values)) == n_candidates:
            return scores
        note = f"The deadline let the model read only the first {n_read} of {n_candidates} documents."
        values = with_rest_below(scores.values, n_candidates - n_read)
        return Scores(values, notes=(*scores.notes, note), is_short=True)

    def score_first(self, request: RankRequest, rows: Sequence[int], deadline: float = math.inf) -> Scores:
        """Score the candidates at `rows` from the first on, for as long as the deadline allows."""
        if len(absent := self.matcher.absent_fields(request)) == len(self.matcher.fields):
            names = " or ".join(f'"{path}"' for path in absent)
            raise RerankError(
                f"No document has the field {names}, which the model reads. "
                "Send it, or name the right ones under the model's `fields`."
            )
        scores, is_late = self.matcher.match(request, rows, deadline)
        scores = scores[: is_late.argmax()] if is_late.any() else scores
        if (is_empty := np.isnan(scores)).any():
            scores[is_empty] = min(self._floor, 1.01 * scores[~is_empty].min(initial=0))
        return Scores(self._activated(scores), notes=absence_notes(absent))

    def texts(self, request: RankRequest) -> list[str]:
        return texts_of(self.matcher.text, request)

    def _activated(self, logits: np.ndarray) -> np.ndarray:
        """A sigmoid rounds large logits to the same float32, and their order must survive that."""
        if self._activation is None:
            return logits
        order, values = np.argsort(-logits), np.empty_like(logits)
        falling = logits[order]
        values[order] = strictly_falling(self._activation(falling), falling[1:] == falling[:-1])
        return values

    def warm_up(self) -> None:
        """The check of its precision has run the model already."""
