"""Reads which queries are for training, validation and test."""

from pathlib import Path

from rerank_server.core.errors import RerankError
from rerank_trainer.datasets.columns import no_column
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.table_files import read_table
from rerank_trainer.datasets.tables import TableOptions


def read_split(path: Path, dataset: RankingDataset) -> dict[str, str]:
    """Return "train", "valid" or "test" by query id, from a table of `split` and the query's id or text."""
    table = read_table(path, TableOptions())
    by_id = table.find("query_id")
    if (key := by_id or table.find("query")) is None or (split := table.find("split")) is None:
        raise no_column(path, table.frame.columns, "split" if key else "query_id")
    keys, parts = table.ids(key), table.splits(split)
    first = dict(zip(keys.reverse(), parts.reverse(), strict=True))
    table.refuse(keys.replace_strict(first) != parts, split, "this query is in another part above")
    names = dataset.query_ids if by_id or dataset.queries is None else dataset.queries
    found = {
        i: first[str(name)]
        for i, name in zip(dataset.query_ids.tolist(), names, strict=True)
        if first.get(str(name))
    }
    if not found:
        raise RerankError(
            f"{path} names none of the queries, such as {names[:3].tolist()}. Check its {key} column."
        )
    return found
