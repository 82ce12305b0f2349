"""The account of a log's records: each is used, or left out for one reason."""

from collections import defaultdict

import polars as pl

from rerank_trainer.judgments.merging import N_EXAMPLES, Dropped


class Ledger:
    """Collects records by their `row` in the log, and cites the first of each kind."""

    def __init__(self, records: pl.DataFrame) -> None:
        self._places = records.select("source", "place")
        self._dropped: dict[str, list[pl.Series]] = defaultdict(list)
        self._noted: dict[str, list[pl.Series]] = defaultdict(list)

    def drop(self, records: pl.DataFrame, reason: str, unusable: pl.Expr) -> pl.DataFrame:
        """Return the other records."""
        if not (lost := records.select(unusable.fill_null(False)).to_series()).any():
            return records
        self._dropped[reason].append(records["row"].filter(lost))
        return records.filter(~lost)

    def note(self, records: pl.DataFrame, remark: str, odd: pl.Expr) -> None:
        """Count records that are used all the same."""
        if len(rows := records.select(pl.col("row").filter(odd)).to_series()):
            self._noted[remark].append(rows)

    @property
    def dropped(self) -> dict[str, Dropped]:
        return self._cite(self._dropped)

    @property
    def noted(self) -> dict[str, Dropped]:
        return self._cite(self._noted)

    def _cite(self, kinds: dict[str, list[pl.Series]]) -> dict[str, Dropped]:
        cited = {}
        for kind, parts in kinds.items():
            rows = pl.concat(parts)
            first = self._places[rows.bottom_k(N_EXAMPLES).sort()]
            cited[kind] = Dropped(len(rows), tuple(map(", ".join, first.rows())))
        return dict(sorted(cited.items(), key=lambda item: (-item[1].count, item[0])))
