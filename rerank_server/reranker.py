"""Picks a search's model and weights. The server, the evaluation and in-process callers all come here."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from rerank_server.config import Config, load_config
from rerank_server.core.documents import build_request
from rerank_server.core.errors import RerankError, located, suggest
from rerank_server.core.events import Event, Fallback, read_events
from rerank_server.core.phrases import QueryTypes
from rerank_server.core.request import Ranking, RankRequest
from rerank_server.core.weights import check_weights
from rerank_server.experiments.arms import Arm, build_arms
from rerank_server.experiments.design import describe_design
from rerank_server.experiments.experiment import Experiment
from rerank_server.experiments.interleaving import team_draft
from rerank_server.experiments.settings import ArmConfig
from rerank_server.experiments.signals import Signals
from rerank_server.experiments.ubi_follower import UbiFollower
from rerank_server.objectives.blend import Blender
from rerank_server.ordering import Orderer, Recipe
from rerank_server.scoring.first_stage import FIRST_STAGE, FirstStageScorer
from rerank_server.scoring.scorer import Scorer
from rerank_server.scoring.sources import AnyModel, as_scorer

DEFAULT_ARM = "default"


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
        self.versions = {name: scorer.version for name, scorer in self.models.items()}
        scorers: dict[str, Scorer] = {**self.models, FIRST_STAGE: FirstStageScorer()}
        self._config = config = config or Config()
        self._default = Recipe(next(iter(scorers)), config.weights or {})
        query_types = QueryTypes(config.query_types)
        self._blender = Blender(config.objectives, query_types)
        self._orderer = Orderer(scorers, self._blender)
        self._arms = self._checked_arms(query_types)
        self._slow_arms = {
            name
            for name, arm in self._arms.items()
            if any(scorers[each.model].is_slow for each in arm.teams or [arm])
        }
        self.experiment: Experiment | None = None
        if config.experiment or config.events:
            sections = {"objectives": config.objectives, "query_types": [*config.query_types.items()]}
            versions = {name: scorer.version for name, scorer in scorers.items()}
            design = config.experiment and describe_design(config.experiment, self._arms, versions, sections)
            self.experiment = Experiment(
                config.experiment,
                self._arms,
                design or {},
                config.log,
                config.open_store,
                _follower(config),
                clock,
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
            arms = build_arms(written, self._default.model, config.objectives.names, signals, config.resolve)
        for name, arm in arms.items():
            where = f"{config.path}, " + (f"experiment.arms.{name}." if experiment else "")
            predicted = [("contextual.model", choice.weights) for choice in arm.policy.choices]
            for key, weights in [*written[name].written_weights(), *predicted]:
                self._orderer.check(Recipe(arm.model, weights), where + key)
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
        recipe, query_id = self._overridden(request, self._default), request.query_id or os.urandom(16).hex()
        return self._orderer.ranking(
            request, recipe, self._orderer.order(request, recipe, {}), query_id, DEFAULT_ARM
        )

    def _rank_in_experiment(self, request: RankRequest, experiment: Experiment) -> Ranking:
        visit, orderer = experiment.admit(request), self._orderer
        arm, recipe, teams = visit.arm.name, Recipe(visit.arm.model, visit.choice.weights), visit.arm.teams
        if visit.impression.left_out:
            if not request.arm:
                arm, recipe = DEFAULT_ARM, self._default
            if not request.arm or request.model or request.weights:
                recipe, teams = self._overridden(request, recipe), ()
        try:
            likeness = self._blender.likeness(request)
            if teams:
                recipes = [Recipe(team.model, team.policy.choose(request, 0, 0)[0].weights) for team in teams]
                ordered = orderer.interleave(request, recipes, visit.coins, visit.kept, likeness)
            else:
                ordered = orderer.order(request, recipe, visit.kept, likeness)
        except Exception:
            experiment.record_failure(visit, request)
            raise
        ranking = orderer.ranking(request, recipe, ordered, visit.impression.query_id, arm)
        if teams:
            models = dict.fromkeys(team.model for team in teams)
            ranking.model = "+".join(models)
            ranking.model_version = "+".join(orderer.scorer(name).version for name in models)
        ild = likeness.intra_list_distance(ordered.order[visit.page]) if likeness else None
        experiment.record(visit, ranking, ordered.teams, ild)
        return ranking

    def _overridden(self, request: RankRequest, recipe: Recipe) -> Recipe:
        """A model that is asked for by name gives its own order, unless weights are asked for too."""
        if request.model:
            recipe = Recipe(request.model, {})
        if request.weights:
            self._orderer.check(Recipe(recipe.model, request.weights), "weights")
            recipe = Recipe(recipe.model, check_weights(request.weights))
        return recipe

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
            return self._orderer.scorer(request.model or self._default.model).is_slow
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


def _follower(config: Config) -> UbiFollower | None:
    if not (index := config.log.ubi_index):
        return None
    from rerank_server.core.cluster import Connection  # which takes a while to import

    cluster = Connection(
        config.require("opensearch").model_copy(update={"index": index}), config.site, timeout_s=10
    )
    return UbiFollower(cluster.call, index, config.log.ubi_poll_every)
