"""LambdaMART as a scikit-learn estimator."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from rerank_server.core.errors import RerankError
from rerank_server.core.model import Model
from rerank_server.core.model_store import load_model, save_model
from rerank_server.core.tables import column_names
from rerank_trainer.datasets.arrays import dataset_from_arrays
from rerank_trainer.datasets.gains import GainRule, choose_gain
from rerank_trainer.evaluation.metrics import per_query
from rerank_trainer.evaluation.offline import DEFAULT_METRIC, rank_rows
from rerank_trainer.lambdamart.params import Params
from rerank_trainer.lambdamart.training import RunOptions, train_lambdamart


class LambdaMARTRanker(BaseEstimator):
    """Boosted trees that learn to order each query's rows. docs/training.md describes every setting.

    A setting left as None takes a default, which may follow the data's size.

    Attributes:
        model_: The fitted model, as `load_model` would return it.
    """

    # With metadata routing on, scikit-learn's searches pass `qid` along without being asked.
    __metadata_request__fit: ClassVar = {"qid": True}
    __metadata_request__score: ClassVar = {"qid": True}

    def __init__(
        self,
        n_estimators: int | None = None,
        *,
        learning_rate: float | None = None,
        max_leaves: int | None = None,
        max_depth: int | None = None,
        min_samples_leaf: int | None = None,
        l2: float | None = None,
        subsample: float | None = None,
        max_features: float | None = None,
        n_thresholds: int | None = None,
        max_bins: int | None = None,
        objective: str | None = None,
        gain: GainRule | None = None,
        monotone: Mapping[str, int] | Sequence[int] | None = None,
        categorical_features: Sequence[str | int] | None = None,
        patience: int | None = None,
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self.n_estimators = n_estimators
        self.learning_rate = learning_rate
        self.max_leaves = max_leaves
        self.max_depth = max_depth
        self.min_samples_leaf = min_samples_leaf
        self.l2 = l2
        self.subsample = subsample
        self.max_features = max_features
        self.n_thresholds = n_thresholds
        self.max_bins = max_bins
        self.objective = objective
        self.gain = gain
        self.monotone = monotone
        self.categorical_features = categorical_features
        self.patience = patience
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        qid: Any = None,
        eval_set: tuple[Any, ...] | None = None,
        sample_weight: Any = None,
        init_model: "LambdaMARTRanker | Model | str | os.PathLike[str] | None" = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Learn from rows in any order. NaN is a missing value.

        Args:
            X: An array, or a pandas or Polars data frame.
            y: Each row's label; higher is better.
            qid: Each row's query.
            eval_set: (X, y, qid) and optionally weights, of other queries, to stop early on.
            sample_weight: Each row's weight. To weigh a query, give all of its rows that weight.
            init_model: A model or its path, to add trees to.
            checkpoint: A folder from which the same call resumes after an interruption.
        """
        params = Params.checked(
            **{name: value for name, value in self.get_params().items() if name in Params.model_fields}
        )
        if isinstance(init_model, LambdaMARTRanker):
            init_model = init_model._model()
        start = load_model(init_model) if isinstance(init_model, str | os.PathLike) else init_model
        categorical = [
            *(start.categorical if start else ()),
            *(() if self.categorical_features is None else self.categorical_features),
        ]
        train = dataset_from_arrays(
            X, y, qid, sample_weight, names=start.feature_names if start else (), categorical=categorical
        )
        valid = None
        if eval_set is not None:
            if isinstance(eval_set, list) and len(eval_set) == 1:
                eval_set = eval_set[0]
            if len(eval_set) not in (3, 4):
                raise RerankError("eval_set must be (X, y, qid), or (X, y, qid, sample_weight).")
            valid = dataset_from_arrays(*eval_set, names=train.feature_names, categorical=train.categorical)
        options = RunOptions(
            n_jobs=self.n_jobs and int(self.n_jobs),
            init_model=start,
            checkpoint=Path(checkpoint) if checkpoint else None,
        )
        self.model_ = train_lambdamart(train, valid, params, options)
        self.n_features_in_, self.n_estimators_ = len(train.feature_names), self.model_.forest.n_trees
        if column_names(X):
            self.feature_names_in_ = np.array(train.feature_names, dtype=object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        return self

    def predict(self, X: Any, *, qid: Any = None) -> np.ndarray:
        """Return a score per row. Trees score each row alone, so they do not need `qid`."""
        return self._model().score(X)

    def score(self, X: Any, y: Any, *, qid: Any = None) -> float:
        """Return NDCG@10, over the queries that have a relevant row."""
        model = self._model()
        dataset = dataset_from_arrays(
            X, y, qid, names=model.feature_names, categorical=list(model.categorical)
        )
        ranked = rank_rows(dataset, model.score(dataset.features), choose_gain(dataset.labels, self.gain))
        return float(np.nanmean(per_query(DEFAULT_METRIC, ranked)))

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's share of the gain of all splits."""
        shares = self._model().importance("gain")
        return np.array([shares[name] for name in self.model_.feature_names])

    def save(self, folder: str | os.PathLike[str]) -> None:
        save_model(self._model(), folder)

    def _model(self) -> Model:
        check_is_fitted(self)
        return self.model_
