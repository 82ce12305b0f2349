"""Turns models' scores and weights into an order. It knows nothing of arms or logs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rerank_server.core.errors import UnknownModelError, suggest
from rerank_server.core.request import Explanation, KeptScores, Ranking, RankRequest
from rerank_server.experiments.interleaving import team_draft
from rerank_server.objectives.blend import Blender
from rerank_server.objectives.diversity import Likeness
from rerank_server.scoring.cascade import CascadeScorer
from rerank_server.scoring.paging import Pager
from rerank_server.scoring.scorer import Scorer, Scores


class Recipe(NamedTuple):
    """Without weights, the order and the scores are the model's own."""

    model: str
    weights: Mapping[str, float]


class Ordered(NamedTuple):
    """`teams` has a letter for each rank of an interleaved list."""

    order: np.ndarray
    scores: np.ndarray
    notes: tuple[str, ...]
    explanation: Explanation | None = None
    parts: Explanation | None = None
    teams: str = ""


class Orderer:
    """Safe to share between threads.

    A `likeness` is the request's, if the caller has it already. `kept` is as for `Pager.score`.
    """

    def __init__(self, scorers: Mapping[str, Scorer], blender: Blender) -> None:
        self._scorers, self._blender, self._pager = scorers, blender, Pager()

    def scorer(self, name: str) -> Scorer:
        if (scorer := self._scorers.get(name)) is None:
            raise UnknownModelError(f'No model is named "{name[:100]}". {suggest(name[:100], self._scorers)}')
        return scorer

    def check(self, recipe: Recipe, where: str) -> None:
        self._blender.check(recipe.weights, self.scorer(recipe.model).heads, where)

    def order(
        self,
        request: RankRequest,
        recipe: Recipe,
        kept: dict[str, KeptScores],
        likeness: Likeness | None = None,
    ) -> Ordered:
        return self._blend(
            request, recipe, self._pager.score(self.scorer(recipe.model), request, kept), likeness
        )

    def interleave(
        self,
        request: RankRequest,
        teams: Sequence[Recipe],
        seed: int,
        kept: dict[str, KeptScores],
        likeness: Likeness | None,
    ) -> Ordered:
        models = {team.model for team in teams}
        scores = {name: self._pager.score(self.scorer(name), request, kept) for name in models}
        first, second = (self._blend(request, team, scores[team.model], likeness) for team in teams)
        order, sides = team_draft(first.order, second.order, seed)
        falling = np.linspace(1, 0, len(order), endpoint=False, dtype=np.float32)
        return Ordered(order, falling, tuple(dict.fromkeys(first.notes + second.notes)), teams=sides)

    def ranking(
        self, request: RankRequest, recipe: Recipe, ordered: Ordered, query_id: str, arm: str
    ) -> Ranking:
        return Ranking(
            order=ordered.order,
            scores=ordered.scores,
            candidate_ids=request.ids,
            query_id=query_id,
            arm=arm,
            model=recipe.model,
            model_version=self._scorers[recipe.model].version,
            explanation=ordered.explanation,
            weights=dict(recipe.weights),
            parts=ordered.parts,
            notes=ordered.notes,
        )

    def _blend(
        self, request: RankRequest, recipe: Recipe, scores: Scores, likeness: Likeness | None
    ) -> Ordered:
        if not recipe.weights:
            order = (-scores.values).argsort(kind="stable")
            return Ordered(order, scores.values[order], scores.notes, scores.explanation)
        ranks_only = isinstance(self._scorers[recipe.model], CascadeScorer)
        order, blended, parts, notes = self._blender.blend(
            request, recipe.weights, scores.values, scores.heads, ranks_only=ranks_only, likeness=likeness
        )
        return Ordered(order, blended, scores.notes + notes, scores.explanation, parts)
