"""Keeps the queries that a model is measured on apart from those that it learns from."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.model import Model
from rerank_server.core.text.manifest import Manifest
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.groups import group_keys
from rerank_trainer.datasets.splits import hold_out, keys_seen_in_training, query_keys

DEFAULT_TEST_SHARE = 0.2
FEWEST_QUERIES_TO_TEST = 10


class Parts(NamedTuple):
    train: RankingDataset
    valid: RankingDataset | None
    test: RankingDataset | None

    @property
    def labels(self) -> np.ndarray:
        """Those of all parts, so that a gain's scale does not depend on which queries are held out."""
        return np.concatenate([part.labels for part in self if part])


def divide(dataset: RankingDataset, test_share: float | None, seed: int) -> Parts:
    """Follow the dataset's own split if it has one, or else hold out `test_share` of the queries.

    By default that is a fifth of logged judgments, and none of another tool's feature file: those come
    already divided into files. A query that would be in two parts stays in the earlier one only.
    """
    if test_share is not None and not 0 <= test_share < 1:
        raise RerankError(f"The test share is {test_share:g}; expected at least 0 and less than 1.")
    if (names := given_parts(dataset)) is None:
        if test_share is None:
            is_wanted = {"features", "split_by", "groups"} & dataset.provenance.keys()
            test_share = (
                DEFAULT_TEST_SHARE if is_wanted and dataset.n_queries >= FEWEST_QUERIES_TO_TEST else 0
            )
        if not test_share:
            return Parts(dataset, None, None)
        names = np.where(hold_out_queries(dataset, test_share, seed), "test", "train")
    elif test_share or dataset.provenance.get("split_by") == "time":
        raise RerankError(
            "The data has its own split. Leave out --test-share and --split-by time, or the split column."
        )
    if "train" not in names:
        raise RerankError("The split leaves no query to train on. Mark some as train.")
    keys = query_keys(dataset)
    is_train = names == "train"
    is_valid = (names == "valid") & ~np.isin(keys, keys[is_train])
    is_test = (names == "test") & ~np.isin(keys, keys[is_train | is_valid])
    valid, test = (dataset.take(chosen) if chosen.any() else None for chosen in (is_valid, is_test))
    return Parts(dataset.take(is_train), valid, test)


def given_parts(dataset: RankingDataset) -> np.ndarray | None:
    """Return "train", "valid" or "test" for each query, if the dataset says."""
    if not (given := dataset.provenance.get("splits")):
        return None
    return np.array([given.get(query_id, "train") for query_id in dataset.query_ids.tolist()])


def hold_out_queries(dataset: RankingDataset, share: float, seed: int) -> np.ndarray:
    """Choose about `share` of the queries: the latest in a split by time, or else whole groups."""
    if dataset.provenance.get("split_by") == "time":
        return _periods(dataset, [1 - share]) == 1
    return hold_out(group_keys(dataset), share, seed)


def folds(dataset: RankingDataset, n_folds: int, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield masks of the queries to train on and to measure. In a split by time, training comes first."""
    keys = group_keys(dataset)
    distinct, position = np.unique(keys, return_inverse=True)
    if not 2 <= n_folds <= len(distinct):
        raise RerankError(
            f"Cannot make {n_folds} folds of {len(distinct):,} independent queries. "
            "Cross-validation needs at least 2 folds, and a query for each."
        )
    if dataset.provenance.get("split_by") == "time":
        period = _periods(dataset, np.arange(1, n_folds + 1) / (n_folds + 1))
        for at in np.unique(period)[1:]:
            if (is_new := (period == at) & ~np.isin(keys, keys[period < at])).any():
                yield period < at, is_new
    else:
        fold = np.random.default_rng(seed).permutation(len(distinct))[position] % n_folds
        yield from ((fold != at, fold == at) for at in range(n_folds))


def seen_in_training(dataset: RankingDataset, *models: Model | Manifest) -> np.ndarray:
    """Return, for each query, whether any of the models trained or stopped on it."""
    known = np.concatenate([keys_seen_in_training(model.facts) for model in models])
    seen = np.isin(query_keys(dataset), known)
    if dataset.queries is not None:  # a model that was fitted on arrays knows its queries by their rows
        seen |= np.isin(query_keys(replace(dataset, queries=None)), known)
    return seen


def _periods(dataset: RankingDataset, shares: list[float] | np.ndarray) -> np.ndarray:
    """Number the periods that end where these shares of the queries have passed."""
    known = dataset.provenance.get("times_ms", {})
    if missing := [query_id for query_id in dataset.query_ids.tolist() if query_id not in known]:
        raise RerankError(
            f'A split by time needs every query\'s time, and "{missing[0]}" has none. '
            "Give the judgments a query_time column."
        )
    times = np.array([known[query_id] for query_id in dataset.query_ids.tolist()])
    if not len(earlier := times[times < times.max()]):
        raise RerankError("All the queries have the same time, so time cannot divide them. Split by query.")
    ends = np.minimum(np.quantile(times, shares, method="lower"), earlier.max())
    return np.searchsorted(ends, times)
