"""`rerank tune`."""

from typing import Annotated

from cyclopts import Parameter, validators

from rerank_cli.commands.data import DEFAULT_DATA, DataOptions
from rerank_cli.commands.ray_options import DEFAULT_RAY, RayOptions
from rerank_cli.commands.results import print_summaries, save_report
from rerank_cli.commands.settings import DEFAULT_SETTINGS, Settings
from rerank_cli.commands.training_options import DEFAULT_TRAINING, TrainingOptions
from rerank_cli.output import JsonFlag, note, print_json, progress_bar, say


def tune(
    *,
    source: DataOptions = DEFAULT_DATA,
    options: TrainingOptions = DEFAULT_TRAINING,
    trials: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 40,
    test_share: float | None = None,
    folds: int | None = None,
    settings: Settings = DEFAULT_SETTINGS,
    ray: RayOptions = DEFAULT_RAY,
    json: JsonFlag = False,
) -> None:
    """Search for a method's settings, and train with the best. The same command resumes.

    A setting that you give stays fixed.

    Args:
        trials: How many settings to try in all, the defaults first.
        test_share: Share of the queries that the search never sees, to measure its result on; 0.2 by default.
        folds: Cross-validate each trial in this many folds; by default 5 where queries are few.
    """
    from rerank_cli.commands.training_run import beside, describe_saved, train_and_save
    from rerank_trainer.evaluation.held_out import rank_test
    from rerank_trainer.fitting import RunOptions
    from rerank_trainer.holdout import DEFAULT_TEST_SHARE, given_parts
    from rerank_trainer.reports.wording import as_flags, scope
    from rerank_trainer.tuning import Journal, search, validation_folds, with_settings

    out, fixed = options.folder(source), settings.params()
    journal = Journal.read(path := beside(out, ".trials.json"))
    with ray.workers(options.n_jobs) as workers:
        dataset, account = options.load(source, workers, journal.logged_at_ms)
        if test_share is None and given_parts(dataset) is None:
            test_share = DEFAULT_TEST_SHARE
        parts = options.divide(source, dataset, test_share, fixed.random_state, workers)
        validation = validation_folds(parts.train, parts.valid, folds, fixed.random_state)
        try:
            with progress_bar("Trying settings", max(trials, len(journal.trials))) as advance:
                advance(len(journal.trials))
                journals = search(parts.train, validation, fixed, trials, path, options.n_jobs, workers)
                for journal in journals:  # noqa: B007
                    advance(1)
        except KeyboardInterrupt:
            note(f"Interrupted. The same command resumes after trial {len(journal.trials)}.")
            raise
        best, default, metric = journal.best, journal.trials[0], str(fixed.stopping_metric)
        found = {
            "n_trials": len(journal.trials),
            "metric": metric,
            "default": default.value,
            "best": best.value,
        }
        model = train_and_save(
            parts,
            with_settings(fixed, best.settings),
            out,
            RunOptions(n_jobs=options.n_jobs, workers=workers),
            {"tuning": found},
            traces_front=bool(options.report),
        )
        comparison = held_out.compare() if (held_out := rank_test(parts, model)) else None
        if options.report:
            save_report(options.report, source, {str(out): model}, comparison, "held-out", journal)

    if json:
        saved = {**describe_saved(model, out), "settings": best.settings}
        compared = comparison and comparison.to_json()
        print_json({**account, **saved, "metrics": model.facts["metrics"], "comparison": compared})
        return
    say(f"Best of {len(journal.trials):,} trials: {as_flags(best.settings)}")
    n_queries = sum(valid.n_queries for _, valid in validation)
    say(
        f"Validation {metric} on {n_queries:,} queries: {best.value:.4f}, against {default.value:.4f} "
        "with the defaults. The search chose by this figure, so it flatters."
    )
    say(f"Saved {model.summary} to {out}.")
    if comparison:
        say(f"On {scope(comparison, 'held-out')}:")
        print_summaries(comparison)
        say(comparison.convention)
    else:
        say("No test query was left to measure the result on.")
