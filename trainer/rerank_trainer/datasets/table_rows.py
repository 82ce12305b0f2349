"""A table's columns, by the part that they play."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from rerank_trainer.datasets.dataset import RankingDataset


class TableRows(NamedTuple):
    """In the file's order. `features` and `doc_ids` bear the file's names for them.

    Attributes:
        numbers: Further fields of the dataset that have a number for each row.
        facts: Its `categorical` and `provenance`.
    """

    features: pl.DataFrame
    feature_names: Sequence[str]
    labels: np.ndarray
    qid: pl.Series
    queries: pl.Series | None
    doc_ids: pl.Series | None
    further_labels: dict[str, np.ndarray]
    numbers: dict[str, np.ndarray]
    facts: dict[str, Any]

    def to_dataset(self) -> RankingDataset:
        return RankingDataset.from_rows(
            matrix_of(self.features) if self.feature_names else np.empty((len(self.labels), 0)),
            self.labels,
            self.qid.to_numpy(),
            self.feature_names,
            queries=None if self.queries is None else self.queries.to_numpy(),
            doc_ids=None if self.doc_ids is None else self.doc_ids.to_numpy(),
            further_labels=self.further_labels,
            **self.numbers,
            **self.facts,
        )


def matrix_of(frame: pl.DataFrame) -> np.ndarray:
    """Return float32 rows, with NaN for an empty cell."""
    return frame.cast(pl.Float32).to_numpy(order="c", writable=True)
