"""A model that is a sum of trees."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.model import Model
from rerank_server.core.request import Explanation
from rerank_server.core.trees.forest import CATEGORICAL, Forest
from rerank_server.core.trees.scorer import ForestScorer


class TreeModel(Model):
    def __init__(
        self, forest: Forest, features: FeatureSet | Sequence[str], facts: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(features, facts)
        if len(self.feature_names) != forest.n_features:
            raise RerankError(
                f"it has {forest.n_features} features but {len(self.feature_names)} distinct names"
            )
        self.forest, self._scorer = forest, ForestScorer(forest)
        # An imported model that splits on bare codes lists none: the hash of a text would never match them.
        if "categorical" not in self.facts:
            by_category = np.unique(forest.nodes["feature"][forest.nodes["flags"] & CATEGORICAL > 0])
            self.categorical = {self.feature_names[i] for i in by_category if i >= 0}

    @property
    def summary(self) -> str:
        return f"{self.forest.n_trees:,} trees"

    def _identity(self) -> Iterable[bytes]:
        forest = self.forest
        yield repr((forest.base, forest.rounds_to_float32)).encode()
        yield from (array.tobytes() for array in (forest.nodes, forest.offsets, forest.categories))

    def score(self, X: Any) -> np.ndarray:
        return self._scorer.score(self._matrix(X))

    def explain(self, X: Any) -> Explanation:
        """Split each row's score among the features, by the splits on its path through each tree."""
        matrix = self._matrix(X)
        return Explanation(self.feature_names, matrix, *self._scorer.explain(matrix))

    def importances(self) -> dict[str, np.ndarray]:
        return {measure: self.forest.importance(measure) for measure in ("gain", "cover", "splits")}

    def _matrix(self, X: Any) -> np.ndarray:
        # RankLib files and dumps do not say how many features follow the last one used.
        matrix = super()._matrix(X)
        return matrix[:, : self.forest.n_features] if self.facts.get("open_ended") else matrix

    def __reduce__(self) -> tuple[Any, ...]:
        return TreeModel, (self.forest, self.features, self.facts)
