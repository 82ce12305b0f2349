"""The scikit-learn estimators. docs/training.md and docs/neural.md describe every setting."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.model import Model
from rerank_server.core.tables import column_names
from rerank_trainer.datasets.gains import GainRule
from rerank_trainer.estimator import Ranker
from rerank_trainer.learners import params_class
from rerank_trainer.settings import LearnerParams
from rerank_trainer.tradeoffs.settings import RELEVANCE


class LambdaMARTRanker(Ranker):
    """Boosted trees that learn to order each query's rows."""

    _method = "lambdamart"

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
        monotone: Mapping[str, int] | Sequence[int] | None = None,
        patience: int | None = None,
        tradeoff: Mapping[str, Any] | str | None = None,
        gain: GainRule | None = None,
        categorical_features: Sequence[str | int] | None = None,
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
        self.monotone = monotone
        self.patience = patience
        self.tradeoff = tradeoff
        self.gain = gain
        self.categorical_features = categorical_features
        self.n_jobs = n_jobs
        self.random_state = random_state

    @property
    def n_estimators_(self) -> int:
        return self._model().forest.n_trees  # type: ignore[attr-defined]


class RankBoostRanker(Ranker):
    """Boosted stumps, which add up to one step function per feature."""

    _method = "rankboost"

    def __init__(
        self,
        n_estimators: int | None = None,
        *,
        learning_rate: float | None = None,
        max_bins: int | None = None,
        objective: str | None = None,
        gain: GainRule | None = None,
        categorical_features: Sequence[str | int] | None = None,
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self.n_estimators = n_estimators
        self.learning_rate = learning_rate
        self.max_bins = max_bins
        self.objective = objective
        self.gain = gain
        self.categorical_features = categorical_features
        self.n_jobs = n_jobs
        self.random_state = random_state


class NeuralRanker(Ranker):
    """A network under a ranking loss. With `hidden=()` it is linear."""

    _method = "neural"

    def __init__(
        self,
        loss: str = "lambdarank",
        *,
        hidden: Sequence[int] | None = None,
        attention: bool | None = None,
        input_transform: str | None = None,
        noise: float | None = None,
        weight_decay: float | None = None,
        learning_rate: float | None = None,
        max_grad_norm: float | None = None,
        batch_queries: int | None = None,
        epochs: int | None = None,
        patience: int | None = None,
        objective: str | None = None,
        top_k: int | None = None,
        pointwise_weight: float | None = None,
        device: str | None = None,
        tradeoff: Mapping[str, Any] | str | None = None,
        gain: GainRule | None = None,
        categorical_features: Sequence[str | int] | None = None,
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self.loss = loss
        self.hidden = hidden
        self.attention = attention
        self.input_transform = input_transform
        self.noise = noise
        self.weight_decay = weight_decay
        self.learning_rate = learning_rate
        self.max_grad_norm = max_grad_norm
        self.batch_queries = batch_queries
        self.epochs = epochs
        self.patience = patience
        self.objective = objective
        self.top_k = top_k
        self.pointwise_weight = pointwise_weight
        self.device = device
        self.tradeoff = tradeoff
        self.gain = gain
        self.categorical_features = categorical_features
        self.n_jobs = n_jobs
        self.random_state = random_state


class MultiTaskRanker(Ranker):
    """A shared network with a head for each column of `y`, in which NaN is an unknown label."""

    _method = "multitask"

    def __init__(
        self,
        tasks: Sequence[str] | None = None,
        *,
        task_weights: Mapping[str, float] | str | None = None,
        loss: str | None = None,
        hidden: Sequence[int] | None = None,
        attention: bool | None = None,
        input_transform: str | None = None,
        noise: float | None = None,
        weight_decay: float | None = None,
        learning_rate: float | None = None,
        max_grad_norm: float | None = None,
        batch_queries: int | None = None,
        epochs: int | None = None,
        patience: int | None = None,
        objective: str | None = None,
        top_k: int | None = None,
        pointwise_weight: float | None = None,
        device: str | None = None,
        gain: GainRule | None = None,
        categorical_features: Sequence[str | int] | None = None,
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self.tasks = tasks
        self.task_weights = task_weights
        self.loss = loss
        self.hidden = hidden
        self.attention = attention
        self.input_transform = input_transform
        self.noise = noise
        self.weight_decay = weight_decay
        self.learning_rate = learning_rate
        self.max_grad_norm = max_grad_norm
        self.batch_queries = batch_queries
        self.epochs = epochs
        self.patience = patience
        self.objective = objective
        self.top_k = top_k
        self.pointwise_weight = pointwise_weight
        self.device = device
        self.gain = gain
        self.categorical_features = categorical_features
        self.n_jobs = n_jobs
        self.random_state = random_state

    def predict_tasks(self, X: Any, *, qid: Any = None) -> dict[str, np.ndarray]:
        """Return each head's scores. `predict` gives the first head's."""
        return dict(zip(self._model().heads, self._by_head(X, qid).T, strict=True))

    def _params(self, y: Any, start: Model | None) -> LearnerParams:
        names = (start.heads if start else ()) or column_names(y)
        if not names:
            names = (RELEVANCE, *(f"task{n + 1}" for n in range(1, np.shape(y)[1] if np.ndim(y) == 2 else 0)))
        tasks = list(names) if self.tasks is None else self.tasks
        return params_class(self._method).checked(**self._settings() | {"tasks": tasks})


class HybridRanker(Ranker):
    """A blend of `trees` and `network`, which lend it their settings."""

    _method = "hybrid"

    def __init__(
        self,
        trees: LambdaMARTRanker | None = None,
        network: NeuralRanker | None = None,
        *,
        categorical_features: Sequence[str | int] | None = None,
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self.trees = trees
        self.network = network
        self.categorical_features = categorical_features
        self.n_jobs = n_jobs
        self.random_state = random_state

    def _settings(self) -> dict[str, Any]:
        trees, network = (
            (self.trees or LambdaMARTRanker())._settings(),
            (self.network or NeuralRanker())._settings(),
        )
        if any(
            parent is not None and parent.categorical_features is not None
            for parent in (self.trees, self.network)
        ):
            raise RerankError("Give `categorical_features` to the hybrid itself, and not to its parts.")
        network["network_learning_rate"] = network.pop("learning_rate")
        for name in ("patience", "objective", "gain"):
            if network.pop(name) not in (None, trees[name]):
                raise RerankError(
                    f"A hybrid takes `{name}` from its trees. Set it there, and not on the network."
                )
        given = {name: value for name, value in [*network.items(), *trees.items()] if value is not None}
        return given | {"random_state": self.random_state}
