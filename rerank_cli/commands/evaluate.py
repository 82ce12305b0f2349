"""`rerank evaluate`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from rerank_cli.commands.data import DEFAULT_DATA, DataOptions
from rerank_cli.output import JsonFlag, note, print_json, print_table, say


def evaluate(
    *,
    model: Annotated[list[Path] | None, Parameter(negative="", consume_multiple=True)] = None,
    source: DataOptions = DEFAULT_DATA,
    metric: Annotated[list[str] | None, Parameter(negative="", consume_multiple=True)] = None,
    gain: str | None = None,
    json: JsonFlag = False,
) -> None:
    """Compare models with the first stage, on the queries that they were not trained on.

    Args:
        model: Models' folders or files; by default the config's models.
        metric: ndcg, err, map, mrr, precision or recall, with or without a cutoff; ndcg@10 by default.
        gain: exponential, linear, or a table such as "0=0,1=1,2=10".
    """
    from rerank_server.core.model_store import load_model
    from rerank_trainer.datasets.gains import choose_gain, parse_gain
    from rerank_trainer.evaluation.metrics import Metric
    from rerank_trainer.evaluation.offline import (
        DEFAULT_METRIC,
        convention,
        gain_of,
        mean_metrics,
        rank_offline,
    )
    from rerank_trainer.holdout import divide, seen_in_training

    metrics, rule = [Metric.parse(text) for text in metric or ()] or [DEFAULT_METRIC], parse_gain(gain)
    models = {str(path): load_model(path) for path in model} if model else source.load_config().load_models()
    dataset, account = source.load()
    if "test" in dataset.provenance.get("splits", {}).values():
        dataset = divide(dataset, None, 0).test or dataset
    seen = seen_in_training(dataset, *models.values())
    if seen.all():
        note(
            "The models were trained on all of these queries, so the figures flatter them. Use other queries."
        )
    elif seen.any():
        note(f"Left out {seen.sum():,} queries that a model was trained on.")
        dataset = dataset.take(~seen)
    chosen = (
        choose_gain(dataset.labels, rule) if rule else gain_of(next(iter(models.values())), dataset.labels)
    )
    results = {
        name: mean_metrics(ranked, metrics) for name, ranked in rank_offline(dataset, models, chosen).items()
    }
    if json:
        print_json(
            {
                **account,
                "n_queries": dataset.n_queries,
                "held_out": not seen.all(),
                "convention": convention(chosen),
                "rankers": results,
            }
        )
        return
    say(f"On {dataset.n_queries:,} {'training' if seen.all() else 'held-out'} queries:")
    print_metrics(results)
    say(convention(chosen))


def print_metrics(results: Mapping[str, Mapping[str, float | None]]) -> None:
    rows = [
        (name, *("-" if value is None else f"{value:.4f}" for value in values.values()))
        for name, values in results.items()
    ]
    print_table(("Ranker", *next(iter(results.values()))), rows)
