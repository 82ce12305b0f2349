"""One query's hits as the first stage, each model and each arm order them."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rerank_server.client import Client, NoAnswerError
from rerank_server.config import Config
from rerank_server.core.errors import RerankError
from rerank_server.core.request import Ranking, RankRequest
from rerank_server.reranker import Reranker
from rerank_server.scoring.first_stage import FIRST_STAGE
from rerank_server.search.searcher import Searcher, read_params
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.searches import JudgedQuery, first_stage_search
from rerank_trainer.datasets.splits import fold_query
from rerank_trainer.reports.titles import fetch_titles

N_REASONS, YOUR_WEIGHTS = 3, "your weights"
Grades = Mapping[str, Mapping[str, float]]


class Comparer:
    """Models run here. Arms are asked of the running server, which alone knows what a bandit has learned.

    Args:
        grades: By folded query and document.
    """

    def __init__(self, config: Config, reranker: Reranker, server: Client | None, grades: Grades) -> None:
        self.config, self._local, self._server, self._grades = config, reranker, server, grades
        self._cluster, self._searcher = Cluster(config), Searcher(config, reranker)
        self._model = next(iter(reranker.models), FIRST_STAGE)
        heads = reranker.models[self._model].heads if reranker.models else ()
        self.objectives = list(dict.fromkeys([*config.objectives.names, *heads[1:]]))

    def compare(
        self,
        query: str,
        context: Mapping[str, str],
        weights: Mapping[str, float] | None = None,
        size: int = 10,
    ) -> dict[str, Any]:
        about = read_params({"query": query, "context": context}, explain=True)
        search = first_stage_search(
            self.config, JudgedQuery("", query, {}, about.time_ms, dict(context)), pipeline=None
        )
        (reply,) = self._cluster.search_each(
            [search], keep=["hits.hits._index", "hits.hits._id", "hits.hits._score"]
        )
        request, notes = self._searcher.request_for(reply.get("hits", {}).get("hits", []), about), list[str]()
        rankings = {FIRST_STAGE: self._local.rank(replace(request, model=FIRST_STAGE))}
        if self.config.experiment:
            rankings |= {
                arm: self._rank_arm(replace(request, arm=arm), notes) for arm in self.config.experiment.arms
            }
        else:
            rankings |= {name: self._local.rank(replace(request, model=name)) for name in self._local.models}
            rankings |= {"weights": self._local.rank(request)} if self.config.weights else {}
        if weights:
            rankings[YOUR_WEIGHTS] = self._local.rank(replace(request, model=self._model, weights=weights))
        titles = fetch_titles(
            self.config, list({doc for each in rankings.values() for doc in each.ids[:size]})
        )
        grades = self._grades.get(fold_query(query), {})
        columns = [_column(name, ranking, size, titles, grades) for name, ranking in rankings.items()]
        notes += [note for ranking in rankings.values() for note in ranking.notes]
        return {
            "query": query,
            "n_candidates": len(request.ids),
            "columns": columns,
            "notes": list(dict.fromkeys(notes)),
        }

    def _rank_arm(self, request: RankRequest, notes: list[str]) -> Ranking:
        if self._server and not notes:
            try:
                return self._server.rank(request)
            except NoAnswerError:
                notes.append(
                    "The server did not answer, so the arms ran here, and a bandit has learned nothing."
                )
            except RerankError as error:
                notes.append(f"The server has another config, so the arms ran here. {error}")
        return self._local.rank(request)


@contextmanager
def comparing(config: Config, server: Client | None, grades: Grades) -> Iterator[Comparer]:
    """The arms get a log of their own: an edited config must not start a phase in the real one."""
    with ExitStack() as stack:
        own = config
        if config.experiment or config.events:
            store = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "events.db"
            own = config.model_copy(
                update={"events": config.log.model_copy(update={"store": store, "ubi_index": None})}
            )
        yield Comparer(config, stack.enter_context(Reranker.from_config(own)), server, grades)


def _column(
    name: str, ranking: Ranking, size: int, titles: Mapping[str, str], grades: Mapping[str, float]
) -> dict[str, Any]:
    ids, reasons = ranking.candidate_ids, _reasons(ranking, size)
    hits = [
        {
            "id": ids[at],
            "title": titles.get(ids[at], ids[at]),
            "score": float(ranking.scores[rank]),
            "move": at - rank,
            "grade": grades.get(ids[at]),
            "reasons": reasons[rank] if reasons else [],
        }
        for rank, at in enumerate(ranking.order[:size].tolist())
    ]
    return {"name": name, "model": ranking.model, "weights": dict(ranking.weights), "hits": hits}


def _reasons(ranking: Ranking, size: int) -> list[list[dict[str, Any]]]:
    """Return what most sets each top hit apart from the window's mean: objectives, or else features."""
    if not (found := ranking.parts or ranking.explanation) or not len(ranking.order):
        return []
    effects = found.contributions - found.contributions.mean(axis=0)
    return [
        [
            {
                "name": found.features[column],
                "value": float(value) if np.isfinite(value := found.values[at, column]) else None,
                "effect": float(effects[at, column]),
            }
            for column in np.argsort(-np.abs(effects[at]), kind="stable")[:N_REASONS]
            if abs(effects[at, column]) > 1e-6
        ]
        for at in ranking.order[:size]
    ]
