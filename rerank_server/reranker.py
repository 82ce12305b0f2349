"""Orders one search's candidates. The server, the evaluation and in-process callers all come here."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rerank_server.config import FIRST_STAGE, load_config
from rerank_server.core.documents import build_request
from rerank_server.core.errors import RerankError, UnknownModelError, suggest
from rerank_server.core.model import Model
from rerank_server.core.model_store import load_model
from rerank_server.core.request import FieldValues, Ranking, RankRequest

DEFAULT_ARM = "default"

ModelOrPath = Model | str | os.PathLike[str]


class Reranker:
    """Safe to share between threads.

    Args:
        models: A model, its path, or several models by name. The first answers requests that name none.
    """

    def __init__(self, models: ModelOrPath | Mapping[str, ModelOrPath]) -> None:
        if not isinstance(models, Mapping):
            models = {"model" if isinstance(models, Model) else Path(models).resolve().name: models}
        self.models = {
            name: each if isinstance(each, Model) else load_model(each) for name, each in models.items()
        }
        self._default = next(iter(self.models), FIRST_STAGE)

    @classmethod
    def from_config(cls, path: str | os.PathLike[str]) -> "Reranker":
        return cls(load_config(path).load_models())

    def rerank(
        self, query: str, documents: Sequence[Mapping[str, Any]] | None = None, **options: Any
    ) -> Ranking:
        """Order documents, each a dict of its fields, its `id` and the first stage's `score`.

        The options are `features`, `context`, `time_ms`, `user_id`, `query_id`, `model` and `explain`.
        """
        return self.rank(build_request(query, documents, **options))

    def rank(self, request: RankRequest) -> Ranking:
        name, explanation = request.model or self._default, None
        if model := self.models.get(name):
            features = model.features.compute(request, categorical=model.categorical)
            scores = model.score(features)
            explanation = model.explain(features) if request.explain else None
        elif name == FIRST_STAGE:
            scores = _first_stage_scores(request)
        else:
            raise UnknownModelError(
                f'No model is named "{name[:100]}". {suggest(name[:100], [*self.models, FIRST_STAGE])}'
            )
        order = (-scores).argsort(kind="stable")
        return Ranking(
            order=order,
            scores=scores[order],
            candidate_ids=request.ids,
            query_id=request.query_id or os.urandom(16).hex(),
            arm=DEFAULT_ARM,
            model=name,
            model_version=model.version if model else "",
            explanation=explanation,
        )

    def warm_up(self) -> None:
        """Load or compile every kernel that a request can reach."""
        for name, model in self.models.items():
            one = np.ones(1, np.int32)
            fields = {
                key: FieldValues(one, ["a"] if key[1] == "text" else np.ones(1))
                for key in model.features.fields
            }
            undefined = [
                feature for feature, definition in model.features.definitions.items() if not definition
            ]
            columns = (*model.features.queries, *undefined)
            matrix, scores = np.ones((1, len(columns)), np.float32), np.ones(1, np.float32)
            self.rank(
                RankRequest(
                    query="a", ids=["1"], time_ms=0, matrix=matrix, columns=columns, fields=fields,
                    first_stage_scores=scores, model=name, explain=True,
                )
            )  # fmt: skip


def _first_stage_scores(request: RankRequest) -> np.ndarray:
    scores = request.first_stage_scores if len(request.ids) else np.zeros(0, np.float32)
    if scores is None or not np.isfinite(scores).all():
        raise RerankError(f'The model "{FIRST_STAGE}" needs a finite `score` for each document.')
    return scores
