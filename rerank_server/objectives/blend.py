"""Orders candidates by a weighted sum of objectives."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rerank_server.core.errors import RerankError, suggest
from rerank_server.core.phrases import QueryTypes
from rerank_server.core.request import Explanation, FieldValues, RankRequest
from rerank_server.core.weights import RELEVANCE
from rerank_server.objectives.diversity import Likeness, read_likeness
from rerank_server.objectives.fairness import Groups, read_groups
from rerank_server.objectives.fill import FAIRNESS_ROW, RELEVANCE_ROW, fill_positions
from rerank_server.objectives.freshness import score_freshness
from rerank_server.objectives.scaling import scale_by_rank, scale_field, scale_linearly
from rerank_server.objectives.settings import ObjectivesConfig

HELD_DOWN = "(held down)"
_NO_LIKENESS, _NO_GROUPS = Likeness(), Groups()


class Blended(NamedTuple):
    order: np.ndarray
    scores: np.ndarray
    parts: Explanation | None
    notes: tuple[str, ...]


class Blender:
    """Safe to share between threads."""

    def __init__(self, config: ObjectivesConfig, query_types: QueryTypes) -> None:
        self._config, self._query_types = config, query_types
        # Unless they are configured, these names are free for a model's heads.
        self._first_rows = [
            name if name in config.names else "" for name in ("diversity", "fairness", RELEVANCE)
        ]

    def check(self, names: Iterable[str], heads: Sequence[str], where: str) -> None:
        """Refuse a name that is neither an objective nor a head of the model."""
        known = [*self._config.names, *heads]
        for name in names:
            if name not in known:
                raise RerankError(
                    f"{where}.{name[:100]}: there is no such objective. {suggest(name[:100], known)} "
                    "Declare it under `objectives`, or name a model that has it as a head."
                )

    def likeness(self, request: RankRequest) -> Likeness | None:
        """Return None where it cannot be read, which only matters to a blend that weighs diversity."""
        try:
            return read_likeness(request, diversity) if (diversity := self._config.diversity) else None
        except RerankError:
            return None

    def blend(
        self,
        request: RankRequest,
        weights: Mapping[str, float],
        scores: np.ndarray,
        heads: Mapping[str, np.ndarray],
        *,
        ranks_only: bool = False,
        likeness: Likeness | None = None,
    ) -> Blended:
        """The weights must have passed `check`.

        Args:
            ranks_only: Whether the gaps between the scores mean nothing, as between a cascade's stages.
            likeness: The request's, if the caller has it already.
        """
        config, first_rows = self._config, self._first_rows
        names = [*first_rows, *[name for name in weights if weights[name] and name not in first_rows]]
        notes: tuple[str, ...] = ()
        values = np.zeros((len(names), len(scores)))
        for row in range(RELEVANCE_ROW, len(names)):
            name, out = names[row], values[row]
            if name == "freshness" and (freshness := config.freshness):
                half_life_ms = freshness.half_life
                if freshness.by_query_type:
                    half_life_ms = freshness.by_query_type.get(self._query_types.of(request), half_life_ms)
                notes = score_freshness(request, freshness.field, half_life_ms, out)
            elif name in config.numeric:
                scale_field(request, config.numeric[name], out)
            elif name == RELEVANCE and (scale == "rank" if (scale := config.relevance.scale) else ranks_only):
                out[:] = scores
                scale_by_rank(out)
            else:
                out[:] = scores if name == RELEVANCE else heads[name]
                scale_linearly(out, np.nan, np.nan)
        if config.diversity and weights.get("diversity"):
            likeness = likeness or read_likeness(request, config.diversity)
        else:
            likeness = None
        groups = (
            read_groups(request, config.fairness) if config.fairness and weights.get("fairness") else None
        )
        by_row = np.array([weights.get(name, 0.0) for name in names], float)
        order, blended = fill_positions(values, by_row, *(likeness or _NO_LIKENESS), *(groups or _NO_GROUPS))
        parts = _parts(names, values, by_row, order, blended) if request.explain else None
        return Blended(order, blended, parts, notes)

    def warm_up(self) -> None:
        one, ones = np.ones(2, np.int32), np.ones(2)
        fields = {
            key: FieldValues(one, ["a", "b"] if key[1] == "text" else ones)
            for _, key in self._config.fields_to_read
        }
        request = RankRequest(query="a", ids=["1", "2"], time_ms=0, matrix=np.ones((2, 0)), fields=fields)
        order = self.blend(request, dict.fromkeys(self._config.names, 1.0), ones, {}).order
        if likeness := self.likeness(request):
            likeness.intra_list_distance(order)


def _parts(
    names: list[str], values: np.ndarray, weights: np.ndarray, order: np.ndarray, scores: np.ndarray
) -> Explanation:
    rows = sorted(np.flatnonzero(weights).tolist(), key=lambda row: row != RELEVANCE_ROW)
    names, contributions, values = (
        [names[row] for row in rows],
        (values.T * weights)[:, rows],
        values.T[:, rows],
    )
    if weights[FAIRNESS_ROW]:
        held_down = np.minimum(scores[order.argsort()] - contributions.sum(1), 0)
        names.append(HELD_DOWN)
        values, contributions = (np.column_stack([each, held_down]) for each in (values, contributions))
    return Explanation(tuple(names), values.astype(np.float32), contributions.astype(np.float32), 0.0)
