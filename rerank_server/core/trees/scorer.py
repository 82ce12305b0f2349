"""Scores and explains candidates with a forest."""

from functools import cached_property

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.jit import read_only
from rerank_server.core.trees.forest import Forest
from rerank_server.core.trees.lanes import score_in_lanes
from rerank_server.core.trees.layout import MAX_LEAVES, lay_out
from rerank_server.core.trees.ranks import search_tables
from rerank_server.core.trees.walk import add_contributions, add_walked_scores, expected_values


class ForestScorer:
    """Safe to share between threads. Its kernels serve every model, so a new one compiles nothing."""

    def __init__(self, forest: Forest) -> None:
        self.forest = forest
        fits_lanes = np.diff(forest.offsets) < 2 * MAX_LEAVES
        self._layout, thresholds = lay_out(forest, np.flatnonzero(fits_lanes))
        dtypes = [np.float32] if forest.rounds_to_float32 else [np.float32, np.float64]
        self._tables = {np.dtype(dtype): search_tables(thresholds, dtype) for dtype in dtypes}
        self._walked_roots = forest.offsets[:-1][~fits_lanes]

    def score(self, features: np.ndarray) -> np.ndarray:
        """Return a float32 score for each row of `features[n_rows, n_features]`. Missing is NaN."""
        features, forest = self._checked(features), self.forest
        scores = score_in_lanes(features, self._tables[features.dtype], *self._layout, float(forest.base))
        if len(self._walked_roots):
            exact = scores.astype(np.float64)
            add_walked_scores(features, forest.nodes, self._walked_roots, forest.categories, exact)
            return exact.astype(np.float32)
        return scores

    def explain(self, features: np.ndarray) -> tuple[np.ndarray, float]:
        """Return `contributions[n_rows, n_features]` and a base, which add up to each row's score."""
        features, forest = self._checked(features), self.forest
        contributions, roots = np.zeros(features.shape), forest.offsets[:-1]
        add_contributions(features, forest.nodes, roots, forest.categories, self._means, contributions)
        return contributions, forest.base + float(self._means[roots].sum())

    @cached_property
    def _means(self) -> np.ndarray:
        return expected_values(self.forest.nodes, self.forest.offsets)

    def _checked(self, features: np.ndarray) -> np.ndarray:
        if features.ndim != 2 or features.shape[1] != self.forest.n_features:
            raise RerankError(
                f"The model needs a row of {self.forest.n_features} features per candidate, "
                f"but the input has shape {features.shape}."
            )
        if not (features.dtype in self._tables and (flags := features.flags).c_contiguous and flags.aligned):
            with np.errstate(over="ignore"):
                features = np.array(
                    features, np.float32 if self.forest.rounds_to_float32 else np.float64, order="C"
                )
        return read_only(features)
