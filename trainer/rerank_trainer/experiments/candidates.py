"""Searches to rehearse or train on: the judged queries of a cluster, or generated ones."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rerank_server.config import Config
from rerank_server.core.request import FieldKind, FieldValues, RankRequest
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.documents import log_requests
from rerank_trainer.cluster.pipeline import logging_pipeline
from rerank_trainer.cluster.searches import JudgedQuery, first_stage_search

_BATCH, _N_CATEGORIES, _N_AXES = 25, 6, 8


class GradedSearch(NamedTuple):
    """`grades` runs parallel to the request's candidates, and an unjudged one has 0."""

    request: RankRequest
    grades: np.ndarray


def fetch_searches(config: Config, queries: Sequence[JudgedQuery]) -> Iterator[GradedSearch]:
    """Yield the request that the pipeline would send for each query that has hits. No server is needed."""
    fields = [read for _, read in config.fields_to_read]
    cluster, pipeline = Cluster(config), logging_pipeline(config.feature_set, config.pipeline.window, fields)
    for first in range(0, len(queries), _BATCH):
        batch = queries[first : first + _BATCH]
        searches = [first_stage_search(config, each, pipeline=pipeline) for each in batch]
        for query, request in zip(batch, log_requests(cluster, searches), strict=True):
            if request.ids:
                yield GradedSearch(
                    request, np.array([query.grades.get(doc, 0) for doc in request.ids], float)
                )


def generate_searches(
    config: Config, rng: np.random.Generator, now_ms: int, n_queries: int = 40, n_candidates: int = 40
) -> list[GradedSearch]:
    """Return candidates with every field that the objectives read. A score is a grade plus noise."""
    phrases = ["", *(each[0] for each in config.query_types.values())]
    for arm in config.experiment.arms.values() if config.experiment else ():
        phrases += [
            rule.when["query"][0]
            for rule in (arm.contextual.rules if arm.contextual else ())
            if "query" in rule.when
        ]
    searches = []
    for number in range(n_queries):
        grades = rng.random(n_candidates) ** 2
        scores = (1 + grades + rng.normal(0, 0.1, n_candidates)).astype(np.float32)
        order = np.argsort(-scores)
        request = RankRequest(
            query=f"{phrases[number % len(phrases)]} topic{number}".strip(),
            ids=[f"q{number}-d{at}" for at in range(n_candidates)],
            time_ms=now_ms,
            matrix=np.zeros((n_candidates, 0), np.float32),
            fields={
                read: _field(config, read, rng, now_ms, n_candidates)
                for _, read in config.objectives.fields_to_read
            },
            first_stage_scores=scores[order],
        )
        searches.append(GradedSearch(request, grades[order]))
    return searches


def _field(
    config: Config, read: tuple[str, FieldKind], rng: np.random.Generator, now_ms: int, n: int
) -> FieldValues:
    (path, kind), objectives, one_each = read, config.objectives, np.ones(n, np.int32)
    if kind == "date" and objectives.freshness:
        return FieldValues(
            one_each, (now_ms - rng.exponential(5 * objectives.freshness.half_life, n)).round()
        )
    # As in real results, the best ones tend to be alike.
    categories = np.minimum(rng.geometric(np.linspace(0.8, 0.2, n)), _N_CATEGORIES) - 1
    if kind == "text":
        targets = (
            objectives.fairness.targets if objectives.fairness and objectives.fairness.field == path else {}
        )
        names = [*targets, *(f"{path}{at}" for at in range(_N_CATEGORIES))]
        return FieldValues(one_each, [names[at] for at in categories])
    if objectives.diversity and objectives.diversity.embedding == path:
        vectors = np.eye(_N_AXES)[categories] + rng.normal(0, 0.1, (n, _N_AXES))
        return FieldValues(one_each * _N_AXES, vectors.ravel())
    return FieldValues(one_each, rng.random(n))
