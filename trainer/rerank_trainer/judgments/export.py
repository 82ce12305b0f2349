"""Write judgments for the Workbench, trec_eval or a spreadsheet."""

import json
from pathlib import Path
from typing import Any, Literal

import polars as pl

from rerank_server.core.errors import RerankError
from rerank_server.core.files import replacing
from rerank_trainer.judgments.merging import Judgments, average

Format = Literal["workbench", "trec", "csv", "parquet"]

SUFFIXES: dict[str, Format] = {
    ".json": "workbench",
    ".qrels": "trec",
    ".txt": "trec",
    ".csv": "csv",
    ".parquet": "parquet",
}
WORKBENCH_LIMIT = 10_000  # index.mapping.nested_objects.limit, which counts queries and ratings

_GRADE_TEXT = pl.col("grade").cast(pl.String).str.strip_suffix(".0")


def write_judgments(judgments: Judgments, path: Path, to: Format | None = None) -> list[str]:
    """Write in the format `to`, or else the one that the suffix implies. Return notes for the user."""
    writers = {
        "workbench": _write_workbench,
        "trec": _write_trec,
        "csv": _write_csv,
        "parquet": _write_parquet,
    }
    return writers[format_for(path, to)](judgments.table, path)


def format_for(path: Path, to: Format | None = None) -> Format:
    if (to := to or SUFFIXES.get(path.suffix.lower())) is None:
        raise RerankError(
            f"{path}: end the name with {', '.join(SUFFIXES)}, or choose the format with --format."
        )
    if path.suffix.lower() == ".gz":
        raise RerankError(f"{path}: judgments are written uncompressed. Leave out .gz.")
    return to


def workbench_document(table: pl.DataFrame, name: str) -> dict[str, Any]:
    """Return the body of an import. Text is its only key, so queries that share one are merged."""
    if (nameless := table.filter(pl.col("query").is_null())).height:
        raise RerankError(
            f"{nameless['where'][0]}: query {nameless['query_id'][0]} has no text for the Workbench. "
            "Name a file of query texts with --queries."
        )
    ratings = pl.struct(docId="doc_id", rating=_GRADE_TEXT).alias("ratings")  # it refuses a JSON number
    entries = average(table, "query").group_by("query", maintain_order=True).agg(ratings)
    return {"name": name, "type": "IMPORT_JUDGMENT", "judgmentRatings": entries.to_dicts()}


def _write_workbench(table: pl.DataFrame, path: Path) -> list[str]:
    document = workbench_document(table, path.stem)
    with replacing(path) as draft:
        draft.write_text(json.dumps(document, ensure_ascii=False, indent=1) + "\n", encoding="utf-8")
    notes = []
    entries = document["judgmentRatings"]
    if n_merged := table["query_id"].n_unique() - len(entries):
        notes.append(f"Queries that share their text with an earlier one were merged into it: {n_merged:,}.")
    if (size := sum(1 + len(entry["ratings"]) for entry in entries)) > WORKBENCH_LIMIT:
        notes.append(
            f"The list has {size:,} queries and ratings. To import more than {WORKBENCH_LIMIT:,}, "
            "index.mapping.nested_objects.limit of the Workbench's judgment index may have to be raised."
        )
    return notes


def _write_trec(table: pl.DataFrame, path: Path) -> list[str]:
    if (spaced := table.filter(pl.col("doc_id").str.contains(r"[\s\x1c-\x1f]"))).height:
        raise RerankError(
            f'{spaced["where"][0]}: document id "{spaced["doc_id"][0]}" has a space, which TREC qrels '
            "cannot hold. Convert to CSV or Workbench JSON."
        )
    notes = []
    if table["query_id"].str.contains(r"[^\w.:/-]").any():  # texts that stand in for ids
        numbers = {
            query_id: str(n) for n, query_id in enumerate(table["query_id"].unique(maintain_order=True), 1)
        }
        table = table.with_columns(pl.col("query_id").replace_strict(numbers))
        notes.append("The queries were numbered from 1, since their ids do not fit TREC qrels.")
    if (table["grade"] % 1 != 0).any():
        notes.append(
            "Some grades are fractions. They are written as they are, but trec_eval reads whole numbers."
        )
    with replacing(path) as draft:
        qrels = table.select("query_id", pl.lit(0), "doc_id", _GRADE_TEXT)
        qrels.write_csv(draft, separator=" ", include_header=False, quote_style="never")
        if (topics := table.select("query_id", "query").drop_nulls().unique(maintain_order=True)).height:
            beside = path.with_suffix(".queries.tsv")
            with replacing(beside) as topics_draft:
                _defuse(topics).write_csv(topics_draft, separator="\t")
            notes.append(f"Qrels hold no query text. The texts are in {beside}.")
    return notes


def _write_parquet(table: pl.DataFrame, path: Path) -> list[str]:
    with replacing(path) as draft:
        table.drop("where").write_parquet(draft)
    return []


def _write_csv(table: pl.DataFrame, path: Path) -> list[str]:
    unneeded = ["where"]
    if not table["query"].count():
        unneeded.append("query")
    elif table["query_id"].equals(table["query"]):
        unneeded.append("query_id")
    with replacing(path) as draft:
        cells = _defuse(table.drop(unneeded)).with_columns(_GRADE_TEXT)
        # Excel reads UTF-8 only behind a byte-order mark, which other programs take for part of the header.
        accented = cells.select(
            pl.any_horizontal(pl.all().cast(pl.String).str.contains(r"[^\x00-\x7f]").any())
        )
        cells.write_csv(draft, include_bom=accented.item())
    return []


def _defuse(table: pl.DataFrame) -> pl.DataFrame:
    """Put an apostrophe before text that a spreadsheet would run as a formula. `Table.text` takes it off."""
    return table.with_columns(pl.col(pl.String).str.replace(r"^('*[-=+@])", "'${1}"))
