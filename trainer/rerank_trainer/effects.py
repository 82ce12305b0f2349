"""How much each feature moves a model's order, for models that have no splits to count."""

import numpy as np

from rerank_server.core.model import Model
from rerank_trainer.datasets.dataset import RankingDataset

_SAMPLE_ROWS = 1000


def mean_effects(model: Model, dataset: RankingDataset) -> list[float]:
    """Return the mean distance of each feature's contribution from its mean in the list, on some queries."""
    n_queries = min(dataset.n_queries, 1 + int(_SAMPLE_ROWS / dataset.sizes.mean()))
    effects = np.zeros(len(model.feature_names))
    for query in np.linspace(0, dataset.n_queries - 1, n_queries).astype(int):
        rows = np.asarray(dataset.features[slice(*dataset.offsets[query : query + 2])][:_SAMPLE_ROWS])
        contributions = model.explain(rows).contributions
        effects += np.abs(contributions - contributions.mean(axis=0)).mean(axis=0)
    return (effects / n_queries).round(6).tolist()
