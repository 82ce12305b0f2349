"""The queries whose features one process holds."""

from dataclasses import dataclass, replace

import numpy as np

from rerank_trainer.datasets.dataset import RankingDataset, even_cuts
from rerank_trainer.datasets.stored import Rows


@dataclass(frozen=True)
class Share:
    """`offsets` are those of all queries, and `features` those of the queries from `first` to `stop`."""

    offsets: np.ndarray
    first: int
    stop: int
    features: Rows

    @classmethod
    def of(cls, dataset: RankingDataset) -> "Share":
        return cls(dataset.offsets, 0, dataset.n_queries, dataset.features)

    def divided(self, rank: int, n_workers: int) -> "Share":
        """Return a worker's part of a whole."""
        first, stop = even_cuts(self.offsets, n_workers)[rank : rank + 2]
        return Share(self.offsets, first, stop, self.features[self.offsets[first] : self.offsets[stop]])

    def in_memory(self) -> "Share":
        return replace(self, features=np.asarray(self.features))

    def holds(self, queries: np.ndarray) -> np.ndarray:
        return (self.first <= queries) & (queries < self.stop)

    def rows_of(self, queries: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the features of some queries that are held."""
        ends, starts = sizes.cumsum(), self.offsets[queries] - self.offsets[self.first]
        return np.asarray(self.features).take(
            np.repeat(starts - ends + sizes, sizes) + np.arange(ends[-1]), axis=0
        )
