"""Picks a model's columns from a dataset, by name and definition."""

import re

import numpy as np

from rerank_server.core.errors import FeatureMismatchError, suggest
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.model import Model
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.stored import Rows, Stored


def features_of(dataset: RankingDataset) -> FeatureSet:
    logged = dataset.provenance.get("features", {})
    return FeatureSet.from_json(
        {name: logged.get(name) for name in dataset.feature_names}, "The features' definitions"
    )


def columns_for(dataset: RankingDataset, reader: Model | FeatureSet) -> Rows:
    """Return the dataset's matrix in the order that a model reads."""
    wanted = reader.features if isinstance(reader, Model) else reader
    own, names = features_of(dataset).definitions, wanted.names
    for name, definition in wanted.definitions.items():
        if definition and own.get(name) and definition != own[name]:
            raise FeatureMismatchError(
                f'The data defines "{name}" otherwise than the model. Log the features again, or train again.'
            )
    if names == dataset.feature_names:
        return dataset.features
    zeros: list[str] = []
    if "sparse" in dataset.provenance and all(re.fullmatch(r"(f|Column_)\d+", name) for name in names):
        names, zeros = _numbered(dataset, names, reader)
    position = {name: at for at, name in enumerate(dataset.feature_names)}
    for name in names:
        if name not in position and name not in zeros:
            raise FeatureMismatchError(
                f'The data has no feature "{name}", which the model needs. {suggest(name, position)}'
            )
    if isinstance(dataset.features, Stored) and position.keys() >= set(names):
        return dataset.features.with_columns([position[name] for name in names])
    features, matrix = np.asarray(dataset.features), np.zeros((dataset.n_rows, len(names)), np.float32)
    for at, name in enumerate(names):
        if name in position:
            matrix[:, at] = features[:, position[name]]
    return matrix


def _numbered(
    dataset: RankingDataset, names: tuple[str, ...], reader: Model | FeatureSet
) -> tuple[tuple[str, ...], list[str]]:
    """Return a LETOR file's names for a model's numbered features, and those that are 0 if it omits them."""
    numbers = [int(re.sub(r"\D", "", name)) for name in names]
    first, last = (int(dataset.feature_names[at][1:]) for at in (0, -1))
    is_open_ended = isinstance(reader, Model) and reader.facts.get("open_ended", False)
    # A library that read the file has an idle column 0. One that was given an array has none.
    if isinstance(reader, Model) and first > min(numbers) == 0 and "imported_from" in reader.facts:
        uses_column_0 = reader.importances()["splits"][numbers.index(0)] > 0
        if uses_column_0 or (last == max(numbers) + 1 and not is_open_ended):
            numbers = [number + 1 for number in numbers]
    is_sparse = dataset.provenance["sparse"]
    # A sparse file may have or lack a few rare features at the end, but not another set.
    slack = max(numbers) // 4 + 2 if is_sparse else 0
    if last < max(numbers) - slack or (last > max(numbers) + slack and not is_open_ended):
        raise FeatureMismatchError(
            f"The data has {last} features and the model {max(numbers)}, so they are not the same ones. "
            "Use files from one collection."
        )
    names = tuple(f"f{number}" for number in numbers)
    return names, list(names) if is_sparse else ["f0"]
