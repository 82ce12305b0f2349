"""`rerank train`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from rerank_cli.commands.data import DEFAULT_DATA, DataOptions
from rerank_cli.commands.ray_options import DEFAULT_RAY, RayOptions, log_shards
from rerank_cli.commands.results import ReportPath, check_report_path, print_metrics, save_report
from rerank_cli.commands.settings import DEFAULT_SETTINGS, Settings
from rerank_cli.output import JsonFlag, note, print_json, progress_bar, say, warnings_as_notes
from rerank_server.core.errors import RerankError, suggest

if TYPE_CHECKING:
    from rerank_server.core.model import Model
    from rerank_trainer.datasets.dataset import RankingDataset
    from rerank_trainer.distributed.workers import Workers
    from rerank_trainer.evaluation.held_out import HeldOut
    from rerank_trainer.holdout import Parts
    from rerank_trainer.settings import LearnerParams


@Parameter(name="*", group="Training")
@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """What `train` and `tune` share.

    Attributes:
        out: The model's folder; by default the config's first model.
        valid: A feature file of other queries, to stop early on.
        categorical: Columns of a feature file that hold category numbers.
        n_jobs: Threads, with Ray of each worker. Trees come out the same with any number.
        stream: Leave the features of Parquet files on disk; by default where they would take over 1 GB.
    """

    out: Path | None = None
    valid: Path | None = None
    categorical: Annotated[list[str] | None, Parameter(negative="", consume_multiple=True)] = None
    n_jobs: Annotated[int | None, Parameter(alias="--threads")] = None
    stream: bool | None = None
    report: ReportPath = None

    def folder(self, source: DataOptions) -> Path:
        """Return where the model goes, and refuse now whatever could not be written after training."""
        from rerank_server.core.model_store import check_replaceable
        from rerank_server.scoring.sources import learned_paths

        if (out := self.out) is None:
            models = source.load_config().models if source.config.exists() else {}
            if not (paths := learned_paths(models, source.config.parent)):
                raise RerankError("Name the model's folder with --out, or under `models` in the config.")
            out = next(iter(paths.values()))
        check_replaceable(out)
        check_report_path(self.report, out)
        return out

    def load(
        self, source: DataOptions, workers: "Workers | None", now_ms: int | None = None
    ) -> "tuple[RankingDataset, dict[str, Any]]":
        if source.data:
            return source.load(stream=self.stream, workers=workers)
        if self.stream and source.judgments:
            raise RerankError(
                "--stream reads a file. Write one with `rerank features`, and give it as --data."
            )
        with log_shards(workers) as shards:  # which lie on this machine, where other nodes cannot read them
            dataset, account = source.load(now_ms=now_ms, shards=shards)
            return dataset.in_memory(), account

    def divide(
        self,
        source: DataOptions,
        dataset: "RankingDataset",
        share: float | None,
        seed: int,
        workers: "Workers | None" = None,
    ) -> "Parts":
        import numpy as np

        from rerank_trainer.datasets.splits import query_keys
        from rerank_trainer.holdout import divide

        for name in set(self.categorical or ()) - set(dataset.feature_names):
            raise RerankError(
                f'--categorical: no feature is named "{name}". {suggest(name, dataset.feature_names)}'
            )
        categorical = tuple(dict.fromkeys([*dataset.categorical, *(self.categorical or ())]))
        parts = divide(replace(dataset, categorical=categorical), share, seed)
        if n_repeats := dataset.n_queries - sum(part.n_queries for part in parts if part):
            note(f"Left out {n_repeats:,} held-out queries that repeat a query to be trained on.")
        if self.valid:
            valid = source.read_features(self.valid, False if self.stream is False else None, workers)
            if (repeats := np.isin(query_keys(valid), query_keys(parts.train))).all():
                raise RerankError(
                    f"{self.valid} holds only queries to be trained on. Validate on other ones."
                )
            if repeats.any():
                note(f"Left out {repeats.sum():,} queries of {self.valid} that are trained on.")
            parts = parts._replace(valid=valid.take(~repeats))
        sizes = (f"{part.n_queries:,} {name}" for name, part in parts._asdict().items() if part)
        note(f"Queries: {', '.join(sizes)}.")
        if n_tied := (~parts.train.varies(parts.train.labels)).sum():
            note(f"{n_tied:,} of the training queries have one grade only, and teach nothing.")
        return parts


DEFAULT_TRAINING = TrainingOptions()


def train(
    *,
    source: DataOptions = DEFAULT_DATA,
    options: TrainingOptions = DEFAULT_TRAINING,
    test_share: float | None = None,
    folds: int | None = None,
    init_model: Path | None = None,
    settings: Settings = DEFAULT_SETTINGS,
    ray: RayOptions = DEFAULT_RAY,
    json: JsonFlag = False,
) -> None:
    """Train a ranker, and measure it on held-out queries. After Ctrl-C, the same command resumes.

    Args:
        test_share: Share of the queries to keep out of training: 0.2 of judgments, 0 of other tools' files.
        folds: Measure by cross-validation in this many folds, and then train on all of the queries.
        init_model: A model to add trees to, or a network to fine-tune.
    """
    from rerank_server.core.model_store import load_model
    from rerank_trainer.evaluation.conventions import OURS
    from rerank_trainer.evaluation.held_out import rank_test
    from rerank_trainer.evaluation.offline import gain_of

    out, params = options.folder(source), settings.params()
    run: dict[str, Any] = {
        "n_jobs": options.n_jobs,
        "init_model": load_model(init_model) if init_model else None,
    }
    with ray.workers(options.n_jobs) as workers:
        run["workers"] = workers
        dataset, account = options.load(source, workers)
        share = test_share if folds is None else test_share or 0
        parts = options.divide(source, dataset, share, params.random_state, workers)
        folded = None if folds is None else _cross_validate(parts, params, folds, run)
        measured = {"cross_validation": folded.to_json()} if folded else None
        model = train_and_save(parts, params, out, measured, traces_front=bool(options.report), **run)
        if options.report:
            held_out = rank_test(parts, model) or folded
            kind = "cross-validated" if held_out is folded else "held-out"
            save_report(options.report, source, {str(out): model}, held_out and held_out.compare(), kind)

    facts = model.facts
    if json:
        print_json(
            {**account, **describe_saved(model, out), "gain": facts["gain"], "metrics": facts["metrics"]}
        )
        return
    say(f"Saved {model.summary} to {out}.")
    for metric, value in facts["metrics"].get("validation", {}).items():
        say(f"Validation {metric}, on which training stopped: {value:.4f}")
    for key, kind in (("cross_validation", "cross-validated"), ("test", "held-out")):
        if found := facts["metrics"].get(key):
            say(f"On {found['n_queries']:,} {kind} queries:")
            print_metrics(found["rankers"])
    if objectives := facts["metrics"].get("objectives"):
        say(f"On the {objectives['queries']} queries, by each label:")
        print_metrics(
            {name: {objectives["metric"]: value} for name, value in objectives["values"].items()}, "Label"
        )
    say(OURS.describe(gain_of(model, dataset.labels)))


def _cross_validate(parts: "Parts", params: "LearnerParams", n_folds: int, run: dict[str, Any]) -> "HeldOut":
    from rerank_trainer.evaluation.held_out import cross_validate
    from rerank_trainer.fitting import RunOptions
    from rerank_trainer.holdout import folds
    from rerank_trainer.learners import train_each

    masks = folds(parts.train, n_folds, params.random_state)
    models = train_each(
        ((parts.train.take(mask), parts.valid) for mask, _ in masks), params, RunOptions(**run)
    )
    with progress_bar("Cross-validating", n_folds) as advance:

        def fit(_: "RankingDataset") -> "Model":
            model = next(models)  # of the same folds, which workers train ahead
            advance(1)
            return model

        return cross_validate(parts.train, fit, n_folds, params.random_state)


def describe_saved(model: "Model", out: Path) -> dict[str, Any]:
    trees = {"n_trees": model.forest.n_trees} if hasattr(model, "forest") else {}
    return {"out": str(out), "method": model.facts["method"], **trees}


def beside(out: Path, suffix: str) -> Path:
    """A model's folder holds the model alone, so work in progress lies next to it."""
    return out.resolve().with_name(out.resolve().name + suffix)


def train_and_save(
    parts: "Parts",
    params: "LearnerParams",
    out: Path,
    metrics: dict[str, Any] | None = None,
    *,
    traces_front: bool = False,
    **options: Any,
) -> "Model":
    """`metrics` join those that the model records."""
    from rerank_server.core.model_store import save_model
    from rerank_trainer.distributed.errors import WorkerError
    from rerank_trainer.evaluation.held_out import rank_test
    from rerank_trainer.fitting import RunOptions
    from rerank_trainer.learners import train_model

    checkpoint = beside(out, ".checkpoint")
    if options.get("workers") and params.method == "rankboost":
        note("One RankBoost model is not shared among workers, so it trains in this process.")
    try:
        with (
            progress_bar(f"Training ({params.unit})", getattr(params, "n_estimators", None)) as advance,
            warnings_as_notes(),
        ):
            model = train_model(
                parts.train,
                parts.valid,
                params,
                RunOptions(checkpoint=checkpoint, progress=advance, **options),
            )
    except KeyboardInterrupt:
        if checkpoint.exists():
            note(f"Interrupted. The same command resumes from {checkpoint}.")
        raise
    except WorkerError as error:
        if checkpoint.exists():
            raise WorkerError(f"{error} The same command resumes from {checkpoint}.") from error
        raise
    model.facts["metrics"] |= metrics or {}
    if held_out := rank_test(parts, model):
        model.facts["metrics"]["test"] = held_out.to_json()
    elif parts.test:
        note("No test query is left to measure: the validation file or the first model had them all.")
    save_model(model, out)
    if names := list(model.heads) or params.label_names:
        measured_on = held_out.dataset if held_out else parts.valid
        _measure_objectives(model, names, parts, measured_on, params, traces_front, options)
        save_model(model, out)
    return model


def _measure_objectives(
    model: "Model",
    names: list[str],
    parts: "Parts",
    dataset: "RankingDataset | None",
    params: "LearnerParams",
    traces_front: bool,
    options: dict[str, Any],
) -> None:
    from rerank_trainer.fitting import RunOptions
    from rerank_trainer.learners import train_model
    from rerank_trainer.tradeoffs.front import SHARES, Objectives

    if dataset is None:
        note("To see what each label gets, hold out some queries with --test-share.")
        return
    objectives, metric = (
        Objectives(model, names, dataset, params.stopping_metric),
        str(params.stopping_metric),
    )
    kind = "validation" if dataset is parts.valid else "held-out"
    model.facts["metrics"]["objectives"] = {"queries": kind, "metric": metric, "values": objectives.measure()}
    if traces_front:
        with progress_bar(
            "Tracing the trade-off", 0 if model.heads else len(SHARES) * (len(names) - 1)
        ) as advance:

            def train_with(tradeoff: object) -> "Model":
                changed = params.model_copy(update={"tradeoff": tradeoff})
                other = train_model(parts.train, parts.valid, changed, RunOptions(**options))
                advance(1)
                return other

            model.facts["fronts"] = list(objectives.fronts(train_with))
