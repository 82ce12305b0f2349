"""The engine's own scores, as a model to compare with."""

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.request import RankRequest
from rerank_server.scoring.scorer import Scores

FIRST_STAGE = "first_stage"


class FirstStageScorer:
    version, heads, is_slow = "", (), False

    def score(self, request: RankRequest) -> Scores:
        scores = request.first_stage_scores if len(request.ids) else np.zeros(0, np.float32)
        if scores is None or not np.isfinite(scores).all():
            raise RerankError(f'The model "{FIRST_STAGE}" needs a finite `score` for each document.')
        return Scores(scores)

    def warm_up(self) -> None:
        pass
