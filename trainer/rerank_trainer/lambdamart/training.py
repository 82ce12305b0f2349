"""Trains LambdaMART on a dataset: early stopping, continued training and checkpoints."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from rerank_server.core.cpus import usable_cpus
from rerank_server.core.errors import RerankError
from rerank_server.core.model import Model
from rerank_server.core.model_store import load_trees, save_model
from rerank_server.core.trees.forest import LEAF, Forest
from rerank_server.core.trees.model import TreeModel
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.distributed.errors import WorkerError
from rerank_trainer.fitting import CHECKPOINT_SECONDS, Fit, RunOptions, forget_checkpoints
from rerank_trainer.lambdamart.booster import Grower, booster_here
from rerank_trainer.lambdamart.lesson import Lesson
from rerank_trainer.lambdamart.params import Params

if TYPE_CHECKING:
    from rerank_trainer.tradeoffs.mixer import Mixer

TREES_WITHOUT_VALIDATION, MOST_TREES = 300, 2000
_BATCH_SECONDS, _CELLS_PER_THREAD, _MOST_THREADS = 0.2, 100_000, 16


def train_lambdamart(
    train: RankingDataset,
    valid: RankingDataset | None = None,
    params: Params | None = None,
    options: RunOptions | None = None,
) -> TreeModel:
    """Stop where `valid` is best. With neither it nor `n_estimators`, a trial run finds that point first."""
    params = (params or Params()).resolved(train.n_rows, train.n_queries)
    fit = Fit.of(train, valid, params, options)
    if not isinstance(start := fit.options.init_model, TreeModel | None):
        raise RerankError(f"LambdaMART can add trees only to trees, and the first model is {start.summary}.")
    history: list[float] = []
    trial_checkpoint = None
    if params.tradeoff and params.tradeoff.at_least:
        fit = fit.with_validation(params.random_state)
    elif valid is None and params.n_estimators is None:
        n_trees, trial = (
            TREES_WITHOUT_VALIDATION,
            fit.with_validation(params.random_state, params.label_names),
        )
        if trial.valid is not None:
            forest, history = _boost(trial, params)
            n_trees, trial_checkpoint = forest.n_trees, trial.checkpoint(params)
        params = params.model_copy(update={"n_estimators": n_trees})
    forest, final_history = _boost(fit, params)
    forget_checkpoints(trial_checkpoint, fit.checkpoint(params))
    if not (forest.nodes["feature"] != LEAF).any():
        raise RerankError(
            f"No split separates good from bad documents with {params.min_samples_leaf} rows on each side. "
            "Lower min_samples_leaf, or add features that vary within a query."
        )
    facts = fit.facts(params, final_history or history, forest.n_trees)
    return TreeModel(_joined(start.forest, forest) if start else forest, fit.features, facts)


def _boost(fit: Fit, params: Params) -> tuple[Forest, list[float]]:
    """Return the new trees, up to the best one, and the validation metric after every tree grown."""
    checkpoint, names, mixer = fit.checkpoint(params), fit.features.names, _mixer(fit, params)
    resumed = load_trees(checkpoint) if checkpoint and checkpoint.exists() else None
    trees = resumed.forest.trees if resumed else []
    categories = resumed.forest.categories.tolist() if resumed else []
    history: list[float] = resumed.facts["history"] if resumed else []
    if resumed and mixer:
        mixer.multipliers[:] = resumed.facts["multipliers"]

    def forest_of(n_trees: int) -> Forest:
        return Forest.from_trees(trees[:n_trees], n_features=len(names), categories=categories)

    def save() -> None:
        n_trees = len(trees) if fit.valid is None else min(len(trees), len(history))
        if checkpoint and n_trees:
            facts = {"history": history[:n_trees], "multipliers": mixer and mixer.multipliers.tolist()}
            save_model(TreeModel(forest_of(n_trees), names, facts), checkpoint)

    def so_far() -> list[Model]:
        own = TreeModel(forest_of(len(trees)), names) if trees else None
        return list(filter(None, (fit.options.init_model, own)))

    lesson = Lesson.of(fit, params, _n_threads(fit), mixer.teaches if mixer else None)
    n_train, n_rounds, saved_at = fit.train.n_rows, 1, time.monotonic()
    try:
        with _grower(fit, lesson, so_far) as grower:
            while (n_left := _most_trees(history, params) - len(trees)) > 0:
                started = time.monotonic()
                if mixer:  # its lambdas are made outside the kernel, so a tree at a time
                    pulls = mixer(grower.scores()[:n_train], None, params.random_state ^ len(trees))
                    found = grower.grow(len(trees), 1, np.array(pulls[1:], np.float32))
                    metrics = [mixer.validate(grower.scores()[n_train:])] if fit.valid else []
                else:
                    found = grower.grow(len(trees), min(n_rounds, n_left))
                    metrics = lesson.metrics_of(found) if fit.valid else []
                grown = lesson.trees_of(found, categories)
                trees += grown
                history += metrics
                fit.options.progress(len(grown))
                if time.monotonic() - started < _BATCH_SECONDS / 2:
                    n_rounds = min(2 * n_rounds, 1 + 1536 // lesson.max_nodes)
                if time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                    save()
                    saved_at = time.monotonic()
    except (KeyboardInterrupt, WorkerError):
        save()
        raise
    if mixer and history:
        mixer.check_held(max(history))
    return forest_of(params.best_round(history) if history else len(trees)), history


def _grower(fit: Fit, lesson: Lesson, so_far: Callable[[], list[Model]]) -> AbstractContextManager[Grower]:
    if fit.options.workers is None:
        return booster_here(lesson, so_far(), _n_threads(fit))
    from rerank_trainer.distributed.boosting import boosters_on

    return boosters_on(fit.options.workers, lesson, so_far)


def _most_trees(history: list[float], params: Params) -> int:
    limit = params.n_estimators or MOST_TREES
    return min(limit, params.best_round(history) + (params.patience or 0)) if history else limit


def _mixer(fit: Fit, params: Params) -> "Mixer | None":
    if params.tradeoff is None:
        return None
    from rerank_trainer.neural.losses import LossOptions
    from rerank_trainer.tradeoffs.mixer import Mixer

    step = 20 * (params.learning_rate or 0)
    return Mixer(params.tradeoff, fit, "lambdarank", LossOptions(params.target), params.stopping_metric, step)


def _n_threads(fit: Fit) -> int:
    """More threads than cores would only wait for each other."""
    wanted = fit.options.n_jobs
    if wanted is None or wanted < 1:
        wanted = min(fit.train.n_rows * len(fit.features.names) // _CELLS_PER_THREAD + 1, _MOST_THREADS)
    return min(wanted, usable_cpus())


def _joined(first: Forest, second: Forest) -> Forest:
    nodes = second.nodes.copy()
    nodes["first_category"] += len(first.categories)
    return replace(
        first,
        nodes=np.concatenate([first.nodes, nodes]),
        offsets=np.r_[first.offsets, second.offsets[1:] + len(first.nodes)],
        categories=np.r_[first.categories, second.categories],
    )
