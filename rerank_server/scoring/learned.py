"""Scores a request with a model that was trained on features."""

import numpy as np

from rerank_server.core.model import Model
from rerank_server.core.request import FieldValues, RankRequest
from rerank_server.scoring.scorer import Scores


class LearnedScorer:
    def __init__(self, model: Model) -> None:
        self.model, self.version, self.heads, self.is_slow = model, model.version, model.heads, False

    def score(self, request: RankRequest) -> Scores:
        model = self.model
        features = model.features.compute(request, categorical=model.categorical)
        explanation = model.explain(features) if request.explain else None
        if not self.heads:
            return Scores(model.score(features), explanation=explanation)
        by_head = np.ascontiguousarray(model.score_heads(features).T)
        return Scores(by_head[0], dict(zip(self.heads, by_head, strict=True)), explanation)

    def warm_up(self) -> None:
        features, one = self.model.features, np.ones(1, np.int32)
        fields = {key: FieldValues(one, ["a"] if key[1] == "text" else np.ones(1)) for key in features.fields}
        undefined = [name for name, definition in features.definitions.items() if not definition]
        columns = (*features.queries, *undefined)
        matrix, scores = np.ones((1, len(columns)), np.float32), np.ones(1, np.float32)
        self.score(
            RankRequest(
                query="a", ids=["1"], time_ms=0, matrix=matrix, columns=columns, fields=fields,
                first_stage_scores=scores, explain=True,
            )
        )  # fmt: skip
