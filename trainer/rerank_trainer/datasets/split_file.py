"""Reads a table of facts about queries: their part of the split, their group and their type."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import polars as pl

from rerank_server.core.errors import RerankError, suggest
from rerank_trainer.datasets.columns import fold
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.splits import fold_query
from rerank_trainer.datasets.table_files import read_table
from rerank_trainer.datasets.tables import TableOptions

_COLUMNS = {"splits": ("split",), "groups": ("group", "querygroup"), "types": ("type", "querytype")}


def with_split(
    dataset: RankingDataset,
    path: Path,
    type_column: str | None = None,
    note: Callable[[str], None] = lambda text: None,
) -> RankingDataset:
    """Add "splits", "groups" and "types" by query id to the provenance. The table has ids or texts."""
    table = read_table(path, TableOptions())
    by_id, columns = table.find("query_id"), table.frame.columns
    if (key := by_id or table.find("query")) is None:
        raise RerankError(
            f"{path} has no column named query_id or query. Rename one of: {', '.join(columns)}."
        )
    wanted = _COLUMNS | ({"types": (fold(type_column),)} if type_column else {})
    found = {fact: column for fact, names in wanted.items() for column in columns if fold(column) in names}
    if type_column and "types" not in found:
        raise RerankError(
            f'{path}: --by is "{type_column}", but no column is. {suggest(type_column, columns)}'
        )
    if not found:
        raise RerankError(f"{path} has no column named split, group or type. Add one.")
    keys, names, facts = table.ids(key), list(map(str, dataset.query_ids)), {}
    if not by_id:
        keys = keys.map_elements(fold_query, return_dtype=pl.String)
        names = [
            fold_query(str(text))
            for text in (dataset.query_ids if dataset.queries is None else dataset.queries)
        ]
    for fact, column in found.items():
        cells = table.splits(column) if fact == "splits" else table.text(column)
        first = dict(zip(keys.reverse(), cells.reverse(), strict=True))
        table.refuse(keys.replace_strict(first) != cells, column, "this query has another value above")
        pairs = zip(dataset.query_ids.tolist(), map(first.get, names), strict=True)
        facts[fact] = {query_id: cell for query_id, cell in pairs if cell}
    if not any(facts.values()):
        raise RerankError(f"{path} names none of the queries, such as {names[:3]}. Check its {key} column.")
    if len(strays := (~keys.is_in(names)).arg_true()):
        note(
            f"{len(strays):,} rows of the split name no query of the data, the first at "
            f"{table.where(strays[0])}."
        )
    if "splits" in facts and (n_unlisted := dataset.n_queries - len(facts["splits"])):
        note(f"{n_unlisted:,} queries have no part in {path}, and count as training queries.")
    return replace(dataset, provenance=dataset.provenance | facts)
