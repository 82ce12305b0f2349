"""The training methods by name. Each one's code is imported when it is used."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib import import_module
from typing import Any

from rerank_server.core.errors import RerankError, suggest
from rerank_server.core.model import Model
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.extras import require
from rerank_trainer.fitting import RunOptions
from rerank_trainer.settings import LearnerParams

# Where each method's settings and training function are, and whether it needs torch.
_METHODS = {
    "lambdamart": ("lambdamart.params.Params", "lambdamart.training.train_lambdamart", False),
    "neural": ("neural.params.NeuralParams", "neural.training.train_network", True),
    "multitask": ("neural.params.MultiTaskParams", "neural.training.train_network", True),
    "hybrid": ("hybrid.HybridParams", "hybrid.train_hybrid", True),
    "rankboost": ("rankboost.RankBoostParams", "rankboost.train_rankboost", False),
}


def params_class(method: str) -> type[LearnerParams]:
    if method not in _METHODS:
        raise RerankError(f'No method is named "{method}". {suggest(method, _METHODS)}')
    settings, _, needs_torch = _METHODS[method]
    if needs_torch:
        require("neural")
    return _imported(settings)


def train_model(
    train: RankingDataset,
    valid: RankingDataset | None,
    params: LearnerParams,
    options: RunOptions | None = None,
) -> Model:
    """Train by the method that `params` belongs to."""
    _, function, needs_torch = _METHODS[params.method]
    if needs_torch:
        require("neural")
    return _imported(function)(train, valid, params, options)


def train_each(
    folds: Iterable[tuple[RankingDataset, RankingDataset | None]], params: LearnerParams, options: RunOptions
) -> Iterator[Model]:
    """Train on each pair of training and validation queries. With workers, each trains models of its own."""
    if (workers := options.workers) is None:
        return (train_model(train, valid, params, options) for train, valid in folds)
    alone = replace(options, workers=None, n_jobs=workers.n_threads)
    return workers.starmap(train_model, ((train, valid, params, alone) for train, valid in folds))


def _imported(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"rerank_trainer.{module}"), name)
