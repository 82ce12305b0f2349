"""What all of the scikit-learn estimators share."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from rerank_server.core.errors import RerankError
from rerank_server.core.model import Model
from rerank_server.core.model_store import load_model, save_model
from rerank_server.core.tables import as_matrix, column_names
from rerank_trainer.datasets.arrays import dataset_from_arrays
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.evaluation.judge import Judge
from rerank_trainer.evaluation.offline import DEFAULT_METRIC, gain_of
from rerank_trainer.fitting import RunOptions
from rerank_trainer.learners import params_class, train_model
from rerank_trainer.settings import LearnerParams
from rerank_trainer.tradeoffs.labels import gains_named
from rerank_trainer.tradeoffs.settings import RELEVANCE


class Ranker(BaseEstimator):
    """A setting left as None takes a default, which may follow the data's size.

    Attributes:
        model_: The fitted model, as `load_model` would return it.
    """

    # With metadata routing on, scikit-learn's searches pass `qid` along without being asked.
    __metadata_request__fit: ClassVar = {"qid": True}
    __metadata_request__predict: ClassVar = {"qid": True}
    __metadata_request__score: ClassVar = {"qid": True}

    _method: ClassVar[str]
    categorical_features: Sequence[str | int] | None
    n_jobs: int | None

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        qid: Any = None,
        eval_set: tuple[Any, ...] | None = None,
        sample_weight: Any = None,
        init_model: "Ranker | Model | str | os.PathLike[str] | None" = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Learn from rows in any order. NaN is a missing value.

        Args:
            X: An array, or a pandas or Polars data frame.
            y: Each row's label; higher is better. For several tasks or objectives, a column for each.
            qid: Each row's query.
            eval_set: (X, y, qid) and optionally weights, of other queries, to stop early on.
            sample_weight: Each row's weight. To weigh a query, give all of its rows that weight.
            init_model: A model or its path, to add trees to or to fine-tune.
            checkpoint: A folder from which the same call resumes after an interruption.
        """
        if isinstance(init_model, Ranker):
            init_model = init_model._model()
        start = load_model(init_model) if isinstance(init_model, str | os.PathLike) else init_model
        params = self._params(y, start)
        declared = () if self.categorical_features is None else self.categorical_features
        train = dataset_from_arrays(
            X, y, qid, sample_weight, names=start.feature_names if start else (),
            categorical=[*(start.categorical if start else ()), *declared], label_names=params.label_names,
        )  # fmt: skip
        valid = None
        if eval_set is not None:
            if isinstance(eval_set, list) and len(eval_set) == 1:
                eval_set = eval_set[0]
            if len(eval_set) not in (3, 4):
                raise RerankError("eval_set must be (X, y, qid), or (X, y, qid, sample_weight).")
            valid = dataset_from_arrays(
                *eval_set,
                names=train.feature_names,
                categorical=train.categorical,
                label_names=params.label_names,
            )
        options = RunOptions(
            n_jobs=self.n_jobs and int(self.n_jobs),
            init_model=start,
            checkpoint=Path(checkpoint) if checkpoint else None,
        )
        self.model_ = train_model(train, valid, params, options)
        self.n_features_in_, self._label_names = len(train.feature_names), params.label_names
        if column_names(X):
            self.feature_names_in_ = np.array(train.feature_names, dtype=object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        return self

    def predict(self, X: Any, *, qid: Any = None) -> np.ndarray:
        """Return a score per row. Only a model that looks across a list needs `qid`."""
        return np.ascontiguousarray(self._by_head(X, qid)[:, 0])

    def score(self, X: Any, y: Any, *, qid: Any = None) -> float:
        """Return NDCG@10 over the queries that have a relevant row; of several tasks, the first's."""
        model = self._model()
        dataset = dataset_from_arrays(
            X,
            y,
            qid,
            names=model.feature_names,
            categorical=list(model.categorical),
            label_names=self._label_names,
        )
        name = next((name for name in self._label_names if name in dataset.further_labels), RELEVANCE)
        judge = Judge(
            dataset, gains_named([dataset], name, gain_of(model, dataset.labels))[0], DEFAULT_METRIC
        )
        return judge(model.score_lists(dataset.features, dataset.offsets)[:, 0])

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's share: of the gain of all splits, or for a network of the effect on scores."""
        shares = self._model().importance()
        return np.array([shares[name] for name in self.model_.feature_names])

    def save(self, folder: str | os.PathLike[str]) -> None:
        save_model(self._model(), folder)

    def _params(self, y: Any, start: Model | None) -> LearnerParams:
        return params_class(self._method).checked(**self._settings())

    def _settings(self) -> dict[str, Any]:
        settings = self.get_params(deep=False).items()
        return {name: value for name, value in settings if name not in ("categorical_features", "n_jobs")}

    def _by_head(self, X: Any, qid: Any) -> np.ndarray:
        if not (model := self._model()).attends:
            return model.score_heads(X)
        if qid is None:
            raise RerankError("This model looks across each query's rows. Pass `qid`.")
        n_rows = len(matrix := as_matrix(X, model.feature_names, model.categorical))
        # Each row's label is its place in X.
        grouped: RankingDataset = dataset_from_arrays(matrix, np.arange(n_rows), qid)
        return model.score_lists(grouped.features, grouped.offsets)[grouped.labels.argsort()]

    def _model(self) -> Model:
        check_is_fitted(self)
        return self.model_
