"""Trains on some of a dataset's queries, and measures the model on the others."""

from typing import Any, NamedTuple

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.model import Model
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.splits import hold_out, keys_seen_in_training, query_keys
from rerank_trainer.evaluation.offline import gain_of, mean_metrics, rank_offline

DEFAULT_TEST_SHARE = 0.2
FEWEST_QUERIES_TO_TEST = 10


class Parts(NamedTuple):
    train: RankingDataset
    valid: RankingDataset | None
    test: RankingDataset | None


def divide(dataset: RankingDataset, test_share: float | None, seed: int) -> Parts:
    """Follow the dataset's own split if it has one, or else hold out `test_share` of the queries.

    By default that is a fifth of logged judgments, and none of another tool's feature file: those come
    already divided into files.
    """
    if test_share is not None and not 0 <= test_share < 1:
        raise RerankError(f"The test share is {test_share:g}; expected at least 0 and less than 1.")
    if given := dataset.provenance.get("splits"):
        names = np.array([given.get(query_id, "train") for query_id in dataset.query_ids.tolist()])
    else:
        if test_share is None:
            is_logged = "features" in dataset.provenance
            test_share = (
                DEFAULT_TEST_SHARE if is_logged and dataset.n_queries >= FEWEST_QUERIES_TO_TEST else 0
            )
        if not test_share:
            return Parts(dataset, None, None)
        names = np.where(hold_out(query_keys(dataset), test_share, seed), "test", "train")
    train, valid, test = (dataset.take(names == part) if part in names else None for part in Parts._fields)
    if train is None:
        raise RerankError("The split leaves no query to train on. Mark some as train.")
    return Parts(train, valid, test)


def seen_in_training(dataset: RankingDataset, *models: Model) -> np.ndarray:
    """Return, for each query, whether any of the models trained or stopped on it."""
    return np.isin(
        query_keys(dataset), np.concatenate([keys_seen_in_training(model.facts) for model in models])
    )


def measure_held_out(test: RankingDataset, model: Model) -> dict[str, Any] | None:
    """A given split may put one query in two parts, under two ids. It does not count as held out."""
    if not (test := test.take(~seen_in_training(test, model))).n_queries:
        return None
    rankings = rank_offline(test, {"model": model}, gain_of(model, test.labels))
    return {
        "n_queries": test.n_queries,
        "rankers": {name: mean_metrics(ranked) for name, ranked in rankings.items()},
    }
