"""Random forests, and a naive walk through them."""

import math

import numpy as np

from rerank_server.core.trees.forest import (
    CATEGORICAL,
    LEAF,
    MISSING_RIGHT,
    NEAR_ZERO,
    NODE,
    ZERO_IS_MISSING,
    Forest,
)


def random_forest(
    rng, *, n_trees, n_leaves, n_features, n_thresholds=20, categorical=(), chain=False, **options
):
    thresholds = np.r_[rng.normal(size=n_thresholds), 0.0, np.inf, -np.inf]
    trees, categories = [], []
    for _ in range(n_trees):
        tree = np.zeros(2 * int(rng.integers(n_leaves // 2 + 1, n_leaves + 1)) - 1, NODE)
        tree["feature"], tree["value"], tree["cover"] = LEAF, rng.normal(size=len(tree)), 1
        leaves = [0]
        for left in range(1, len(tree), 2):
            node = tree[leaves.pop(-1 if chain else rng.integers(len(leaves)))]
            leaves += [left, left + 1]
            node["feature"], node["left"], node["right"] = rng.integers(n_features), left, left + 1
            node["threshold"], node["flags"] = rng.choice(thresholds), rng.choice([0, 0, 1, 1, 2, 3])
            if node["feature"] in categorical:
                listed = np.unique(rng.integers(400, size=rng.integers(1, 300)))
                node["flags"] = CATEGORICAL | rng.integers(2)
                node["first_category"], node["n_categories"] = len(categories), len(listed)
                categories += listed.tolist()
        trees.append(tree)
    return Forest.from_trees(trees, n_features=n_features, categories=categories, base=0.25, **options)


def awkward_rows(rng, forest, n_rows, dtype, categorical=()):
    """Values on the thresholds, one float step to either side, and every special value."""
    on = forest.nodes["threshold"].astype(dtype)
    special = np.array([np.nan, 0, -0.0, 1e-36, np.inf, -np.inf], dtype)
    pool = np.r_[
        on, np.nextafter(on, dtype(np.inf)), np.nextafter(on, dtype(-np.inf)), np.resize(special, len(on))
    ]
    rows = rng.choice(pool.astype(dtype), size=(n_rows, forest.n_features))
    for feature in categorical:
        rows[:, feature] = rng.choice(np.r_[np.arange(-2, 420), 2.5, 1e12, np.full(40, np.nan)], size=n_rows)
    return rows


def walk(forest, row):
    total = forest.base
    for tree in forest.trees:
        node = tree[0]
        while node["feature"] != LEAF:
            value = float(row[node["feature"]])
            if math.isnan(value) or (node["flags"] & ZERO_IS_MISSING and abs(value) <= NEAR_ZERO):
                left = not node["flags"] & MISSING_RIGHT
            elif node["flags"] & CATEGORICAL:
                left = (
                    int(value) in forest.categories[node["first_category"] :][: node["n_categories"]].tolist()
                )
            else:
                left = value <= node["threshold"]
            node = tree[node["left"] if left else node["right"]]
        total += node["value"]
    return total
