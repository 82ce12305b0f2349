"""Simulated users, whose tastes differ by context.

A user looks at rank r with chance 1 / r, and clicks with a chance that rises with the result's appeal.
Appeal is the result's true relevance, or that mixed with one objective that the user's kind cares for.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rerank_server.config import Config
from rerank_server.core.phrases import QueryTypes
from rerank_server.core.request import RankRequest
from rerank_server.core.weights import RELEVANCE
from rerank_server.experiments.signals import BUILT_IN
from rerank_server.objectives.blend import Blender
from rerank_trainer.experiments.candidates import GradedSearch

PAGE_SIZE, TASTE_STRENGTH = 10, 0.7
_LOOKS = 1 / np.arange(1, PAGE_SIZE + 1)
_KINDS = {"device": ("desktop", "mobile", "tablet")}


class Visit(NamedTuple):
    """`taste` is the objective that the user cares for beside relevance."""

    user: int
    search: int
    context: dict[str, str]
    taste: str


class Audience:
    """Users differ in how much they search and click, and the first context key decides their taste.

    Args:
        contexts: The values of each key of the context.
    """

    def __init__(
        self,
        config: Config,
        searches: Sequence[GradedSearch],
        contexts: Mapping[str, Sequence[str]],
        n_users: int,
        rng: np.random.Generator,
    ) -> None:
        self.searches, self._contexts, self._rng = searches, contexts, rng
        liked = sorted(
            set(config.objectives.names) - {RELEVANCE, "fairness"},
            key=lambda name: (name != "freshness", name),
        )
        self.tastes = [RELEVANCE, *liked]
        self._blender = Blender(config.objectives, QueryTypes(config.query_types))
        self._kinds = rng.integers(2**16, size=(n_users, max(len(contexts), 1)))
        activity = rng.lognormal(0, 1, n_users)
        self._share_up_to, self.eagerness = (
            activity.cumsum() / activity.sum(),
            rng.uniform(0.6, 1.4, n_users),
        )
        self._known: dict[tuple[int, str, bytes], np.ndarray] = {}

    def change_tastes(self) -> None:
        """Give each kind of user the taste of the next."""
        self.tastes = [*self.tastes[1:], self.tastes[0]]

    def visit(self) -> Visit:
        user = int(self._share_up_to[:-1].searchsorted(self._rng.random()))
        kinds = self._kinds[user].tolist()
        context = {
            key: values[kind % len(values)]
            for (key, values), kind in zip(self._contexts.items(), kinds, strict=False)
        }
        kind = kinds[0] % len(next(iter(self._contexts.values()), self.tastes))
        return Visit(
            user, int(self._rng.integers(len(self.searches))), context, self.tastes[kind % len(self.tastes)]
        )

    def request(self, visit: Visit) -> RankRequest:
        request = self.searches[visit.search].request
        return replace(
            request, user_id=f"user-{visit.user}", context=visit.context, query_id="", size=PAGE_SIZE
        )

    def click_chances(self, search: int, taste: str, order: np.ndarray) -> np.ndarray:
        """Return the average user's chance of a click at each rank of the first page."""
        shown = np.asarray(order[:PAGE_SIZE], np.int64)
        if (key := (search, taste, shown.tobytes())) not in self._known:
            if len(self._known) > 100_000:
                self._known.clear()
            request, grades = self.searches[search]
            relevance = (grades / (grades.max() or 1))[shown]
            liking = relevance if taste == RELEVANCE else self._liking(request, taste, shown)
            appeal = (1 - TASTE_STRENGTH) * relevance + TASTE_STRENGTH * liking
            self._known[key] = 0.5 * appeal**3 * _LOOKS[: len(shown)]
        return self._known[key]

    def _liking(self, request: RankRequest, taste: str, shown: np.ndarray) -> np.ndarray:
        if taste == "diversity" and (likeness := self._blender.likeness(request)):
            gaps = [
                [likeness.intra_list_distance(shown[[at, above]]) or 0 for above in range(at)]
                for at in range(len(shown))
            ]
            return np.array([min(row, default=0.5) for row in gaps])
        blended = self._blender.blend(request, {taste: 1}, np.zeros(len(request.ids)), {})
        return blended.scores[blended.order.argsort()][shown]

    def clicks(self, visit: Visit, order: np.ndarray) -> np.ndarray:
        """Return the ranks that the user clicks, from 0."""
        chances = self.click_chances(visit.search, visit.taste, order) * self.eagerness[visit.user]
        return np.flatnonzero(self._rng.random(len(chances)) < chances)

    def events(self, visit: Visit, order: np.ndarray, query_id: str) -> list[dict[str, Any]]:
        """Return UBI events. A third of the clicks lead to a cart, and a third of those to a purchase."""
        events, ids = [], self.searches[visit.search].request.ids
        for rank in self.clicks(visit, order).tolist():
            luck, attributes = self._rng.random(), {"object": {"object_id": ids[order[rank]]}}
            dwell = {"dwell_time": round(self._rng.exponential(40), 1)}
            for action, chance in (("click", 1), ("add_to_cart", 1 / 3), ("purchase", 1 / 9)):
                if luck < chance:
                    found = attributes | dwell if action == "click" else attributes
                    events.append({"action_name": action, "query_id": query_id, "event_attributes": found})
        return events


def contexts_of(config: Config, model_values: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Return some values for each key of the request's context that an arm reads."""
    found: dict[str, list[str]] = {}
    for arm in config.require("experiment").arms.values():
        for key in arm.bandit.context if arm.bandit else ():
            found.setdefault(key, [])
        for rule in arm.contextual.rules if arm.contextual else ():
            for key, values in rule.when.items():
                found.setdefault(key, []).extend(values)
    for key, values in model_values.items():
        found.setdefault(key, []).extend(values)
    return {
        key: list(dict.fromkeys([*_KINDS.get(key, ["other"] if values else "abc"), *values]))[:6]
        for key, values in found.items()
        if key not in (*BUILT_IN, "query")
    }
