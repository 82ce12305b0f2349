"""The public sets' folds, as (train, validation, test)."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.machine import cache_folder
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.feature_files import read_feature_file, write_feature_file

Fold = tuple[RankingDataset, RankingDataset, RankingDataset]


def letor_folds(folder: Path) -> list[Fold]:
    """Train on three consecutive parts, validate on the next, test on the last, and rotate."""
    parts = [read_feature_file(folder / f"S{number}.txt") for number in range(1, 6)]
    rotations = [parts[first:] + parts[:first] for first in range(5)]
    return [(_joined(rotated[:3]), rotated[3], rotated[4]) for rotated in rotations]


def folds_of(data: Path, name: str) -> list[Fold]:
    if name != "msrd":
        return letor_folds(data / name)
    dataset = replace(read_feature_file(msrd_features(data)), first_stage_scores=None)  # so ties are shuffled
    names = np.array([dataset.provenance["splits"][query_id] for query_id in dataset.query_ids])
    return [(dataset.take(names == "train"), dataset.take(names == "valid"), dataset.take(names == "test"))]


def msrd_features(data: Path) -> Path:
    """Return a file of the demo's 21 features, which is logged from a local OpenSearch the first time."""
    if not (path := cache_folder() / "msrd.parquet").exists():
        from rerank_cli.demo.collection import read_collection
        from rerank_cli.demo.run import indexed
        from rerank_trainer.cluster.feature_log import log_features
        from rerank_trainer.datasets.split_file import with_split
        from rerank_trainer.judgments import read_judgments

        films = read_collection(data / "msrd")
        with tempfile.TemporaryDirectory() as folder, indexed(films, Path(folder)) as config:
            log = log_features(config, read_judgments([films.judgments]))
        write_feature_file(with_split(log.dataset, films.split), path)
    return path


def _joined(parts: Sequence[RankingDataset]) -> RankingDataset:
    return RankingDataset.from_rows(
        np.concatenate([part.features for part in parts]),
        np.concatenate([part.labels for part in parts]),
        np.concatenate([np.repeat(part.query_ids, part.sizes) for part in parts]),
        parts[0].feature_names,
    )
