"""Orders one search's candidates. The server, the evaluation and in-process callers all come here."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from rerank_server.config import Config, load_config
from rerank_server.core.documents import build_request
from rerank_server.core.errors import UnknownModelError, suggest
from rerank_server.core.request import Ranking, RankRequest
from rerank_server.scoring.first_stage import FIRST_STAGE, FirstStageScorer
from rerank_server.scoring.scorer import Scorer
from rerank_server.scoring.sources import AnyModel, as_scorer

DEFAULT_ARM = "default"


class Reranker:
    """Safe to share between threads.

    Args:
        models: A model, its path, or several models by name. The first answers requests that name none.
    """

    def __init__(self, models: AnyModel | Mapping[str, AnyModel]) -> None:
        if not isinstance(models, Mapping):
            models = {
                Path(models).resolve().name if isinstance(models, str | os.PathLike) else "model": models
            }
        self.models = {name: as_scorer(each) for name, each in models.items()}
        self._scorers: dict[str, Scorer] = {**self.models, FIRST_STAGE: FirstStageScorer()}
        self._default = next(iter(self._scorers))

    @classmethod
    def from_config(cls, config: Config | str | os.PathLike[str]) -> Self:
        return cls((config if isinstance(config, Config) else load_config(config)).load_scorers())

    def rerank(
        self, query: str, documents: Sequence[Mapping[str, Any]] | None = None, **options: Any
    ) -> Ranking:
        """Order documents, each a dict of its fields, its `id` and the first stage's `score`.

        The options are `features`, `context`, `time_ms`, `user_id`, `query_id`, `model` and `explain`.
        """
        return self.rank(build_request(query, documents, **options))

    def rank(self, request: RankRequest) -> Ranking:
        name = request.model or self._default
        scores = (scorer := self._scorer(name)).score(request)
        order = (-scores.values).argsort(kind="stable")
        return Ranking(
            order=order,
            scores=scores.values[order],
            candidate_ids=request.ids,
            query_id=request.query_id or os.urandom(16).hex(),
            arm=DEFAULT_ARM,
            model=name,
            model_version=scorer.version,
            explanation=scores.explanation,
            notes=scores.notes,
        )

    def is_slow(self, request: RankRequest) -> bool:
        """Whether the model that would answer takes milliseconds."""
        return self._scorer(request.model or self._default).is_slow

    def warm_up(self) -> None:
        """Load or compile all that a request can reach."""
        for scorer in self.models.values():
            scorer.warm_up()

    def close(self) -> None:
        """Finish what is still to be written."""

    def _scorer(self, name: str) -> Scorer:
        if (scorer := self._scorers.get(name)) is None:
            raise UnknownModelError(f'No model is named "{name[:100]}". {suggest(name[:100], self._scorers)}')
        return scorer
