"""`rerank train`."""

from pathlib import Path
from typing import TYPE_CHECKING

from rerank_cli.commands.data import DEFAULT_DATA, DataOptions
from rerank_cli.commands.ray_options import DEFAULT_RAY, RayOptions
from rerank_cli.commands.results import print_metrics, save_report
from rerank_cli.commands.settings import DEFAULT_SETTINGS, Settings
from rerank_cli.commands.training_options import DEFAULT_TRAINING, TrainingOptions
from rerank_cli.output import JsonFlag, print_json, progress_bar, say

if TYPE_CHECKING:
    pass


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
    from rerank_cli.commands.training_run import describe_saved, train_and_save
    from rerank_server.core.model_store import load_model
    from rerank_trainer.evaluation.conventions import OURS
    from rerank_trainer.evaluation.held_out import cross_validate, rank_test
    from rerank_trainer.evaluation.offline import gain_of
    from rerank_trainer.fitting import RunOptions

    out, params = options.folder(source), settings.params()
    start = load_model(init_model) if init_model else None
    with ray.workers(options.n_jobs) as workers:
        run = RunOptions(n_jobs=options.n_jobs, init_model=start, workers=workers)
        dataset, account = options.load(source, workers)
        share = test_share if folds is None else test_share or 0
        parts, folded = options.divide(source, dataset, share, params.random_state, workers), None
        if folds is not None:
            with progress_bar("Cross-validating", folds) as advance:
                folded = cross_validate(parts, params, folds, run, advance)
        measured = {"cross_validation": folded.to_json()} if folded else None
        model = train_and_save(parts, params, out, run, measured, traces_front=bool(options.report))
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
    if objectives := facts["metrics"].get("by_label"):
        say(f"On the {objectives['queries']} queries, by each label:")
        print_metrics(
            {name: {objectives["metric"]: value} for name, value in objectives["values"].items()}, "Label"
        )
    say(OURS.describe(gain_of(model, dataset.labels)))
