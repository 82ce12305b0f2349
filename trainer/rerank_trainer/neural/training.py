"""Trains a network on a dataset: early stopping, fine-tuning and checkpoints."""

import time
import warnings
from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from rerank_server.core.errors import RerankError
from rerank_server.core.files import replacing
from rerank_server.core.networks.encoding import Encoding
from rerank_server.core.networks.model import NetworkModel, check_attended_length
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.distributed.errors import WorkerError
from rerank_trainer.effects import mean_effects
from rerank_trainer.fitting import CHECKPOINT_SECONDS, Fit, RunOptions, forget_checkpoints
from rerank_trainer.neural.course import Course, Progress, run_epochs
from rerank_trainer.neural.export import load_weights, to_onnx
from rerank_trainer.neural.loop import DivergedError
from rerank_trainer.neural.network import Network, Shape
from rerank_trainer.neural.params import MultiTaskParams, NetworkParams
from rerank_trainer.neural.share import Share
from rerank_trainer.neural.tasks import tasks_of
from rerank_trainer.neural.transforms import fit_encoding
from rerank_trainer.tradeoffs.settings import RELEVANCE

_SHAPE_SETTINGS = ("hidden", "attention", "input_transform", "tasks")
_FINE_TUNING_RATE = 0.001


def train_network(
    train: RankingDataset,
    valid: RankingDataset | None,
    params: NetworkParams,
    options: RunOptions | None = None,
) -> NetworkModel:
    """Keep the epoch at which `valid` is best. With neither it nor `epochs`, a trial run finds it first."""
    fit, wants_trial = Fit.of(train, valid, params, options), valid is None and params.epochs is None
    params = _completed(params, fit).resolved(train.n_rows, train.n_queries)
    if params.attention:
        check_attended_length(max(part.sizes.max() for part in fit.parts))
    start, trial, n_epochs = fit.options.init_model, None, params.epochs or 1
    encoding = (
        start.encoding
        if isinstance(start, NetworkModel)
        else fit_encoding(fit.train, params.input_transform or "quantile")
    )
    history: list[float] = []
    objectives = params.label_names if (tradeoff := getattr(params, "tradeoff", None)) else ()
    if tradeoff and tradeoff.at_least:
        fit = fit.with_validation(params.random_state)
    elif wants_trial and (trial := fit.with_validation(params.random_state, objectives)).valid is not None:
        tried = _descend(trial, params, encoding, n_epochs)[1]
        n_epochs, history = tried.n_kept, tried.history
    network, progress, task_weights = _descend(fit, params, encoding, n_epochs)
    forget_checkpoints(trial.checkpoint(params) if trial else None, fit.checkpoint(params))

    facts = fit.facts(params, progress.history or history, progress.n_kept)
    if heads := params.label_names if isinstance(params, MultiTaskParams) else []:
        facts["task_weights"] = dict(zip(heads, task_weights.round(4).tolist(), strict=True))
    if progress.diverged:
        facts["diverged_in_epoch"] = progress.n_epochs + 1
    model = NetworkModel(to_onnx(network), encoding, fit.features, facts, heads, bool(params.attention))
    model.facts["effects"] = mean_effects(model, fit.train)
    return model


def _completed(params: NetworkParams, fit: Fit) -> NetworkParams:
    """Name the tasks, and take the shape of the model that is being fine-tuned."""
    is_multitask, known = isinstance(params, MultiTaskParams), {}
    if start := fit.options.init_model:
        if not isinstance(start, NetworkModel) or bool(start.heads) != is_multitask:
            raise RerankError(
                f"{params.title} training cannot go on from {start.summary}. Use the method that made it."
            )
        known = {name: value for name, value in start.facts["params"].items() if name in _SHAPE_SETTINGS}
        for name, value in known.items():
            if getattr(params, name) not in (None, value):
                raise RerankError(
                    f"{name} is {getattr(params, name)}, but the first model has {value}. Leave it out."
                )
        known["learning_rate"] = params.learning_rate or _FINE_TUNING_RATE
    elif is_multitask:
        known["tasks"] = list(dict.fromkeys(params.label_names or [RELEVANCE, *fit.train.further_labels]))
        if len(known["tasks"]) < 2:
            raise RerankError(
                "There is one task only. Add label.NAME columns, name more `tasks`, or train a neural ranker."
            )
    return params.model_copy(update=known)


def _descend(
    fit: Fit, params: NetworkParams, encoding: Encoding, n_epochs: int
) -> tuple[Network, Progress, np.ndarray]:
    """Return the best network, how the run went, and the tasks' last weights."""
    tasks, checkpoint = tasks_of(fit, params), fit.checkpoint(params)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(params.random_state)
        network = Network(
            Shape(encoding.n_inputs, tuple(params.hidden or ()), len(tasks.losses), bool(params.attention))
        )
    if isinstance(start := fit.options.init_model, NetworkModel):
        load_weights(network, start.graph)
    # Without validation, a few rows still show whether the scores have run away.
    check = fit.valid or fit.train.between(0, min(fit.train.n_queries, 8))
    course = Course(network, encoding, tasks, params, n_epochs, Share.of(fit.train), Share.of(check))
    progress, saved_at = _resumed(checkpoint), time.monotonic()
    try:
        with closing(_epochs(course, progress, fit.options)) as epochs:
            for newer in epochs:
                n_new, progress = newer.n_epochs - progress.n_epochs, newer
                fit.options.progress(n_new)
                if time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                    _save(progress, checkpoint)
                    saved_at = time.monotonic()
    except (KeyboardInterrupt, WorkerError):
        _save(progress, checkpoint)
        raise
    except DivergedError:
        problem = f"Training diverged in epoch {progress.n_epochs + 1}"
        if progress.best is None:
            raise RerankError(f"{problem}, before there was a model to keep. Lower learning_rate.") from None
        warnings.warn(
            f"{problem}, so the model is that of epoch {progress.n_kept}. Lower learning_rate.",
            RuntimeWarning,
            2,
        )
        progress.diverged = True
        course.check_held(progress)
    assert progress.best is not None and progress.descent is not None
    network.cpu().flatten().copy_(progress.best)
    tasks.balancer.state[:] = progress.descent["balancer"]
    return network, progress, tasks.balancer.weights


def _epochs(course: Course, progress: Progress, options: RunOptions) -> Generator[Progress, None, None]:
    if options.workers is None:
        return run_epochs(course, progress, options.n_jobs)
    from rerank_trainer.distributed.descending import epochs_on

    return epochs_on(options.workers, course, progress)


def _save(progress: Progress, checkpoint: Path | None) -> None:
    if checkpoint and progress.n_epochs:
        with replacing(checkpoint / "state.pt") as draft:
            torch.save(asdict(progress), draft)


def _resumed(checkpoint: Path | None) -> Progress:
    if checkpoint is None or not (checkpoint / "state.pt").exists():
        return Progress()
    return Progress(**torch.load(checkpoint / "state.pt", map_location="cpu", weights_only=True))
