"""What every format's reader hands over."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from rerank_server.core.errors import RerankError
from rerank_trainer.datasets.table_files import json_text, text_frame
from rerank_trainer.datasets.tables import MISSING

CONTEXT_PREFIX = "context."


@dataclass(frozen=True)
class Source:
    """One file's rows before any is dropped or merged.

    Attributes:
        description: The file and how it was understood.
        rows: `where`, `query_id`, `query`, `doc_id`, `grade`, and `word` for a grade that is not a number.
            All but `where` may be null. `weight`, `split`, `time_ms` and `context.KEY` columns are present
            if the file has them.
    """

    description: str
    rows: pl.DataFrame


class Rating(NamedTuple):
    """A row of a format that is not a table. The values are as JSON gives them."""

    where: str
    query: object
    doc_id: object = None
    grade: object = None
    query_id: object = None


def rating_rows(ratings: Iterable[Rating]) -> pl.DataFrame:
    cells = []
    for rating in ratings:
        if any(isinstance(value, list | dict) for value in rating):
            raise RerankError(
                f"{rating.where}: expected the query, the id and the grade to be single values."
            )
        cells.append([json_text(value) for value in rating])
    rows = text_frame(cells, Rating._fields)
    text = pl.col("grade")
    number = text.cast(pl.Float64, strict=False)
    return rows.select(pl.all().str.strip_chars().replace("", None)).with_columns(
        grade=number.fill_nan(None),
        word=pl.when(number.is_null() & ~text.str.to_lowercase().is_in(MISSING)).then(text),
    )
