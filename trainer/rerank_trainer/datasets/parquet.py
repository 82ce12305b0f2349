"""Our Parquet feature files: one row per judgment, and a `feature.NAME` column per feature."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from rerank_trainer.datasets.dataset import LABEL_PREFIX, RankingDataset
from rerank_trainer.datasets.file_header import KEY, FileHeader, damaged

_PREFIX = "feature."  # so that a feature may be called "label" or "weight"
_OPTIONAL = {
    "queries": ("query", pl.String),
    "doc_ids": ("doc_id", pl.String),
    "first_stage_scores": ("first_stage_score", pl.Float32),
    "weights": ("weight", pl.Float64),
}


def write_parquet(dataset: RankingDataset, path: Path) -> None:
    query_of_row = np.repeat(np.arange(dataset.n_queries), dataset.sizes)
    columns = [pl.Series("query_id", list(map(str, dataset.query_ids)), pl.String).gather(query_of_row)]
    for field, (name, dtype) in _OPTIONAL.items():
        if (values := getattr(dataset, field)) is not None:
            column = pl.Series(name, values.tolist(), dtype, strict=False)
            columns.append(column.gather(query_of_row) if field == "queries" else column)
    columns.append(pl.Series("label", dataset.labels))
    columns += [pl.Series(LABEL_PREFIX + name, values) for name, values in dataset.further_labels.items()]
    columns += [
        pl.Series(_PREFIX + name, dataset.features[:, n]) for n, name in enumerate(dataset.feature_names)
    ]
    pl.DataFrame(columns).write_parquet(path, metadata={KEY: FileHeader.of(dataset).to_json()})


def further_labels_of(frame: pl.DataFrame) -> dict[str, np.ndarray]:
    return {
        column.name.removeprefix(LABEL_PREFIX): column.cast(pl.Float64).to_numpy(writable=True)
        for column in frame
        if column.name.startswith(LABEL_PREFIX)
    }


def our_dataset(frame: pl.DataFrame, header_json: str, path: Path) -> RankingDataset:
    header = FileHeader.parse(header_json, path)
    try:
        features = np.empty((frame.height, len(header.feature_names)), np.float32)
        for n, name in enumerate(header.feature_names):
            features[:, n] = frame.get_column(_PREFIX + name).to_numpy()
        labels, qid = frame["label"].cast(pl.Float64).to_numpy(writable=True), frame["query_id"].to_numpy()
        optional: dict[str, Any] = {
            field: frame[name].cast(dtype).to_numpy(writable=True)
            for field, (name, dtype) in _OPTIONAL.items()
            if name in frame.columns
        }
        optional["further_labels"] = further_labels_of(frame)
    except (pl.exceptions.PolarsError, ValueError) as error:
        raise damaged(path, "its columns are not those that its header names") from error
    if frame["query_id"].has_nulls() or not np.isfinite(labels).all():
        raise damaged(path, "a row has no query id or no label")
    return RankingDataset.from_rows(
        features,
        labels,
        qid,
        header.feature_names,
        categorical=tuple(header.categorical),
        provenance=header.provenance,
        **optional,
    )
