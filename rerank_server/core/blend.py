"""A model that is a weighted sum of others on the same features."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.model import Model
from rerank_server.core.request import Explanation

_LARGEST = 1e37


class BlendModel(Model):
    def __init__(
        self,
        parts: Sequence[tuple[float, Model]],
        features: FeatureSet | Sequence[str],
        facts: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(features, facts)
        self.parts, self.attends = list(parts), any(part.attends for _, part in parts)

    @property
    def summary(self) -> str:
        return f"a blend of {' and '.join(part.summary for _, part in self.parts)}"

    def _identity(self) -> Iterable[bytes]:
        return (each for weight, part in self.parts for each in (repr(weight).encode(), *part._identity()))

    def score(self, X: Any) -> np.ndarray:
        matrix = self._matrix(X)
        total = np.add.reduce([np.float64(weight) * part.score(matrix) for weight, part in self.parts])
        return np.maximum(np.minimum(total, _LARGEST), -_LARGEST).astype(np.float32)

    def explain(self, X: Any) -> Explanation:
        matrix = self._matrix(X)
        explained = [(weight, part.explain(matrix)) for weight, part in self.parts]
        contributions = np.add.reduce([weight * each.contributions for weight, each in explained])
        base = sum(weight * each.base for weight, each in explained)
        return Explanation(self.feature_names, matrix, contributions, base)
