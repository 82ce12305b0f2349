"""Scores a request with a model that was trained on features."""

import numpy as np

from rerank_server.core.errors import FeatureMismatchError
from rerank_server.core.features.missing import MissingWatch
from rerank_server.core.model import Model
from rerank_server.core.request import FieldValues, RankRequest
from rerank_server.scoring.scorer import Scores, absence_notes


class LearnedScorer:
    def __init__(self, model: Model) -> None:
        self.model, self.version, self.heads = model, model.version, model.heads
        self._matchers = model.features.matchers
        self.is_slow = bool(self._matchers)
        self._major = str(model.facts.get("opensearch_version") or "").partition(".")[0]
        trained = model.facts.get("missing_shares", ())
        self.missing = (
            MissingWatch(model.feature_names, trained) if len(trained) == len(model.feature_names) else None
        )

    def score(self, request: RankRequest) -> Scores:
        model = self.model
        for major in request.opensearch_majors if self._major else ():
            if str(major) != self._major:
                raise FeatureMismatchError(
                    f"The model was trained on OpenSearch {self._major}, and the cluster has nodes of "
                    f"{major}, whose scores differ. Train it again once all nodes have one major version."
                )
        features = model.features.compute(request, categorical=model.categorical)
        if self.missing:
            self.missing.observe(features)
        explanation = model.explain(features) if request.explain else None
        notes = self._notes(request) if self._matchers and len(features) else ()
        if not self.heads:
            return Scores(model.score(features), explanation=explanation, notes=notes)
        by_head = np.ascontiguousarray(model.score_heads(features).T)
        return Scores(by_head[0], dict(zip(self.heads, by_head, strict=True)), explanation, notes)

    def _notes(self, request: RankRequest) -> tuple[str, ...]:
        if request.matrix.shape[1] and not request.columns:  # every feature came ready-made
            return ()
        computed = [each for name, each in self._matchers.items() if name not in request.columns]
        return absence_notes(path for matcher in computed for path in matcher.absent_fields(request))

    def warm_up(self) -> None:
        features, two = self.model.features, np.full(1, 2, np.int32)  # a single value would skip a kernel
        fields = {
            key: FieldValues(two, ["a", "b"] if key[1] == "text" else np.ones(2)) for key in features.fields
        }
        for matcher in self._matchers.values():
            if path := matcher.settings.vector_field:
                fields[path, "number"] = FieldValues(np.zeros(1, np.int32), np.zeros(0))
        undefined = [name for name, definition in features.definitions.items() if not definition]
        columns = (*features.queries, *undefined)
        matrix, scores = np.ones((1, len(columns)), np.float32), np.ones(1, np.float32)
        self.score(
            RankRequest(
                query="a", ids=["1"], time_ms=0, matrix=matrix, columns=columns, fields=fields,
                first_stage_scores=scores, explain=True,
            )
        )  # fmt: skip
