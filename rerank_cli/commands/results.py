"""Shows measurements: as tables in the terminal, and as the HTML report."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from rerank_cli.commands.data import DataOptions
from rerank_cli.output import note, print_table, say
from rerank_server.core.errors import RerankError
from rerank_server.core.files import check_writable

if TYPE_CHECKING:
    from rerank_server.core.model import Model
    from rerank_trainer.evaluation.comparison import Comparison, Summary
    from rerank_trainer.tuning import Journal

ReportPath = Annotated[Path | None, Parameter(help="An HTML file to write, with charts and example queries.")]

N_QUERIES_PRINTED = 5


def print_metrics(results: Mapping[str, Mapping[str, float | None]], title: str = "Ranker") -> None:
    rows = [
        (name, *("-" if value is None else f"{value:.4f}" for value in values.values()))
        for name, values in results.items()
    ]
    print_table((title, *next(iter(results.values()))), rows)


def print_summaries(comparison: "Comparison", summaries: Mapping[str, "Summary"] | None = None) -> None:
    """Print the overall results by metric, or else the first metric of each of `summaries`."""
    from rerank_trainer.reports.wording import interval, p_value

    if summaries:
        blocks = [
            (f"{name} ({each.n_queries:,})", each, comparison.metric) for name, each in summaries.items()
        ]
    else:
        blocks = [(metric, comparison.overall, metric) for metric in comparison.values[comparison.baseline]]
    rows = []
    for title, summary, metric in blocks:
        for name, means in summary.means.items():
            row = [title if name == comparison.baseline else "", name, f"{means[metric].mean:.4f}"]
            if change := summary.changes.get(name, {}).get(metric):
                row += [f"{change.mean:+.4f}", interval(change, "+"), p_value(change.p_value)]
            elif not comparison.challengers:
                row.append(interval(means[metric]))
            rows.append(row)
    first = ("Queries", "Ranker", comparison.metric) if summaries else ("Metric", "Ranker", "Mean")
    rest = ("Change", "95% interval", "p") if comparison.challengers else ("95% interval",)
    print_table((*first, *rest), rows, numeric_from=2)


def print_comparison(comparison: "Comparison", kind: str) -> None:
    from rerank_trainer.reports.wording import TESTS, scope

    say(f"On {scope(comparison, kind)}:")
    print_summaries(comparison)
    if len(comparison.by_type) > 1:
        say("")
        print_summaries(comparison, comparison.by_type)
    for name, lists in comparison.to_json()["queries"].items():
        for way, queries in lists.items():
            if shown := queries[:N_QUERIES_PRINTED]:
                say("")
                rows = [
                    (query["query"], f"{query['before']:.4f}", f"{query['after']:.4f}") for query in shown
                ]
                print_table((f"Most {way}", comparison.baseline, name), rows)
    say(f"\n{comparison.convention}")
    if comparison.challengers:
        say(TESTS.format(baseline=comparison.baseline))


def check_report_path(path: Path | None, *model_folders: Path) -> None:
    if path:
        check_writable(path)
    if path and (path.is_dir() or path.suffix.lower() not in (".html", ".htm")):
        raise RerankError(f"--report is {path}; expected a file name that ends in .html.")
    if path and any(path.resolve().is_relative_to(folder.resolve()) for folder in model_folders):
        raise RerankError(
            f"--report {path} is inside the model's folder, which holds the model alone. Move it."
        )


def save_report(
    path: Path,
    source: DataOptions,
    models: Mapping[str, "Model"],
    comparison: "Comparison | None",
    kind: str,
    journal: "Journal | None" = None,
) -> None:
    from rerank_trainer.reports.page import write_report

    def find_titles(doc_ids: list[str]) -> dict[str, str]:
        if not doc_ids or not source.config.is_file():
            return {}
        from rerank_trainer.reports.titles import fetch_titles

        try:
            config = source.load_config()
            return fetch_titles(config, doc_ids) if config.opensearch else {}
        except RerankError as error:
            note(f"The report shows ids in place of titles. {error}")
            return {}

    write_report(path, models, comparison, kind=kind, journal=journal, find_titles=find_titles)
    note(f"Wrote the report to {path}.")
