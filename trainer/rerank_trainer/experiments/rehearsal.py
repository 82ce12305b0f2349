"""Runs a config's experiment on simulated users and time, with the real reranker, log and learner."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from rerank_server.config import Config
from rerank_server.core.events import read_event
from rerank_server.core.request import FieldValues, RankRequest
from rerank_server.core.settings import DAY_MS
from rerank_server.experiments.weight_model import load_weight_model
from rerank_server.objectives.freshness import is_in_milliseconds
from rerank_server.reranker import Reranker
from rerank_server.scoring.scorer import Scorer, Scores
from rerank_trainer.experiments.audience import Audience, contexts_of
from rerank_trainer.experiments.candidates import GradedSearch

MOST_UPDATES, LEAST_STEP = 300, 25


class StandIn:
    """Gives generated candidates their generated score, in place of a model that needs real features."""

    version, is_slow = "generated", False

    def __init__(self, heads: tuple[str, ...]) -> None:
        self.heads = heads

    def score(self, request: RankRequest) -> Scores:
        values = np.asarray(request.first_stage_scores)
        return Scores(values, dict.fromkeys(self.heads, values))

    def warm_up(self) -> None:
        pass


def audience_for(
    config: Config, searches: Sequence[GradedSearch], n_users: int, rng: np.random.Generator
) -> Audience:
    known: dict[str, list[str]] = {}
    for arm in config.require("experiment").arms.values():
        if arm.contextual and arm.contextual.model:
            model = load_weight_model(config.resolve(arm.contextual.model))
            for key in model.signals:
                values = (
                    token.removeprefix(f"{key}=")
                    for token in model.coefficients
                    if token.startswith(f"{key}=")
                )
                known[key] = list(filter(None, values))
    return Audience(config, searches, contexts_of(config, known), n_users, rng)


def rehearse(
    config: Config,
    models: Mapping[str, Scorer],
    audience: Audience,
    *,
    n_searches: int,
    days: float,
    end_ms: int,
    progress: Callable[[int], None] = lambda n_searches: None,
) -> None:
    """Write searches and events, spread evenly over the days before `end_ms`, to the config's log."""
    start_ms = now_ms = end_ms - round(days * DAY_MS)
    quiet = config.model_copy(update={"events": config.log.model_copy(update={"ubi_index": None})})
    step = max(n_searches // MOST_UPDATES, LEAST_STEP)
    with Reranker(models, quiet, clock=lambda: now_ms) as reranker:
        assert reranker.experiment
        reranker.experiment.start()
        for first in range(0, n_searches, step):
            events = []
            for number in range(first, min(first + step, n_searches)):
                now_ms = start_ms + (end_ms - start_ms) * (number + 1) // n_searches
                request = audience.request(visit := audience.visit())
                ranking = reranker.rank(replace(_moved(request, now_ms), query_id=f"simulated-{number}"))
                for event in map(read_event, audience.events(visit, ranking.order, ranking.query_id)):
                    event.time_ms = now_ms
                    events.append(event)
            reranker.add_events(events)
            reranker.experiment.catch_up()
            progress(min(step, n_searches - first))


def _moved(request: RankRequest, time_ms: int) -> RankRequest:
    """Return the search as at another time, with its documents as old as they were."""
    fields = dict(request.fields)
    for key, (counts, values) in request.fields.items():
        if key[1] == "date" and is_in_milliseconds(np.asarray(values)):
            fields[key] = FieldValues(counts, np.asarray(values) + (time_ms - request.time_ms))
    return replace(request, time_ms=time_ms, fields=fields)
