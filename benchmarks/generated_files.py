"""Large generated feature files, written a part at a time and kept for the next run."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.generated import mslr_shaped
from rerank_server.core.files import replacing
from rerank_trainer.datasets.feature_files import write_feature_file
from rerank_trainer.datasets.file_header import KEY

_PART_ROWS = 250_000


def mslr_shaped_file(folder: Path, n_rows: int, seed: int = 0) -> Path:
    """Return a Parquet file with all that `rerank features` writes: texts, ids and first-stage scores.

    Its parts are one generated set, each on a slightly different scale. That is quick to make, and serves
    to measure memory and time, but not quality.
    """
    import pyarrow.parquet

    if (path := folder / f"generated-{n_rows}-{seed}.parquet").exists():
        return path
    with replacing(path) as draft:
        part = mslr_shaped(min(_PART_ROWS, n_rows), seed=seed)
        ids, doc_ids = part.query_ids.astype(str), np.arange(part.n_rows).astype(str)
        part = replace(part, queries=ids, doc_ids=doc_ids, first_stage_scores=part.features[:, 0])
        write_feature_file(part, draft)
        frame, metadata = pl.read_parquet(draft), {KEY: pl.read_parquet_metadata(draft)[KEY]}
        schema = frame[:0].to_arrow().schema.with_metadata(metadata)
        with pyarrow.parquet.ParquetWriter(draft, schema, use_dictionary=False) as writer:
            for number, first in enumerate(range(0, n_rows, _PART_ROWS)):
                changed = frame[: n_rows - first].with_columns(
                    pl.selectors.starts_with("feature.") * (1 + number / 1000),
                    pl.col("query_id", "query", "doc_id") + f" of part {number:06} and seed {seed}",
                )
                writer.write_table(changed.to_arrow())
    return path
