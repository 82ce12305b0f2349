"""`rerank judgments`, and the options that every verb which reads judgments shares."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import App, Parameter

from rerank_cli.output import JsonFlag, note, print_json, print_table, say
from rerank_server.core.errors import RerankError

if TYPE_CHECKING:
    from rerank_trainer.judgments import Dropped, Judgments

judgments_app = App(name="judgments", help="Inspect and convert judgment lists, or make one from clicks.")
judgments_app.command(
    "rerank_cli.commands.clicks:from_clicks",
    name="from-clicks",
    help="Make judgments from a log of searches and clicks.",
)

MOST_GRADES_SHOWN = 12
DEFAULT_CONFIG = Path("rerank.yaml")

Sources = Annotated[list[Path], Parameter(negative="")]
OutputFormat = Annotated[
    Literal["workbench", "trec", "csv", "parquet"] | None,
    Parameter(name="--format", help="By default the suffix tells: .json, .qrels or .txt, .csv, .parquet."),
]
ConfigPath = Annotated[Path, Parameter(help="The rerank.yaml to use.")]


@Parameter(name="*", group="Reading judgments")
@dataclass(frozen=True, kw_only=True)
class JudgmentOptions:
    """How to read judgment files, where they do not show it themselves.

    Attributes:
        query_column: Column of the query text.
        query_id_column: Column of the query id.
        doc_column: Column of the document id.
        grade_column: Column of the grade. Repeat it if each rater has a column.
        queries: File of query ids and texts, for judgments that have only ids.
        grade_map: Grades of words, as in "good=2,fair=1,bad=0".
        sheet: Sheet of a workbook.
        encoding: Encoding of text that is neither Unicode nor Windows-1252, such as shift_jis.
        decimal_comma: Whether 1,250 is 1.25 or 1250.
    """

    query_column: str | None = None
    query_id_column: str | None = None
    doc_column: str | None = None
    grade_column: Annotated[list[str] | None, Parameter(negative="")] = None
    queries: Path | None = None
    grade_map: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    decimal_comma: bool | None = None

    def read(self, paths: Sequence[Path], config: Path = DEFAULT_CONFIG) -> "Judgments":
        """The config is opened only if a source is a Workbench list on its cluster."""
        from rerank_trainer.judgments import read_judgments

        def fetch(wanted: str) -> dict[str, Any]:
            from rerank_server.config import load_config
            from rerank_trainer.cluster.connection import Cluster
            from rerank_trainer.cluster.workbench import fetch_list

            return fetch_list(Cluster(load_config(config)), wanted)

        options: dict[str, Any] = {**vars(self), "grade_map": self.grade_map and _grade_map(self.grade_map)}
        return read_judgments(paths, **options, fetch_list=fetch)


DEFAULT_OPTIONS = JudgmentOptions()


def note_dropped(dropped: "Mapping[str, Dropped]") -> None:
    """Say on stderr which rows were not used, and why."""
    from rerank_trainer.judgments.merging import MERGED

    for reason, rows in dropped.items():
        more = "; ..." if rows.count > len(rows.examples) else ""
        examples = f" ({'; '.join(rows.examples)}{more})" if rows.examples else ""
        if reason == MERGED:
            note(f"Further grades of a query and document, merged into its mean: {rows.count:,}{examples}")
        else:
            note(f"Left out {rows.count:,} {'row' if rows.count == 1 else 'rows'}: {reason}{examples}")


def refuse_to_overwrite(out: Path, sources: Sequence[Path]) -> None:
    if out.resolve() in {source.resolve() for source in sources}:
        raise RerankError(f"{out} is one of the files to read. Give --out another name.")


@judgments_app.command
def show(
    sources: Sources,
    /,
    *,
    config: ConfigPath = DEFAULT_CONFIG,
    options: JudgmentOptions = DEFAULT_OPTIONS,
    json: JsonFlag = False,
) -> None:
    """Show what is read from judgment files, and what is left out.

    Args:
        sources: Judgment files, or workbench:NAME for a list on the config's cluster. Several are merged.
    """
    judgments = options.read(sources, config)
    note_dropped(judgments.dropped)
    summary = _summary(judgments)
    if json:
        print_json(summary)
        return
    for source in judgments.sources:
        say(source)
    say("Rows read: {n_read:,}. Judgments: {n_judgments:,}. Queries: {n_queries:,}.".format_map(summary))
    if n_nameless := summary["n_queries_without_text"]:
        say(f"Queries without text: {n_nameless:,}. To search for them, name their file with --queries.")
    if judgments.words:
        say("Words: " + ", ".join(f"{word} = {grade:g}" for word, grade in judgments.words.items()))
    say(f"Gain: {summary['gain']}")
    if len(grades := list(summary["grades"])) > MOST_GRADES_SHOWN:
        say(f"Grades: {len(grades):,} values from {grades[0]} to {grades[-1]}")
    else:
        print_table(("Grade", "Judgments"), [(grade, f"{n:,}") for grade, n in summary["grades"].items()])


@judgments_app.command
def convert(
    sources: Sources,
    /,
    *,
    out: Path,
    to: OutputFormat = None,
    config: ConfigPath = DEFAULT_CONFIG,
    options: JudgmentOptions = DEFAULT_OPTIONS,
    json: JsonFlag = False,
) -> None:
    """Write judgments as a Workbench list, TREC qrels, CSV or Parquet.

    Args:
        sources: Judgment files, or workbench:NAME for a list on the config's cluster. Several are merged.
        out: File to write.
    """
    from rerank_trainer.judgments.export import write_judgments

    refuse_to_overwrite(out, sources)
    judgments = options.read(sources, config)
    note_dropped(judgments.dropped)
    for remark in write_judgments(judgments, out, to):
        note(remark)
    if json:
        print_json({**_summary(judgments), "out": str(out)})
    else:
        say(f"Wrote {judgments.table.height:,} judgments to {out}.")


def _summary(judgments: "Judgments") -> dict[str, Any]:
    from rerank_trainer.datasets.gains import choose_gain

    table = judgments.table
    queries = table.unique("query_id")
    counts = (table["grade"] + 0.0).value_counts().sort("grade")  # adding 0 turns -0 into 0
    return {
        "n_queries": queries.height,
        "n_judgments": table.height,
        "grades": {str(grade).removesuffix(".0"): count for grade, count in counts.iter_rows()},
        "gain": choose_gain(table["grade"].to_numpy()).description,
        "words": judgments.words,
        "n_queries_without_text": queries["query"].null_count(),
        "n_read": judgments.n_read,
        "dropped": {reason: vars(rows) for reason, rows in judgments.dropped.items()},
        "sources": judgments.sources,
    }


def _grade_map(text: str) -> dict[str, float]:
    try:
        grades = {word: float(grade) for word, grade in (pair.rsplit("=", 1) for pair in text.split(","))}
    except ValueError:
        grades = {}
    if not grades or not all(map(math.isfinite, grades.values())):
        raise RerankError(f'--grade-map is "{text}"; expected words and numbers, as in "good=2,bad=0".')
    return grades
