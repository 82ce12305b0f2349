"""Reads a table of facts about queries: their part of the split, their group and their type."""

from dataclasses import replace
from pathlib import Path

from rerank_server.core.errors import RerankError, suggest
from rerank_trainer.datasets.columns import fold, no_column
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.table_files import read_table
from rerank_trainer.datasets.tables import TableOptions

_COLUMNS = {"splits": ("split",), "groups": ("group", "querygroup"), "types": ("type", "querytype")}


def with_split(dataset: RankingDataset, path: Path, type_column: str | None = None) -> RankingDataset:
    """Add "splits", "groups" and "types" by query id to the provenance. The table has ids or texts."""
    table = read_table(path, TableOptions())
    by_id, columns = table.find("query_id"), table.frame.columns
    if (key := by_id or table.find("query")) is None:
        raise no_column(path, columns, "query_id")
    wanted = _COLUMNS | ({"types": (fold(type_column),)} if type_column else {})
    found = {fact: column for fact, names in wanted.items() for column in columns if fold(column) in names}
    if type_column and "types" not in found:
        raise RerankError(
            f'{path}: --by is "{type_column}", but no column is. {suggest(type_column, columns)}'
        )
    if not found:
        raise RerankError(f"{path} has no column named split, group or type. Add one.")
    keys, facts = table.ids(key), {}
    names = dataset.query_ids if by_id or dataset.queries is None else dataset.queries
    for fact, column in found.items():
        cells = table.splits(column) if fact == "splits" else table.text(column)
        first = dict(zip(keys.reverse(), cells.reverse(), strict=True))
        table.refuse(keys.replace_strict(first) != cells, column, "this query has another value above")
        pairs = zip(dataset.query_ids.tolist(), map(first.get, map(str, names)), strict=True)
        facts[fact] = {query_id: cell for query_id, cell in pairs if cell}
    if not any(facts.values()):
        raise RerankError(
            f"{path} names none of the queries, such as {names[:3].tolist()}. Check its {key} column."
        )
    return replace(dataset, provenance=dataset.provenance | facts)
