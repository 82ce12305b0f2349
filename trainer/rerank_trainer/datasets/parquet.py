"""Our Parquet feature files: one row per judgment, and a `feature.NAME` column per feature."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from rerank_trainer.datasets.dataset import LABEL_PREFIX, RankingDataset, even_cuts
from rerank_trainer.datasets.file_header import KEY, FileHeader, damaged
from rerank_trainer.datasets.stored import PIECE_CELLS, Stored
from rerank_trainer.datasets.table_rows import TableRows

_PREFIX = "feature."  # so that a feature may be called "label" or "weight"
_OPTIONAL = {
    "queries": ("query", pl.String),
    "doc_ids": ("doc_id", pl.String),
    "first_stage_scores": ("first_stage_score", pl.Float32),
    "weights": ("weight", pl.Float64),
}


def write_parquet(dataset: RankingDataset, path: Path) -> None:
    metadata = {KEY: FileHeader.of(dataset).to_json()}
    if not isinstance(dataset.features, Stored):
        _frame(dataset).write_parquet(path, metadata=metadata)
        return
    cuts = even_cuts(dataset.offsets, 1 + dataset.n_rows * len(dataset.feature_names) // PIECE_CELLS)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # Polars cannot add to a file
        parts = []
        for first, stop in itertools.pairwise(np.unique(cuts)):
            parts.append(Path(folder) / f"{first}.parquet")
            _frame(dataset.between(first, stop).in_memory()).write_parquet(parts[-1], compression="lz4")
        pl.scan_parquet(parts, glob=False).sink_parquet(path, metadata=metadata)


def _frame(dataset: RankingDataset) -> pl.DataFrame:
    query_of_row = np.repeat(np.arange(dataset.n_queries), dataset.sizes)
    columns = [pl.Series("query_id", list(map(str, dataset.query_ids)), pl.String).gather(query_of_row)]
    for field, (name, dtype) in _OPTIONAL.items():
        if (values := getattr(dataset, field)) is not None:
            column = pl.Series(name, values.tolist(), dtype, strict=False)
            columns.append(column.gather(query_of_row) if field == "queries" else column)
    columns.append(pl.Series("label", dataset.labels))
    columns += [pl.Series(LABEL_PREFIX + name, values) for name, values in dataset.further_labels.items()]
    features = np.asarray(dataset.features)
    columns += [pl.Series(_PREFIX + name, features[:, n]) for n, name in enumerate(dataset.feature_names)]
    return pl.DataFrame(columns)


def further_labels_of(frame: pl.DataFrame) -> dict[str, np.ndarray]:
    return {
        column.name.removeprefix(LABEL_PREFIX): column.cast(pl.Float64).to_numpy(writable=True)
        for column in frame
        if column.name.startswith(LABEL_PREFIX)
    }


def our_rows(frame: pl.DataFrame, header_json: str, path: Path) -> TableRows:
    header = FileHeader.parse(header_json, path)
    try:
        features = pl.DataFrame([frame[_PREFIX + name].cast(pl.Float32) for name in header.feature_names])
        labels, qid = frame["label"].cast(pl.Float64).to_numpy(writable=True), frame["query_id"]
        optional = {
            field: frame[name].cast(dtype)
            for field, (name, dtype) in _OPTIONAL.items()
            if name in frame.columns
        }
        further_labels = further_labels_of(frame)
    except (pl.exceptions.PolarsError, ValueError) as error:
        raise damaged(path, "its columns are not those that its header names") from error
    if qid.has_nulls() or not np.isfinite(labels).all():
        raise damaged(path, "a row has no query id or no label")
    return TableRows(
        features=features,
        feature_names=header.feature_names,
        labels=labels,
        qid=qid,
        queries=optional.pop("queries", None),
        doc_ids=optional.pop("doc_ids", None),
        further_labels=further_labels,
        numbers={field: column.to_numpy(writable=True) for field, column in optional.items()},
        facts={"categorical": tuple(header.categorical), "provenance": header.provenance},
    )
