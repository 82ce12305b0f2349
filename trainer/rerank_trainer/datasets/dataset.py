"""The table that every learner and metric reads."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rerank_trainer.datasets.stored import Rows, Stored

# Starts the name of a file's column of further labels.
LABEL_PREFIX = "label."


@dataclass(frozen=True)
class RankingDataset:
    """Labelled feature rows, with each query's rows next to each other.

    Attributes:
        features: float32[n_rows, n_features], C order. Missing is NaN. Those of a streamed file are
            `Stored`, and so are its document ids.
        labels: float64[n_rows], finite, on the judgments' own scale.
        offsets: int64[n_queries + 1]; query `q` owns rows `offsets[q]:offsets[q + 1]`, at least one.
        query_ids: [n_queries], distinct.
        queries: [n_queries] query texts, where known.
        doc_ids: [n_rows] texts, where known.
        first_stage_scores: float32[n_rows], where known.
        weights: float64[n_rows], how much each judgment counts; None means equally.
        further_labels: float64[n_rows] by name, such as "purchase". NaN is unknown.
        categorical: Names of the features whose values are category codes.
        provenance: JSON facts about how the features were logged (their definitions, the OpenSearch
            version). It travels through feature files into the model; empty for other tools' files.
    """

    features: Rows
    labels: np.ndarray
    offsets: np.ndarray
    feature_names: tuple[str, ...]
    query_ids: np.ndarray
    queries: np.ndarray | None = None
    doc_ids: Rows | None = None
    first_stage_scores: np.ndarray | None = None
    weights: np.ndarray | None = None
    further_labels: dict[str, np.ndarray] = field(default_factory=dict)
    categorical: tuple[str, ...] = ()
    provenance: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_rows(
        cls,
        features: Rows,
        labels: np.ndarray,
        qid: np.ndarray,
        feature_names: Sequence[str],
        *,
        queries: np.ndarray | None = None,
        **rest: Any,
    ) -> "RankingDataset":
        """Group rows in any order by `qid`. Here `queries`, like `qid`, has one entry per row.

        Queries keep the order of their first rows. Rows that are already grouped are not copied.
        """
        starts = np.flatnonzero(np.r_[len(qid) > 0, qid[1:] != qid[:-1]])
        _, first_run, query_of_run = np.unique(qid[starts], return_index=True, return_inverse=True)
        first_rows = starts[np.sort(first_run)]
        dataset = cls(
            features=features if isinstance(features, Stored) else np.ascontiguousarray(features, np.float32),
            labels=np.ascontiguousarray(labels, dtype=np.float64),
            offsets=np.r_[starts, len(qid)].astype(np.int64),
            feature_names=tuple(feature_names),
            query_ids=qid[first_rows],
            queries=None if queries is None else queries[first_rows],
            **rest,
        )
        if len(first_run) == len(starts):
            return dataset
        key = np.repeat(first_run[query_of_run], dataset.sizes)
        return dataset._with_rows(np.argsort(key, kind="stable"), np.unique(key, return_counts=True)[1])

    @property
    def n_rows(self) -> int:
        return len(self.labels)

    @property
    def n_queries(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> np.ndarray:
        """Rows per query."""
        return np.diff(self.offsets)

    def varies(self, values: np.ndarray) -> np.ndarray:
        """Return, for each query, whether its rows' known values differ."""
        return np.fmax.reduceat(values, self.offsets[:-1]) > np.fmin.reduceat(values, self.offsets[:-1])

    def take(self, chosen: np.ndarray) -> "RankingDataset":
        """Return the queries where the boolean array `chosen` is true."""
        return replace(
            self._with_rows(np.flatnonzero(np.repeat(chosen, self.sizes)), self.sizes[chosen]),
            query_ids=self.query_ids[chosen],
            queries=None if self.queries is None else self.queries[chosen],
        )

    def between(self, first: int, stop: int) -> "RankingDataset":
        """Return a run of queries, without copying."""
        return replace(
            self._with_rows(slice(self.offsets[first], self.offsets[stop]), self.sizes[first:stop]),
            query_ids=self.query_ids[first:stop],
            queries=None if self.queries is None else self.queries[first:stop],
        )

    def in_memory(self) -> "RankingDataset":
        doc_ids = None if self.doc_ids is None else np.asarray(self.doc_ids)
        return replace(self, features=np.asarray(self.features), doc_ids=doc_ids)

    def _with_rows(self, rows: np.ndarray | slice, sizes: np.ndarray) -> "RankingDataset":
        per_row = ("features", "labels", "doc_ids", "first_stage_scores", "weights")
        taken = {name: values[rows] for name in per_row if (values := getattr(self, name)) is not None}
        if isinstance(self.doc_ids, Stored) and isinstance(taken["features"], Stored):  # of the same file
            taken["doc_ids"] = replace(self.doc_ids, rows=taken["features"].rows)
        taken["further_labels"] = {name: values[rows] for name, values in self.further_labels.items()}
        return replace(self, offsets=np.r_[0, np.cumsum(sizes)].astype(np.int64), **taken)


def even_cuts(offsets: np.ndarray, n_runs: int) -> np.ndarray:
    """Return where to cut queries into runs of about equally many rows. A run may be empty.

    >>> even_cuts(np.array([0, 6, 8, 10, 12]), 2).tolist()
    [0, 1, 4]
    """
    return np.searchsorted(offsets, np.linspace(offsets[0], offsets[-1], n_runs + 1))


def fingerprint(parts: Sequence[RankingDataset], *settings: object) -> str:
    """Return a hash of all that a learner reads."""
    digest = hashlib.sha256(repr((settings, parts[0].feature_names, parts[0].categorical)).encode())
    for part in parts:
        if isinstance(features := part.features, Stored):
            digest.update(repr((features.identity, features.columns)).encode())
            features = features.rows
        for array in (features, part.labels, part.offsets, part.weights, *part.further_labels.values()):
            digest.update(b"" if array is None else np.ascontiguousarray(array).data)
    return digest.hexdigest()[:32]
