"""`rerank evaluate`."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from rerank_cli.commands.data import DEFAULT_DATA, DataOptions
from rerank_cli.commands.results import ReportPath, check_report_path, print_comparison, save_report
from rerank_cli.output import JsonFlag, note, print_json, progress_bar
from rerank_server.core.errors import RerankError, suggest

if TYPE_CHECKING:
    import numpy as np

    from rerank_server.core.model import Model
    from rerank_server.scoring.scorer import Scorer
    from rerank_trainer.datasets.dataset import RankingDataset

Texts = Annotated[list[str] | None, Parameter(negative="", consume_multiple=True)]

# Apart from 1 and 2, so that a script can tell a weak model from a broken run.
BELOW_THE_BAR = 3


def evaluate(
    *,
    model: Texts = None,
    source: DataOptions = DEFAULT_DATA,
    metric: Texts = None,
    convention: str = "ours",
    gain: str | None = None,
    live: Annotated[bool, Parameter(negative="")] = False,
    among: Literal["judged", "index"] = "judged",
    by: str | None = None,
    fail_below: Texts = None,
    report: ReportPath = None,
    json: JsonFlag = False,
) -> None:
    """Compare models with the first stage, on the queries that they were not trained on.

    Args:
        model: Folders, files, hub names or names in the config; by default all of the config's models.
        metric: ndcg@10 by default; also err, map, mrr, precision, recall, judged, and cutoffs as in map@5,10.
        convention: ours, trec_eval, rank_eval or letor.
        gain: exponential, linear, or a table such as "0=0,1=1,2=10".
        live: Rank by real searches through the deployed pipeline.
        among: What a live search ranks: the query's judged documents, or the whole index.
        by: A column of the --split table, or a key of the judgments' context, to break results down by.
        fail_below: Exit with 3 if a model is below this bar: 0.8, map=0.5 or first_stage.
    """
    from rerank_server.core.model import Model
    from rerank_server.scoring.first_stage import FIRST_STAGE
    from rerank_trainer.datasets.gains import choose_gain, parse_gain
    from rerank_trainer.evaluation.comparison import Comparison
    from rerank_trainer.evaluation.conventions import find_convention
    from rerank_trainer.evaluation.gate import Bar
    from rerank_trainer.evaluation.metrics import parse_metrics
    from rerank_trainer.evaluation.offline import DEFAULT_METRIC, gain_of, rank_offline, score_rows

    if among == "index" and not live:
        raise RerankError("--among index needs real searches. Add --live.")
    metrics, rules = parse_metrics(metric or ()) or [DEFAULT_METRIC], find_convention(convention)
    bars, rule = [Bar.parse(text, metrics[0]) for text in fail_below or ()], parse_gain(gain) or rules.gain
    metrics = list(dict.fromkeys([*metrics, *(bar.metric for bar in bars)]))
    check_report_path(report, *map(Path, model or ()))
    models = _load_models(model or (), source, live)
    learned = {name: each for name, each in models.items() if isinstance(each, Model)}
    # A text feature is dear to compute, and a live search computes it anyway.
    needs_rows = any(not (live and each.features.matchers) for each in learned.values())
    dataset, account = source.load(type_column=by, with_features=needs_rows)
    # The scale is that of all the labels, so it does not depend on which queries are held out.
    scale = (
        choose_gain(dataset.labels, rule)
        if rule or not learned
        else gain_of(next(iter(learned.values())), dataset.labels)
    )
    dataset, held_out = _unseen_queries(dataset, models, live)
    if bars and held_out is False:
        raise RerankError("--fail-below does not judge models by their training queries. Use other queries.")

    if live:
        from rerank_trainer.cluster.connection import Cluster
        from rerank_trainer.evaluation.live import rank_live

        cluster, judged_only = Cluster(config := source.load_config()), among == "judged"
        with progress_bar("Searching", (1 + len(models)) * dataset.n_queries) as advance:
            rankings = {
                name: rank_live(
                    cluster,
                    config,
                    dataset,
                    name,
                    scale,
                    rules,
                    model=models.get(name),
                    judged_only=judged_only,
                    progress=advance,
                )
                for name in (FIRST_STAGE, *models)
            }
    else:
        scores = {
            name: score_rows(dataset, each)
            if isinstance(each, Model)
            else _score_texts(source, dataset, name, each)
            for name, each in models.items()
        }
        rankings = rank_offline(dataset, scores, scale, rules)
    comparison = Comparison(dataset, rankings, metrics, scale)
    result = comparison.to_json()
    failures = [failure for bar in bars for failure in bar.failures(result["rankers"])]

    kind = {True: "held-out", False: "training", None: "judged"}[held_out]
    if report:
        save_report(report, source, learned, comparison, kind)
    if json:
        gate = {"passed": not failures, "failures": failures} if bars else {}
        print_json({**account, "held_out": held_out, **result, **gate})
    else:
        print_comparison(comparison, kind)
    for failure in failures:
        note(f"Failed: {failure}")
    if failures:
        sys.exit(BELOW_THE_BAR)


def _load_models(names: Sequence[str], source: DataOptions, live: bool) -> "dict[str, Model | Scorer]":
    """The server knows a model by its name in the config, so a live search cannot take a path."""
    from rerank_server.core.model_store import load_model
    from rerank_server.core.text.locating import names_text_model
    from rerank_server.scoring.first_stage import FIRST_STAGE
    from rerank_server.scoring.sources import as_scorer

    names = [name for name in names if name != FIRST_STAGE]
    texts = [] if live else [name for name in names if names_text_model(name, Path())]
    paths = (
        []
        if live
        else [name for name in names if name in texts or Path(name).exists() or not source.config.exists()]
    )
    configured: dict[str, Model | Scorer] = {}
    if not names or len(paths) < len(names):
        configured |= (config := source.load_config()).load_models()
        for name in set(names) - {*paths, *config.models}:
            where = "" if live else " and no such path exists"
            raise RerankError(
                f'{source.config} has no model named "{name}"{where}. {suggest(name, config.models)}'
            )
        if set(names := names or list(config.models)) - {*paths, *configured}:
            configured = {**config.load_scorers(), **configured}
    return {
        name: as_scorer(name) if name in texts else load_model(name) if name in paths else configured[name]
        for name in names
    }


def _score_texts(source: DataOptions, dataset: "RankingDataset", name: str, scorer: "Scorer") -> "np.ndarray":
    """A text model or a cascade reads the documents themselves, which only the cluster has."""
    from rerank_server.scoring.text import TextScorer
    from rerank_trainer.cluster.connection import Cluster
    from rerank_trainer.evaluation.live import score_in_process

    config = source.load_config()
    fields = (
        scorer.matcher.fields
        if isinstance(scorer, TextScorer)
        else [read for _, read in config.fields_to_read]
    )
    with progress_bar(f"Scoring with {name}", dataset.n_queries) as advance:
        return score_in_process(Cluster(config), config, dataset, scorer, fields, advance)


def _unseen_queries(
    dataset: "RankingDataset", models: "Mapping[str, Model | Scorer]", live: bool
) -> "tuple[RankingDataset, bool | None]":
    """Return the queries to measure, and whether they are held out; None if a model does not say."""
    import numpy as np

    from rerank_server.core.model import Model
    from rerank_trainer.datasets.groups import group_keys
    from rerank_trainer.holdout import given_parts, seen_in_training
    from rerank_trainer.text.leakage import learners_in

    # Logged text features come from models that are new to the query. Served ones need not.
    learners = {
        name: [each] if isinstance(each, Model) and not live else learners_in(each)
        for name, each in models.items()
    }
    groups, parts = group_keys(dataset), given_parts(dataset)
    seen = seen_in_training(dataset, *(each for found in learners.values() for each in found))
    if parts is not None and "test" in parts:
        dataset, seen = dataset.take(parts == "test"), seen[parts == "test"]
    else:
        seen = np.isin(groups, groups[seen])
    if seen.all():
        note(
            "The models were trained on all of these queries, so the figures flatter them. Use other queries."
        )
        return dataset, False
    if seen.any():
        note(f"Left out {seen.sum():,} queries that a model was trained on.")
        dataset = dataset.take(~seen)
    if silent := [
        name for name, found in learners.items() if not any("seen_queries" in each.facts for each in found)
    ]:
        note(f"{silent[0]} does not record its training queries. Make sure that these are others.")
    return dataset, None if silent else True
