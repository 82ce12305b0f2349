"""Sorts queries into types, to show where a model helps and where it does not."""

from collections import Counter

import numpy as np

from rerank_trainer.datasets.dataset import RankingDataset

MOST_TYPES = 20


def query_types(dataset: RankingDataset, n_relevant: np.ndarray) -> dict[str, np.ndarray]:
    """Return a mask of queries per type: the user's own, else by length, else by relevant documents."""
    if given := dataset.provenance.get("types"):
        names = np.array([given.get(query_id, "(none)") for query_id in dataset.query_ids.tolist()])
        common = [name for name, _ in Counter(names.tolist()).most_common(MOST_TYPES)]
        return {name: names == name for name in common} | {"(others)": ~np.isin(names, common)}
    if dataset.queries is not None:
        n_words = np.array([len((text or "").split()) for text in dataset.queries])
        if len(np.unique(n_words)) > 1:
            return _bands(n_words, {0: "no text", 1: "1 word", 2: "2 words", 3: "3 words", 4: "4+ words"})
    bands = {0: "0", 1: "1", 2: "2-4", 5: "5-9", 10: "10+"}
    return _bands(n_relevant, {least: f"{name} relevant" for least, name in bands.items()})


def _bands(counts: np.ndarray, names: dict[int, str]) -> dict[str, np.ndarray]:
    band = np.digitize(counts, list(names))
    return {name: band == at for at, name in enumerate(names.values(), 1)}
