"""A table of features, as a notebook or a warehouse query writes it."""

import polars as pl

from rerank_server.core.errors import RerankError
from rerank_trainer.datasets.columns import fold, no_column
from rerank_trainer.datasets.file_header import KEY
from rerank_trainer.datasets.parquet import further_labels_of, our_rows
from rerank_trainer.datasets.table_rows import TableRows
from rerank_trainer.datasets.tables import TRUTH, Table, TableOptions

# Row numbers would give the label away in a file that is sorted by it.
_NOT_FEATURES = {"", "unnamed0", "index", "indexlevel0", "id", "uid", "split", "fold"}


def rows_of_table(table: Table, options: TableOptions) -> TableRows:
    """Every numeric column that is not an id or the label is a feature. An empty cell is missing."""
    path = table.path
    if KEY in table.metadata:
        return our_rows(table.frame, table.metadata[KEY], path)
    columns = table.frame.columns
    query, doc = table.find("query"), table.find("doc", options.doc_column)
    if (qid := table.find("query_id", options.query_column) or query) is None:
        raise no_column(path, columns, "query")
    if (label := table.find("label", next(iter(options.grade_columns), None))) is None:
        raise no_column(path, columns, "label")
    if table.frame.is_empty():
        raise RerankError(f"{path} has no rows. Check the step that wrote it.")
    further = table.label_columns(label)
    others = [
        name
        for name in columns
        if name not in (qid, query, doc, label, *further) and fold(name) not in _NOT_FEATURES
    ]
    comma = table.uses_decimal_comma([label, *further, *others], options.decimal_comma)
    qids, labels = table.ids(qid), table.numbers(label, decimal_comma=comma)[0]
    table.refuse(qids.is_null(), qid, "every row needs its query")
    table.refuse(~labels.is_finite().fill_null(False), label, "expected a number. Remove the unjudged rows")
    features = {name: values for name in others if (values := _feature(table, name, comma)) is not None}
    texts = [name for name in others if name not in features]
    return TableRows(
        features=pl.DataFrame(features),
        feature_names=list(features),
        labels=labels.to_numpy(writable=True),
        qid=qids,
        queries=None if query is None else table.text(query),
        doc_ids=None if doc is None else table.ids(doc).fill_null(""),
        further_labels=further_labels_of(pl.DataFrame(table.further_labels(further, decimal_comma=comma))),
        numbers={},
        facts={"provenance": {"ignored_columns": texts} if texts else {}},
    )


def _feature(table: Table, name: str, decimal_comma: bool) -> pl.Series | None:
    """Return the column's values, or None for text. A typo among numbers must not cost the whole column."""
    column = table.frame.get_column(name)
    if column.dtype != pl.String:
        return column if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null) else None
    numbers, words = table.numbers(name, decimal_comma=decimal_comma)
    truth = words.str.to_lowercase().replace_strict(TRUTH, default=None, return_dtype=pl.Float64)
    numbers, bad = numbers.fill_null(truth), words.is_not_null() & truth.is_null()
    if bad.sum() > numbers.count():
        return None
    table.refuse(bad, name, "expected a number, or an empty cell for a missing value")
    return numbers
