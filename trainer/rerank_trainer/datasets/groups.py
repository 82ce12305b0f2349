"""Finds the queries that are too alike to be on both sides of a split."""

from collections import Counter

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.splits import query_keys


def group_keys(dataset: RankingDataset) -> np.ndarray:
    """Return a uint64 per query, which it shares with its repeats and with the rest of its group."""
    keys = query_keys(dataset)
    if not (given := dataset.provenance.get("groups")):
        return keys
    names = [f"group {given[i]}" if i in given else f"query {i}" for i in dataset.query_ids.tolist()]
    links = [np.unique(each, return_inverse=True)[1] for each in (keys, names)]
    # A query that is in two groups joins them, so the smallest key spreads until nothing changes.
    while True:
        before = keys
        for link in links:
            smallest = np.full(len(keys), np.iinfo(np.uint64).max, np.uint64)
            np.minimum.at(smallest, link, keys)
            keys = smallest[link]
        if (keys == before).all():
            return keys


def groups_by_best_document(dataset: RankingDataset) -> dict[str, str]:
    """Return each query's best document. Of equals, it is the one that is best for the most queries."""
    if dataset.doc_ids is None:
        raise RerankError(
            "The data has no document ids to group by. Give --split a table with a group column."
        )
    starts, labels = dataset.offsets[:-1], dataset.labels
    is_best = (labels == np.repeat(np.maximum.reduceat(labels, starts), dataset.sizes)) & (
        labels > labels.min()
    )
    query_ids, doc_ids = np.repeat(dataset.query_ids, dataset.sizes)[is_best], dataset.doc_ids[is_best]
    counts = Counter(doc_ids.tolist())
    pairs = zip(query_ids.tolist(), doc_ids.tolist(), strict=True)
    return dict(sorted(pairs, key=lambda pair: (counts[pair[1]], pair[1])))
