"""Writes one HTML file that needs no network and runs no script."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jinja2
import numpy as np

from rerank_server.core.files import replacing
from rerank_server.core.model import Model
from rerank_trainer.evaluation.comparison import N_QUERIES_LISTED, Comparison
from rerank_trainer.evaluation.metrics import RankedGains
from rerank_trainer.reports import wording
from rerank_trainer.reports.scales import Scale

if TYPE_CHECKING:
    from rerank_trainer.tuning import Journal

N_HITS_SHOWN, MOST_BARS = 10, 400


class Hit(NamedTuple):
    """`strength` is the gain's share of the largest. It and the grade are None if the hit is unjudged."""

    doc_id: str | None
    grade: float | None
    strength: float | None


class Example(NamedTuple):
    """A query, with its metric and its top hits by ranker."""

    query: str
    values: dict[str, float]
    hits: dict[str, list[Hit]]


def write_report(
    path: Path,
    models: Mapping[str, Model],
    comparison: Comparison | None,
    *,
    kind: str = "held-out",
    journal: "Journal | None" = None,
    find_titles: Callable[[list[str]], Mapping[str, str]] = lambda doc_ids: {},
) -> None:
    """Write the comparison, the trials of a search, and each model's learning curve and importance.

    Args:
        kind: What the compared queries are, such as "held-out" or "training".
        find_titles: Given the ids of the documents shown, returns the titles that it knows.
    """
    examples = _examples(comparison) if comparison else {}
    shown = (example for lists in examples.values() for each in lists.values() for example in each)
    doc_ids = {
        hit.doc_id for example in shown for hits in example.hits.values() for hit in hits if hit.doc_id
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(Scale=Scale, wording=wording, sorted_changes=_sorted_changes)
    html = environment.get_template("report.html").render(
        models=models,
        comparison=comparison,
        kind=kind,
        journal=journal,
        examples=examples,
        titles=find_titles(sorted(doc_ids)),
    )
    with replacing(path) as draft:
        draft.write_text(html, encoding="utf-8", errors="replace")


def _examples(comparison: Comparison) -> dict[str, dict[str, list[Example]]]:
    """Return lists of queries by ranker and heading. A lone ranker has its best and worst."""
    baseline = comparison.baseline
    chosen = {
        name: {f"Most {way}": found for way, found in comparison.most_changed(name).items()}
        for name in comparison.challengers
    }
    if not chosen:
        rising = np.argsort(comparison.values[baseline][comparison.metric])[
            : comparison.overall.n_queries
        ].tolist()
        chosen = {baseline: {"Best": rising[::-1][:N_QUERIES_LISTED], "Worst": rising[:N_QUERIES_LISTED]}}

    def example(at: int, ranker: str) -> Example:
        return Example(
            comparison.query_name(at),
            {name: comparison.values[name][comparison.metric][at] for name in (baseline, ranker)},
            {name: _top_hits(comparison.rankings[name], at) for name in (baseline, ranker)},
        )

    return {
        name: {heading: [example(at, name) for at in found] for heading, found in lists.items()}
        for name, lists in chosen.items()
    }


def _top_hits(ranked: RankedGains, query: int) -> list[Hit]:
    labels, top_gain = (
        ranked.gains if ranked.labels is None else ranked.labels,
        ranked.ideal[0].max(initial=0),
    )
    return [
        Hit(
            None if ranked.doc_ids is None else str(ranked.doc_ids[at]),
            *((None, None) if np.isnan(labels[at]) else (labels[at], ranked.gains[at] / (top_gain or 1))),
        )
        for at in range(*ranked.offsets[query : query + 2])[:N_HITS_SHOWN]
    ]


def _sorted_changes(comparison: Comparison, ranker: str) -> list[float]:
    """Return every query's change, best first, or evenly spaced ones among them if they are many."""
    changes = np.sort(comparison.changes(ranker)[comparison.measured])[::-1]
    return changes[
        np.linspace(0, len(changes) - 1, min(len(changes), MOST_BARS)).round().astype(int)
    ].tolist()
