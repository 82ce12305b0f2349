"""A ranking model: trees, the features that they read, and facts about their training."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.request import Explanation
from rerank_server.core.tables import as_matrix
from rerank_server.core.trees.forest import CATEGORICAL, Forest
from rerank_server.core.trees.scorer import ForestScorer


class Model:
    """Safe to share between threads.

    Attributes:
        facts: JSON about where the model came from, such as its settings, metrics and OpenSearch version.
    """

    def __init__(
        self, forest: Forest, features: FeatureSet | Sequence[str], facts: Mapping[str, Any] | None = None
    ) -> None:
        self.forest = forest
        self.features = features if isinstance(features, FeatureSet) else FeatureSet(dict.fromkeys(features))
        self.facts = dict(facts or {})
        if len(self.feature_names) != forest.n_features:
            raise RerankError(
                f"it has {forest.n_features} features but {len(self.feature_names)} distinct names"
            )
        self._scorer = ForestScorer(forest)
        split_by_category = np.unique(forest.nodes["feature"][forest.nodes["flags"] & CATEGORICAL > 0])
        # An imported model may split on bare codes, which the hash of a text would never match.
        self.categorical = set(
            self.facts.get("categorical", [self.feature_names[i] for i in split_by_category if i >= 0])
        )

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self.features.names

    @cached_property
    def version(self) -> str:
        """A short hash of all that decides a score."""
        forest = self.forest
        digest = hashlib.sha256(repr((self.feature_names, forest.base, forest.rounds_to_float32)).encode())
        for array in (forest.nodes, forest.offsets, forest.categories):
            digest.update(array.tobytes())
        return digest.hexdigest()[:12]

    def score(self, X: Any) -> np.ndarray:
        """Return a float32 score per row. Higher is better, and NaN is a missing value.

        A data frame or a dict of columns is read by name, and an array in the order of `feature_names`.
        """
        return self._scorer.score(self._matrix(X))

    def explain(self, X: Any) -> Explanation:
        """Split each row's score among the features, by the splits on its path through each tree."""
        matrix = self._matrix(X)
        return Explanation(self.feature_names, matrix, *self._scorer.explain(matrix))

    def importance(self, measure: str = "gain") -> dict[str, float]:
        """Return each feature's share of all splits' "gain", "cover" or number ("splits"), largest first."""
        if measure not in ("gain", "cover", "splits"):
            raise RerankError(f'Unknown measure "{measure}". Choose from: gain, cover, splits.')
        totals = self.forest.importance(measure)
        shares = totals / (totals.sum() or 1)
        return {self.feature_names[i]: float(shares[i]) for i in np.argsort(-shares, kind="stable")}

    def _matrix(self, X: Any) -> np.ndarray:
        if not (type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind == "f"):
            X = as_matrix(X, self.feature_names, self.categorical)
        # RankLib files and dumps do not say how many features follow the last one used.
        return X[:, : self.forest.n_features] if self.facts.get("open_ended") else X

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.forest, self.features.to_json(), self.facts)


def _rebuild(forest: Forest, features: dict[str, Any], facts: dict[str, Any]) -> Model:
    return Model(forest, FeatureSet.from_json(features, "model"), facts)
