"""Judgments in a table: spreadsheets, Quepid's CSV exports, BEIR, ESCI and WANDS."""

import polars as pl

from rerank_trainer.datasets.columns import NAMES, fold, no_column
from rerank_trainer.datasets.tables import Table, TableOptions
from rerank_trainer.judgments.source import CONTEXT_PREFIX, Source


def table_source(table: Table, options: TableOptions) -> Source:
    columns = table.frame.columns
    query, query_id = _query_columns(table, options)
    if (doc := table.find("doc", options.doc_column)) is None:
        raise no_column(table.path, columns, "doc")
    grades = _grade_columns(table, options)
    doc_ids = table.ids(doc)
    rounded = doc_ids.str.contains(r"^\d[.,]\d+E\+\d+$")
    table.refuse(rounded, doc, "a spreadsheet has rounded this id. Export it again with the column as text")
    nothing = pl.lit(None, pl.String)
    rows = table.positions.to_frame("position").select(
        where=pl.lit(f"{table.path}, {table.unit} ") + pl.col("position").cast(pl.String),
        query_id=nothing if query_id is None else table.ids(query_id),
        query=nothing if query is None else table.text(query),
        doc_id=doc_ids,
    )
    # After its rating, Quepid's detailed export has the documents' own fields, which may be called anything.
    weight, split = (None, None) if "Case ID" in columns else (table.find("weight"), table.find("split"))
    further = table.label_columns(*grades)
    comma = table.uses_decimal_comma([*grades, *further, *filter(None, [weight])], options.decimal_comma)
    if weight is not None and weight not in grades:
        weights, words = table.numbers(weight, decimal_comma=comma)
        bad = words.is_not_null() | (weights < 0) | weights.is_infinite()
        table.refuse(bad, weight, "expected 0 or more. Rename the column if it does not weigh the judgments")
        rows = rows.with_columns(weight=weights)
    if split is not None:
        rows = rows.with_columns(split=table.splits(split))
    if (time := table.find("time")) is not None:
        rows = rows.with_columns(time_ms=table.times_ms(time))
    context = [name for name in columns if name.lower().startswith(CONTEXT_PREFIX)]
    rows = rows.with_columns(
        table.text(name).alias(CONTEXT_PREFIX + name.partition(".")[2]) for name in context
    )
    rows = rows.with_columns(table.further_labels(further, decimal_comma=comma))
    rated = [table.numbers(name, decimal_comma=comma) for name in grades]
    rows = pl.concat(rows.with_row_index().with_columns(grade=grade, word=word) for grade, word in rated)
    if len(grades) > 1:  # each filled cell is a judgment, and a row with none is one unjudged row
        filled = pl.col("grade").is_not_null() | pl.col("word").is_not_null()
        unjudged = ~filled.any().over("index") & pl.col("index").is_first_distinct()
        rows = rows.filter(filled | unjudged).sort("index", maintain_order=True)
    used = ", ".join(
        name for name in (query_id, query, doc, *grades, weight, split, time, *context, *further) if name
    )
    return Source(f"{table.path} ({table.format}; columns {used})", rows.drop("index"))


def _query_columns(table: Table, options: TableOptions) -> tuple[str | None, str | None]:
    """Return the columns of the text and of the id, at least one of which exists."""
    query = table.find("query", options.query_column)
    if query is not None and fold(query) in NAMES["query_id"][0].split():
        return table.find("query"), query
    query_id = table.find("query_id", options.query_id_column)
    if query is None and query_id is None:
        raise no_column(table.path, table.frame.columns, "query")
    return query, query_id


def _grade_columns(table: Table, options: TableOptions) -> list[str]:
    if found := [name for named in options.grade_columns or [None] if (name := table.find("grade", named))]:
        return found
    columns = table.frame.columns
    judges = columns[2:]  # a Quepid book has a column for each judge
    is_book = [name.lower() for name in columns[:2]] in (["query", "docid"], ["query_text", "docid"])
    if is_book and judges and not {"position", "rank", "title"} & set(map(fold, judges)):
        return judges
    raise no_column(table.path, columns, "grade")
