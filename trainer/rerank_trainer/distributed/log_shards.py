"""Logs features on Ray, by shards of queries. Each goes to Parquet, so the floats are never all held."""

import copy
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl

from rerank_server.config import Config
from rerank_server.core.errors import located
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.files import replacing
from rerank_trainer.cluster.feature_log import LoggedRows, log_queries
from rerank_trainer.cluster.resuming import KeptBatches
from rerank_trainer.cluster.searches import JudgedQuery
from rerank_trainer.datasets.stored import Stored
from rerank_trainer.datasets.streaming import FeaturePiece
from rerank_trainer.datasets.table_rows import matrix_of
from rerank_trainer.distributed.workers import Workers, keep_open
from rerank_trainer.text.leakage import UnseenFeatures

_SHARD_QUERIES = 240
_KEYS = ("query_id", "doc_id", "score")


class LogShards:
    """The rows that `log` returns can be read until `forget`. Before that, another run resumes from them."""

    def __init__(self, workers: Workers) -> None:
        self._workers, self._kept = workers, list[KeptBatches]()

    def log(
        self,
        config: Config,
        unseen: UnseenFeatures,
        queries: list[JudgedQuery],
        adds_negatives: bool,
        kept: KeptBatches,
        progress: Callable[[int], None],
    ) -> tuple[LoggedRows, int]:
        """Return the rows, and how many queries an earlier run had logged."""
        self._kept.append(kept)
        features = unseen.features
        shards = {
            kept.folder / f"{first}.parquet": queries[first : first + _SHARD_QUERIES]
            for first in range(0, len(queries), _SHARD_QUERIES)
        }
        found = {path: shard for path in shards if (shard := _read(path))}
        progress(n_resumed := sum(len(shards[path]) for path in found))
        absent = [path for path in shards if path not in found]
        anchored = [self._workers.share(each) for each in _anchored(config, features)]
        jobs = ((*anchored, shards[path], adds_negatives) for path in absent)
        for path, frame in zip(absent, self._workers.starmap(_log, jobs), strict=True):
            with replacing(path) as draft:
                frame.write_parquet(draft, compression="lz4")
            found[path] = _described(path, frame)
            progress(len(shards[path]))
        keys = pl.concat(found[path][0] for path in shards)
        matrix = Stored.of([found[path][1] for path in shards], row_shape=(len(features.names),))
        query_ids, doc_ids, scores = (keys[name].to_numpy() for name in _KEYS)
        return LoggedRows(query_ids, doc_ids, matrix, scores), n_resumed

    def forget(self) -> None:
        for kept in self._kept:
            kept.forget()


def _anchored(config: Config, features: FeatureSet) -> tuple[Config, FeatureSet]:
    """A worker has another working directory."""
    config = copy.copy(config)
    config._path = config.path.absolute()
    return config, FeatureSet(features.definitions, features.base.absolute())


def _log(
    config: Config, features: FeatureSet, queries: list[JudgedQuery], adds_negatives: bool
) -> pl.DataFrame:
    with located("On a Ray worker"):
        keep_open(unseen := UnseenFeatures(features))
        rows, _ = log_queries(config, unseen, queries, adds_negatives)
    texts = [pl.Series(ids.tolist(), dtype=pl.String) for ids in (rows.query_ids, rows.doc_ids)]
    columns = {
        f"feature.{name}": column
        for name, column in zip(features.names, np.transpose(rows.features), strict=True)
    }
    return pl.DataFrame(dict(zip(_KEYS, (*texts, rows.scores), strict=True)) | columns)


def _read(path: Path) -> tuple[pl.DataFrame, FeaturePiece] | None:
    with suppress(OSError, pl.exceptions.PolarsError):
        return _described(path, pl.read_parquet(path, glob=False))
    return None


def _described(path: Path, frame: pl.DataFrame) -> tuple[pl.DataFrame, FeaturePiece]:
    features = frame.drop(_KEYS)
    checksum = zlib.crc32(matrix_of(features).data)
    return frame.select(_KEYS), FeaturePiece(path, 0, frame.height, tuple(features.columns), checksum)
