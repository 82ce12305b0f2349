"""How much each feature moves a model's order, for models that have no splits to count."""

import numpy as np

from rerank_server.core.model import Model
from rerank_trainer.datasets.dataset import RankingDataset

_SAMPLE_ROWS = 1000


def mean_effects(model: Model, dataset: RankingDataset) -> list[float]:
    """Return the mean distance of each feature's contribution from its mean in the list, on some queries."""
    n_queries = min(dataset.n_queries, 1 + int(_SAMPLE_ROWS / dataset.sizes.mean()))
    queries = np.linspace(0, dataset.n_queries - 1, n_queries).astype(int)
    lists = [
        np.asarray(dataset.features[slice(*dataset.offsets[at : at + 2])][:_SAMPLE_ROWS]) for at in queries
    ]
    if model.attends:
        by_list = [model.explain(rows).contributions for rows in lists]
    else:
        ends = np.cumsum(list(map(len, lists)))
        by_list = np.split(model.explain(np.concatenate(lists)).contributions, ends[:-1])
    effects = [np.abs(each - each.mean(axis=0)).mean(axis=0) for each in by_list]
    return np.mean(effects, axis=0).round(6).tolist()
