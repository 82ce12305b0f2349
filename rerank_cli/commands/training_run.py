"""Trains, measures and saves one model, with progress bars. `train`, `tune` and the demo all end here."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from rerank_cli.output import note, progress_bar, warnings_as_notes
from rerank_server.core.model import Model
from rerank_server.core.model_store import save_model
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.distributed.errors import WorkerError
from rerank_trainer.evaluation.held_out import rank_test
from rerank_trainer.fitting import RunOptions
from rerank_trainer.holdout import Parts
from rerank_trainer.learners import train_model
from rerank_trainer.settings import LearnerParams
from rerank_trainer.tradeoffs.front import SHARES, Objectives


def describe_saved(model: Model, out: Path) -> dict[str, Any]:
    trees = {"n_trees": model.forest.n_trees} if hasattr(model, "forest") else {}
    return {"out": str(out), "method": model.facts["method"], **trees}


def beside(out: Path, suffix: str) -> Path:
    """A model's folder holds the model alone, so work in progress lies next to it."""
    return out.resolve().with_name(out.resolve().name + suffix)


def train_and_save(
    parts: Parts,
    params: LearnerParams,
    out: Path,
    options: RunOptions | None = None,
    metrics: dict[str, Any] | None = None,
    *,
    traces_front: bool = False,
) -> Model:
    """`metrics` join those that the model records."""
    model = _train(parts, params, options := options or RunOptions(), beside(out, ".checkpoint"))
    model.facts["metrics"] |= metrics or {}
    if held_out := rank_test(parts, model):
        model.facts["metrics"]["test"] = held_out.to_json()
    elif parts.test:
        note("No test query is left to measure: the validation file or the first model had them all.")
    save_model(model, out)
    if model.heads or params.label_names:
        if dataset := held_out.dataset if held_out else parts.valid:
            _measure_labels(model, parts, dataset, params, options, traces_front)
            save_model(model, out)
        else:
            note("To see what each label gets, hold out some queries with --test-share.")
    return model


def _train(parts: Parts, params: LearnerParams, options: RunOptions, checkpoint: Path) -> Model:
    if options.workers and params.method == "rankboost":
        note("One RankBoost model is not shared among workers, so it trains in this process.")
    n_rounds = getattr(params, {"trees": "n_estimators"}.get(params.unit, params.unit), None)
    try:
        with progress_bar(f"Training ({params.unit})", n_rounds) as advance, warnings_as_notes():
            watched = replace(options, checkpoint=checkpoint, progress=advance)
            return train_model(parts.train, parts.valid, params, watched)
    except KeyboardInterrupt:
        if checkpoint.exists():
            note(f"Interrupted. The same command resumes from {checkpoint}.")
        raise
    except WorkerError as error:
        if checkpoint.exists():
            raise WorkerError(f"{error} The same command resumes from {checkpoint}.") from error
        raise


def _measure_labels(
    model: Model,
    parts: Parts,
    dataset: RankingDataset,
    params: LearnerParams,
    options: RunOptions,
    traces_front: bool,
) -> None:
    names, metric = list(model.heads) or params.label_names, params.stopping_metric
    objectives = Objectives(model, names, dataset, metric, parts.train)
    kind = "validation" if dataset is parts.valid else "held-out"
    model.facts["metrics"]["by_label"] = {
        "queries": kind,
        "metric": str(metric),
        "values": objectives.measure(),
    }
    if not traces_front:
        return
    n_runs = 0 if model.heads else len(SHARES) * (len(names) - 1)
    with progress_bar("Tracing the trade-off", n_runs) as advance:

        def train_with(tradeoff: object) -> Model:
            other = train_model(
                parts.train, parts.valid, params.model_copy(update={"tradeoff": tradeoff}), options
            )
            advance(1)
            return other

        model.facts["fronts"] = list(objectives.fronts(train_with))
