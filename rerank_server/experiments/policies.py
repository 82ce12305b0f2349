"""The three ways in which an arm finds a search's weights."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from rerank_server.core.phrases import MAX_QUERY_CHARACTERS, any_of
from rerank_server.core.request import RankRequest
from rerank_server.core.weights import spell_weights
from rerank_server.experiments.history import UserHistory
from rerank_server.experiments.settings import USER_HISTORY, BanditConfig, Rule
from rerank_server.experiments.signals import Signals
from rerank_server.experiments.snapshot import PolicySnapshot, with_floor
from rerank_server.experiments.weight_model import WeightModel


class Choice(NamedTuple):
    """Without weights, the order and the scores are the model's own."""

    weights: Mapping[str, float]
    spelling: str

    @classmethod
    def of(cls, weights: Mapping[str, float] | None) -> "Choice":
        return cls(dict(weights or {}), spell_weights(weights or {}))


class WeightPolicy(Protocol):
    @property
    def choices(self) -> Sequence[Choice]:
        """All that `choose` can give."""

    def choose(
        self, request: RankRequest, user: int, draw: float
    ) -> tuple[Choice, float, dict[str, str] | None]:
        """Return a choice, the chance that it had, and the signals read. `draw` is uniform from 0 to 1."""


class FixedPolicy:
    def __init__(self, weights: Mapping[str, float] | None) -> None:
        self.choices = [Choice.of(weights)]

    def choose(self, request: RankRequest, user: int, draw: float) -> tuple[Choice, float, None]:
        return self.choices[0], 1.0, None


class ContextualPolicy:
    """The first rule that matches decides, or else the model, or else the arm's own weights."""

    def __init__(
        self,
        rules: Sequence[Rule],
        model: WeightModel | None,
        weights: Mapping[str, float] | None,
        signals: Signals,
    ) -> None:
        self.model, self._signals = model, signals
        self._rules = [
            (
                [(name, set(values)) for name, values in rule.when.items() if name != "query"],
                any_of(rule.when["query"]) if "query" in rule.when else None,
                Choice.of(rule.weights),
            )
            for rule in rules
        ]
        in_rules = [name for conditions, _, _ in self._rules for name, _ in conditions]
        self._names = list(dict.fromkeys([*(model.signals if model else ()), *in_rules]))
        self._otherwise = [Choice.of(each) for each in model.choices] if model else [Choice.of(weights)]
        self.choices = [*(choice for _, _, choice in self._rules), *self._otherwise]

    def choose(self, request: RankRequest, user: int, draw: float) -> tuple[Choice, float, dict[str, str]]:
        found = self._signals.read(request, self._names)
        for conditions, phrases, choice in self._rules:
            if all([found[name] in values for name, values in conditions]) and (  # noqa: C419
                not phrases or phrases.search(request.query, 0, MAX_QUERY_CHARACTERS)
            ):
                return choice, 1.0, found
        return (
            self._otherwise[self.model.best_choice(request.query, found) if self.model else 0],
            1.0,
            found,
        )


class BanditPolicy:
    """Draws from the chances in the learner's latest snapshot, so that each is known exactly."""

    def __init__(
        self, config: BanditConfig, choices: Sequence[Mapping[str, float]], signals: Signals
    ) -> None:
        self.config, self.choices, self._signals = config, [Choice.of(each) for each in choices], signals
        self.adopt(PolicySnapshot.untaught(len(choices)))

    def adopt(self, snapshot: PolicySnapshot) -> None:
        def table(learned: list[float]) -> tuple[list[float], list[float]]:
            chances = with_floor(learned, self.config.floor)
            return chances, list(itertools.accumulate(chances))[:-1]

        tables = {cell.values: table(cell.chances) for cell in snapshot.cells}
        self._current = tables, table(snapshot.chances), UserHistory(snapshot.history)

    def choose(self, request: RankRequest, user: int, draw: float) -> tuple[Choice, float, dict[str, str]]:
        tables, for_others, history = self._current
        found = self._signals.read(request, self.config.context)
        if found.get(USER_HISTORY) == "":
            found[USER_HISTORY] = history.of(user)
        chances, edges = tables.get(tuple(found.values()), for_others)
        at = bisect.bisect(edges, draw)
        return self.choices[at], chances[at], found
