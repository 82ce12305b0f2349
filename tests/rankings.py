"""Small generated ranking data, and metrics written the slow, plain way."""

import math

import numpy as np


def learnable(n_queries=80, size=15, n_features=6, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_queries * size, n_features)).astype(np.float32)
    y = np.digitize(X[:, 0] - 0.7 * X[:, 1] + 0.3 * rng.normal(size=len(X)), [0, 1, 2])
    return X, y, np.repeat(np.arange(n_queries), size)


def write_letor(path, X, y, qid):
    lines = (
        f"{label} qid:{query} " + " ".join(f"{i + 1}:{value}" for i, value in enumerate(row))
        for row, label, query in zip(X, y, qid, strict=True)
    )
    path.write_text("\n".join(lines) + "\n")
    return path


def ndcg(gains, k):
    def dcg(ordered):
        return sum(gain / math.log2(rank + 2) for rank, gain in enumerate(ordered[:k]))

    return dcg(gains) / dcg(sorted(gains, reverse=True))


def err(gains, k, top_gain):
    total, reach = 0, 1
    for rank, gain in enumerate(gains[:k], 1):
        stop = gain / (top_gain + 1)
        total, reach = total + reach * stop / rank, reach * (1 - stop)
    return total


def average_precision(gains, k):
    hits = [rank for rank, gain in enumerate(gains, 1) if gain > 0]
    return sum(n / rank for n, rank in enumerate(hits, 1) if k is None or rank <= k) / len(hits)
