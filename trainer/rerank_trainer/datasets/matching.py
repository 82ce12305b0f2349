"""Picks a model's columns from a dataset, by name and definition."""

import re

import numpy as np

from rerank_server.core.errors import FeatureMismatchError, suggest
from rerank_server.core.features.feature_set import FeatureSet
from rerank_trainer.datasets.dataset import RankingDataset


def features_of(dataset: RankingDataset) -> FeatureSet:
    logged = dataset.provenance.get("features", {})
    return FeatureSet.from_json(
        {name: logged.get(name) for name in dataset.feature_names}, "The features' definitions"
    )


def columns_for(dataset: RankingDataset, wanted: FeatureSet) -> np.ndarray:
    """Return the dataset's matrix in the order of `wanted`."""
    own, names = features_of(dataset).definitions, wanted.names
    for name, definition in wanted.definitions.items():
        if definition and own.get(name) and definition != own[name]:
            raise FeatureMismatchError(
                f'The data defines "{name}" otherwise than the model. Log the features again, or train again.'
            )
    is_sparse = dataset.provenance.get("sparse", False)
    if names == dataset.feature_names:
        return dataset.features
    if is_sparse and names == tuple(f"Column_{i}" for i in range(len(names))):
        # LightGBM's own names: it reads a sparse file from index 0, and an array has no column to spare.
        first = int("f0" not in own and f"f{len(names)}" in own)
        names = tuple(f"f{first + i}" for i in range(len(names)))
    position = {name: at for at, name in enumerate(dataset.feature_names)}
    matrix = np.zeros((dataset.n_rows, len(names)), np.float32)
    for at, name in enumerate(names):
        if name in position:
            matrix[:, at] = dataset.features[:, position[name]]
        elif not (
            is_sparse and re.fullmatch(r"f\d+", name)
        ):  # a sparse file omits a feature that is always 0
            raise FeatureMismatchError(
                f'The data has no feature "{name}", which the model needs. {suggest(name, position)}'
            )
    return matrix
