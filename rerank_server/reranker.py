"""Orders one search's candidates. The server, the evaluation and in-process callers all come here."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from rerank_server.config import Config, load_config
from rerank_server.core.documents import build_request
from rerank_server.core.errors import RerankError, UnknownModelError, located, suggest
from rerank_server.core.events import Event, Fallback, read_events
from rerank_server.core.phrases import QueryTypes
from rerank_server.core.request import Explanation, Ranking, RankRequest
from rerank_server.core.weights import check_weights, spell_weights
from rerank_server.experiments.arms import Arm, build_arms
from rerank_server.experiments.assignment import stable_hash
from rerank_server.experiments.experiment import MAX_SHOWN, Experiment, Visit
from rerank_server.experiments.interleaving import team_draft
from rerank_server.experiments.settings import ArmConfig
from rerank_server.experiments.signals import Signals
from rerank_server.experiments.ubi_follower import UbiFollower
from rerank_server.objectives.blend import Blender
from rerank_server.objectives.diversity import Likeness
from rerank_server.scoring.cascade import CascadeScorer
from rerank_server.scoring.first_stage import FIRST_STAGE, FirstStageScorer
from rerank_server.scoring.scorer import Scorer, Scores
from rerank_server.scoring.sources import AnyModel, as_scorer

DEFAULT_ARM = "default"


class _Ordered(NamedTuple):
    order: np.ndarray
    scores: np.ndarray
    notes: tuple[str, ...]
    explanation: Explanation | None = None
    parts: Explanation | None = None


class Reranker:
    """Safe to share between threads. With an event log, close it, or use it in a `with` block.

    Args:
        models: A model, its path, or several models by name. The first answers requests that name none.
        config: Gives the objectives, the weights, the experiment and the log. `from_config` passes it.
        clock: A simulation's, in milliseconds.
    """

    def __init__(
        self,
        models: AnyModel | Mapping[str, AnyModel],
        config: Config | None = None,
        *,
        clock: Callable[[], int] | None = None,
    ) -> None:
        if not isinstance(models, Mapping):
            models = {
                Path(models).resolve().name if isinstance(models, str | os.PathLike) else "model": models
            }
        self.models = {name: as_scorer(each) for name, each in models.items()}
        self._scorers: dict[str, Scorer] = {**self.models, FIRST_STAGE: FirstStageScorer()}
        self._default = next(iter(self._scorers))
        self._config = config = config or Config()
        query_types = QueryTypes(config.query_types)
        self._blender = Blender(config.objectives, query_types)
        self._arms = self._checked_arms(query_types)
        self._slow_arms = {
            name
            for name, arm in self._arms.items()
            if any(self._scorers[each.model].is_slow for each in arm.teams or [arm])
        }
        self.experiment: Experiment | None = None
        if config.experiment or config.events:
            self.experiment = Experiment(
                config.experiment, self._arms, config.log, config.open_store, _follower(config), clock
            )

    @classmethod
    def from_config(cls, config: Config | str | os.PathLike[str]) -> Self:
        config = config if isinstance(config, Config) else load_config(config)
        return cls(config.load_scorers(), config)

    def _checked_arms(self, query_types: QueryTypes) -> dict[str, Arm]:
        config, experiment = self._config, self._config.experiment
        written = experiment.arms if experiment else {DEFAULT_ARM: ArmConfig(share=1, weights=config.weights)}
        signals = Signals(query_types, experiment.time_zone if experiment else None)
        with located(str(config.path)):
            arms = build_arms(written, self._default, config.objectives.names, signals, config.resolve)
        for name, arm in arms.items():
            where = f"{config.path}, " + (f"experiment.arms.{name}." if experiment else "")
            predicted = [("contextual.model", choice.weights) for choice in arm.policy.choices]
            for key, weights in [*written[name].written_weights(), *predicted]:
                self._blender.check(weights, self._scorer(arm.model).heads, where + key)
        return arms

    def rerank(
        self, query: str, documents: Sequence[Mapping[str, Any]] | None = None, **options: Any
    ) -> Ranking:
        """Order documents, each a dict of its fields, its `id` and the first stage's `score`.

        The options are `features`, `context`, `time_ms`, `user_id`, `query_id`, `model`, `arm`, `weights`,
        `offset`, `size` and `explain`.
        """
        return self.rank(build_request(query, documents, **options))

    def rank(self, request: RankRequest) -> Ranking:
        if request.arm and request.arm not in self._arms:
            raise RerankError(
                f'No arm is named "{request.arm[:100]}". {suggest(request.arm[:100], self._arms)}'
            )
        if self.experiment:
            return self._rank_in_experiment(request, self.experiment)
        model, weights = self._overridden(request, self._default, self._config.weights or {})
        ordered = self._order(request, model, self._scorer(model).score(request), weights)
        return self._ranking(
            request, ordered, request.query_id or os.urandom(16).hex(), DEFAULT_ARM, model, weights
        )

    def _rank_in_experiment(self, request: RankRequest, experiment: Experiment) -> Ranking:
        started = time.perf_counter()
        arm, choice, impression = visit = experiment.admit(request)
        model, weights = arm.model, choice.weights
        if impression.left_out:
            if not request.arm:
                impression.arm, model, weights = DEFAULT_ARM, self._default, self._config.weights or {}
            model, weights = self._overridden(request, model, weights)
            impression.weights = spell_weights(weights)
        page = slice(request.offset, request.offset + min(request.size or MAX_SHOWN, MAX_SHOWN))
        try:
            likeness = self._blender.likeness(request)
            if arm.teams and (
                not impression.left_out or (request.arm and not (request.model or request.weights))
            ):
                ordered, teams = self._interleave(request, visit, likeness)
                impression.teams = teams[page]
            else:
                ordered = self._order(request, model, self._scorer(model).score(request), weights, likeness)
        except Exception:  # or an arm that fails would be judged only on the searches that it could answer
            impression.fallback = "server_error"
            experiment.record(impression, list(request.ids[page]))
            raise
        ranking = self._ranking(request, ordered, impression.query_id, impression.arm, model, weights)
        shown, ids = ordered.order[page], request.ids
        impression.model, impression.model_version = model, ranking.model_version
        impression.ild = likeness.intra_list_distance(shown) if likeness else None
        impression.latency_us = int((time.perf_counter() - started) * 10**6)
        experiment.record(impression, [ids[position] for position in shown.tolist()])
        return ranking

    def _overridden(
        self, request: RankRequest, model: str, weights: Mapping[str, float]
    ) -> tuple[str, Mapping[str, float]]:
        """A model that is asked for by name gives its own order, unless weights are asked for too."""
        if request.model:
            model, weights = request.model, {}
        if request.weights:
            self._blender.check(request.weights, self._scorer(model).heads, "weights")
            weights = check_weights(request.weights)
        return model, weights

    def _order(
        self,
        request: RankRequest,
        model: str,
        scores: Scores,
        weights: Mapping[str, float],
        likeness: Likeness | None = None,
    ) -> _Ordered:
        if not weights:
            order = (-scores.values).argsort(kind="stable")
            return _Ordered(order, scores.values[order], scores.notes, scores.explanation)
        ranks_only = isinstance(self._scorers[model], CascadeScorer)
        order, blended, parts, notes = self._blender.blend(
            request, weights, scores.values, scores.heads, ranks_only=ranks_only, likeness=likeness
        )
        return _Ordered(order, blended, scores.notes + notes, scores.explanation, parts)

    def _interleave(
        self, request: RankRequest, visit: Visit, likeness: Likeness | None
    ) -> tuple[_Ordered, str]:
        teams, impression = visit.arm.teams, visit.impression
        scores = {name: self._scorer(name).score(request) for name in {team.model for team in teams}}
        first, second = (
            self._order(
                request,
                team.model,
                scores[team.model],
                team.policy.choose(request, 0, 0)[0].weights,
                likeness,
            )
            for team in teams
        )
        # Every page of a search tosses the same coins.
        order, sides = team_draft(
            first.order, second.order, stable_hash(f"{impression.key} {impression.user}")
        )
        falling = np.linspace(1, 0, len(order), endpoint=False, dtype=np.float32)
        return _Ordered(order, falling, tuple(dict.fromkeys(first.notes + second.notes))), sides

    def _ranking(
        self,
        request: RankRequest,
        ordered: _Ordered,
        query_id: str,
        arm: str,
        model: str,
        weights: Mapping[str, float],
    ) -> Ranking:
        return Ranking(
            order=ordered.order,
            scores=ordered.scores,
            candidate_ids=request.ids,
            query_id=query_id,
            arm=arm,
            model=model,
            model_version=self._scorers[model].version,
            explanation=ordered.explanation,
            weights=dict(weights),
            parts=ordered.parts,
            notes=ordered.notes,
        )

    def send_events(self, events: Sequence[Mapping[str, Any]]) -> None:
        """Store UBI events, each a dict. They are on disk on return, and sending one twice is safe."""
        self.add_events(read_events(events))

    def add_events(self, events: Sequence[Event]) -> int:
        if not self.experiment:
            raise RerankError(
                "This server keeps no event log. Add `events: {store: events.db}` to its config."
            )
        self.experiment.add_events(events)
        return len(events)

    def add_fallbacks(self, fallbacks: Sequence[Fallback], n_lost: int = 0) -> int:
        """Nodes send these unasked, so without a log they are dropped."""
        if not self.experiment:
            return 0
        self.experiment.add_fallbacks(
            [each for each in fallbacks if each.request.arm in ("", *self._arms)], n_lost
        )
        return len(fallbacks)

    def is_slow(self, request: RankRequest) -> bool:
        """Whether a model that may answer takes milliseconds."""
        if request.model or not self.experiment:
            return self._scorer(request.model or self._default).is_slow
        if not self._slow_arms or request.arm:
            return request.arm in self._slow_arms
        return not request.user_id or self.experiment.arm_of(request.user_id).name in self._slow_arms

    def warm_up(self) -> None:
        """Load or compile all that a request can reach, and open the log."""
        for scorer in self.models.values():
            scorer.warm_up()
        config = self._config
        if config.weights or config.experiment or config.objectives.fields_to_read:
            self._blender.warm_up()
        if any(arm.teams for arm in self._arms.values()):
            team_draft(np.arange(1), np.arange(1), 0)
        if self.experiment:
            self.experiment.start()

    def close(self) -> None:
        """Finish what is still to be written."""
        if self.experiment:
            self.experiment.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _scorer(self, name: str) -> Scorer:
        if (scorer := self._scorers.get(name)) is None:
            raise UnknownModelError(f'No model is named "{name[:100]}". {suggest(name[:100], self._scorers)}')
        return scorer


def _follower(config: Config) -> UbiFollower | None:
    if not (index := config.log.ubi_index):
        return None
    from rerank_server.core.cluster import Connection  # which takes a while to import

    cluster = Connection(
        config.require("opensearch").model_copy(update={"index": index}), config.path, timeout_s=10
    )
    return UbiFollower(cluster.call, index, config.log.ubi_poll_every)
