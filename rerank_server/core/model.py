"""A learned ranking model: what scores, the features that it reads, and facts about its training."""

import copy
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.request import Explanation
from rerank_server.core.tables import as_matrix


class Model(ABC):
    """Safe to share between threads.

    Every method takes features as a data frame or a dict of columns, read by name, or as an array in the
    order of `feature_names`. NaN is a missing value.

    Attributes:
        facts: JSON about where the model came from, such as its settings, metrics and OpenSearch version.
        heads: The tasks of a multi-task model. The first gives its score.
        attends: Whether a candidate's score depends on the others in its list.
    """

    heads: tuple[str, ...] = ()
    attends = False

    def __init__(self, features: FeatureSet | Sequence[str], facts: Mapping[str, Any] | None = None) -> None:
        self.features = features if isinstance(features, FeatureSet) else FeatureSet(dict.fromkeys(features))
        self.facts = dict(facts or {})
        self.categorical = set(self.facts.get("categorical", ()))

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self.features.names

    @property
    @abstractmethod
    def summary(self) -> str:
        """What it is, in a few words, such as "300 trees"."""

    @cached_property
    def version(self) -> str:
        """A short hash of all that decides a score."""
        features = json.dumps(list(self.features.to_json().items()), sort_keys=True, default=str).encode()
        return hashlib.sha256(b"".join([features, *self._identity()])).hexdigest()[:12]

    @abstractmethod
    def _identity(self) -> Iterable[bytes]: ...

    @abstractmethod
    def score(self, X: Any) -> np.ndarray:
        """Return a finite float32 score for each of one query's candidates. Higher is better."""

    def score_heads(self, X: Any) -> np.ndarray:
        """Return float32[n_rows, n_heads], or the score as the only column."""
        return self.score(X)[:, None]

    def score_lists(self, X: Any, offsets: np.ndarray) -> np.ndarray:
        """Return `score_heads` of many queries, where query `q` owns rows `offsets[q]:offsets[q + 1]`."""
        if not self.attends:
            return self.score_heads(X)
        return np.concatenate([self.score_heads(rows) for rows in np.split(self._matrix(X), offsets[1:-1])])

    @abstractmethod
    def explain(self, X: Any) -> Explanation:
        """Split each row's score among the features."""

    def importances(self) -> dict[str, np.ndarray]:
        """Return each feature's total by every measure that the model has, the most telling first."""
        return {"effect": np.resize(self.facts.get("effects", []), len(self.feature_names))}

    def importance(self, measure: str | None = None) -> dict[str, float]:
        """Return each feature's share, largest first. Trees measure "gain", "cover" and "splits"."""
        measures = self.importances()
        if (totals := measures.get(measure or next(iter(measures)))) is None:
            raise RerankError(f'Unknown measure "{measure}". Choose from: {", ".join(measures)}.')
        shares = totals / (totals.sum() or 1)
        return {self.feature_names[i]: float(shares[i]) for i in np.argsort(-shares, kind="stable")}

    def with_features(self, features: FeatureSet) -> Self:
        """Return the model with other definitions of the same features."""
        changed = copy.copy(self)
        changed.features = features
        vars(changed).pop("version", None)
        return changed

    def _matrix(self, X: Any) -> np.ndarray:
        if type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind == "f":
            return X
        return as_matrix(X, self.feature_names, self.categorical)

    def _check_width(self, matrix: np.ndarray) -> None:
        if matrix.shape[1] != len(self.feature_names):
            raise RerankError(
                f"The model needs a row of {len(self.feature_names)} features per candidate, "
                f"but the input has shape {matrix.shape}."
            )
