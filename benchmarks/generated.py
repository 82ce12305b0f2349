"""Generated ranking data in the shape of MSLR-WEB: about 120 rows a query and grades 0 to 4."""

import numpy as np

from rerank_trainer.datasets.dataset import RankingDataset


def mslr_shaped(n_rows: int, *, n_features: int = 136, missing: float = 0.0, seed: int = 0) -> RankingDataset:
    """Mix continuous, heavy-tailed, mostly-zero and small whole-number features, as search features do.

    The relevance function is the same for every seed, so that two seeds give a train and a test set.
    """
    world, rng = np.random.default_rng(1234), np.random.default_rng(seed)
    loadings = world.normal(size=(8, n_features)) * (world.random((8, n_features)) < 0.3)
    sizes = np.clip(rng.gamma(4, 30, size=n_rows // 60 + 10), 1, 900).astype(np.int64)
    sizes = sizes[: np.searchsorted(np.cumsum(sizes), n_rows) + 1]
    qid = np.repeat(np.arange(len(sizes)), sizes)[:n_rows]
    hidden = (rng.normal(size=(n_rows, 8)) + 0.5 * rng.normal(size=(len(sizes), 8))[qid]).astype(np.float32)

    features = np.empty((n_rows, n_features), np.float32)
    for first in range(0, n_rows, 20_000):
        rows = slice(first, first + 20_000)
        part = hidden[rows] @ loadings.astype(np.float32)
        part += rng.standard_normal(part.shape, dtype=np.float32)
        part[:, 1::4] = np.exp(part[:, 1::4])
        part[:, 2::4] = np.maximum(part[:, 2::4], 0)
        part[:, 3::4] = np.clip(np.round(part[:, 3::4] * 2), 0, 20)
        if missing:
            part[rng.random(part.shape, dtype=np.float32) < missing] = np.nan
        features[rows] = part

    h = hidden.T
    relevance = h[0] + 0.6 * h[1] * h[2] + np.sin(2 * h[3]) + 0.5 * np.abs(h[4]) + 0.4 * h[5] * (h[6] > 0)
    relevance = relevance + rng.normal(size=n_rows)
    labels = np.searchsorted([0.5, 2.2, 4.0, 4.9], relevance)
    return RankingDataset.from_rows(features, labels, qid, [f"f{i + 1}" for i in range(n_features)])
