"""Training data for the oracles, and rows that stand on a model's edges."""

import numpy as np

from rerank_server.core.trees.forest import CATEGORICAL, LEAF, NEAR_ZERO

N_FEATURES = 5


def training_data(n_rows=400, *, missing=True):
    """Column 1 is often 0, columns 2 and 3 may be missing, and column 4 holds whole numbers."""
    random = np.random.default_rng(0)
    X = random.normal(size=(n_rows, N_FEATURES))
    X[random.random(n_rows) < 0.3, 1] = 0
    X[:, 4] = random.integers(0, 40, n_rows)
    signal = X[:, :4].sum(axis=1) + 2 * (X[:, 1] == 0) + 2 * (X[:, 4] % 3 == 0)
    for column, effect in ((2, 2), (3, -2)) if missing else ():
        absent = random.random(n_rows) < 0.2
        X[absent, column], signal = np.nan, signal + effect * absent
    return X, np.digitize(signal, [0, 1.5, 3])


def around(value):
    """The value, its float32 rounding, and a step either side in both widths."""
    with np.errstate(over="ignore"):
        centres = (np.float64(value), np.float32(value))
        return [float(np.nextafter(x, type(x)(to))) for x in centres for to in (-np.inf, x, np.inf)]


def edge_rows(forest, X, *, infinite=True, n_copies=12):
    """Rows of X, each with one feature moved onto a threshold or another awkward value."""
    random, blocks = np.random.default_rng(1), [X]
    splits = forest.nodes[forest.nodes["feature"] != LEAF]
    for feature in np.unique(splits["feature"]):
        own = splits[splits["feature"] == feature]
        if (own["flags"] & CATEGORICAL).any():
            values = [*range(-2, 70), 0.5, 2.999, 2**24, 1e9]
        else:
            edges = {0.0, NEAR_ZERO, -NEAR_ZERO, *own["threshold"].tolist()}
            values = [-0.0, *(value for edge in edges for value in around(edge))]
        values = [x for x in (*values, np.inf, -np.inf) if infinite or abs(x) < 1e38] + [np.nan]
        block = X[random.integers(len(X), size=len(values) * n_copies)]
        block[:, feature] = np.repeat(values, n_copies)
        blocks.append(block)
    return np.concatenate(blocks)
