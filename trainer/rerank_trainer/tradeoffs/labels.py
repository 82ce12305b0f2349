"""Finds the labels of a task or an objective by its name."""

import numpy as np

from rerank_server.core.errors import RerankError, suggest
from rerank_trainer.datasets.dataset import LABEL_PREFIX, RankingDataset
from rerank_trainer.datasets.gains import Gain, choose_gain
from rerank_trainer.datasets.stored import column_of
from rerank_trainer.tradeoffs.settings import RELEVANCE


def labels_named(dataset: RankingDataset, name: str) -> np.ndarray:
    """Return a label per row, or NaN where it is unknown.

    A label column comes first. Failing that, `freshness` and `diversity` are worked out from the features,
    and a feature's name stands for its rank within the list.
    """
    if (key := name if name in dataset.further_labels else name.lower()) in dataset.further_labels:
        return dataset.further_labels[key]
    if name == RELEVANCE:
        return dataset.labels
    columns = {feature: at for at, feature in enumerate(dataset.feature_names)}
    definitions = dataset.provenance.get("features", {})
    ages = [feature for feature in columns if "age" in (definitions.get(feature) or ())]
    if name in columns and name not in dataset.categorical:
        return _share_below(column_of(dataset.features, columns[name]), dataset)
    if name == "freshness" and ages:
        return _share_below(-column_of(dataset.features, columns[ages[0]]), dataset)
    if name == "diversity" and dataset.categorical:
        rarities = np.ma.masked_invalid(
            [
                _share_unlike(column_of(dataset.features, columns[each]), dataset)
                for each in dataset.categorical
            ]
        )
        return rarities.mean(axis=0).filled(np.nan)
    source = {"freshness": ", or an `age` feature", "diversity": ", or a categorical feature"}.get(name, "")
    raise RerankError(
        f'The data has no labels named "{name}". Add a column {LABEL_PREFIX}{name}{source}. '
        f"{suggest(name, dict.fromkeys([RELEVANCE, *dataset.further_labels]))}"
    )


def gains_named(parts: list[RankingDataset], name: str, relevance_gain: Gain) -> list[np.ndarray]:
    """Return each part's gains, on one scale."""
    labels = np.concatenate([labels_named(part, name) for part in parts])
    gains, is_known = labels.copy(), ~np.isnan(labels)
    gain = relevance_gain if name == RELEVANCE else choose_gain(labels[is_known])
    gains[is_known] = gain(labels[is_known])
    return np.split(gains, np.cumsum([part.n_rows for part in parts[:-1]], dtype=int))


def _counts(values: np.ndarray, dataset: RankingDataset) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Count the other known values of each row's list: the lower ones, the equal ones, and all."""
    levels, level = np.unique(values, return_inverse=True)
    first = np.repeat(np.arange(dataset.n_queries), dataset.sizes) * len(levels)
    keys = np.sort((first + level)[~np.isnan(values)])
    start, below, through, stop = (keys.searchsorted(first + at) for at in (0, level, level + 1, len(levels)))
    return (
        below - start,
        through - below - 1,
        np.where(np.isnan(values), np.nan, np.maximum(stop - start - 1, 1)),
    )


def _share_below(values: np.ndarray, dataset: RankingDataset) -> np.ndarray:
    n_below, _, n_others = _counts(values, dataset)
    return n_below / n_others


def _share_unlike(values: np.ndarray, dataset: RankingDataset) -> np.ndarray:
    _, n_equal, n_others = _counts(values, dataset)
    return 1 - n_equal / n_others
