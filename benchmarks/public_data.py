"""The public sets' folds, as (train, validation, test)."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.feature_files import read_feature_file

Fold = tuple[RankingDataset, RankingDataset, RankingDataset]


def letor_folds(folder: Path) -> list[Fold]:
    """Train on three consecutive parts, validate on the next, test on the last, and rotate."""
    parts = [read_feature_file(folder / f"S{number}.txt") for number in range(1, 6)]
    rotations = [parts[first:] + parts[:first] for first in range(5)]
    return [(_joined(rotated[:3]), rotated[3], rotated[4]) for rotated in rotations]


def logged_fold(path: Path) -> Fold:
    """Divide a file from `rerank features --split`."""
    dataset = read_feature_file(path)
    names = np.array([dataset.provenance["splits"][query_id] for query_id in dataset.query_ids])
    return dataset.take(names == "train"), dataset.take(names == "valid"), dataset.take(names == "test")


def _joined(parts: Sequence[RankingDataset]) -> RankingDataset:
    return RankingDataset.from_rows(
        np.concatenate([part.features for part in parts]),
        np.concatenate([part.labels for part in parts]),
        np.concatenate([np.repeat(part.query_ids, part.sizes) for part in parts]),
        parts[0].feature_names,
    )
