"""Follows one candidate down one tree at a time: for explanations, and for trees too large for byte lanes."""

from typing import Any

import numpy as np

from rerank_server.core.jit import inner_kernel, kernel, lean_kernel
from rerank_server.core.trees.forest import CATEGORICAL, LEAF, MISSING_RIGHT, NEAR_ZERO, ZERO_IS_MISSING
from rerank_server.core.trees.ranks import find_category


@inner_kernel(forceinline=True)
def _child(node: Any, value: float, categories: np.ndarray) -> int:
    if value != value or (node["flags"] & ZERO_IS_MISSING and abs(value) <= NEAR_ZERO):
        goes_left = not node["flags"] & MISSING_RIGHT
    elif node["flags"] & CATEGORICAL:
        first = np.int64(node["first_category"])
        goes_left = find_category(value, categories, first, first + node["n_categories"]) >= 0
    else:
        goes_left = value <= node["threshold"]
    return node["left"] if goes_left else node["right"]


@lean_kernel
def add_walked_scores(
    features: np.ndarray, nodes: np.ndarray, roots: np.ndarray, categories: np.ndarray, scores: np.ndarray
) -> None:
    for root in roots:
        for row in range(len(features)):
            node = nodes[root]
            while node["feature"] != LEAF:
                node = nodes[root + _child(node, features[row, node["feature"]], categories)]
            scores[row] += node["value"]


@kernel
def expected_values(nodes: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return each node's mean leaf value, weighted by cover where the model has it."""
    means = np.empty(len(nodes))
    for tree in range(len(offsets) - 1):
        root = offsets[tree]
        for at in range(offsets[tree + 1] - 1, root - 1, -1):
            means[at] = nodes[at]["value"]
            if nodes[at]["feature"] != LEAF:
                left, right = root + nodes[at]["left"], root + nodes[at]["right"]
                cover = nodes[left]["cover"] + nodes[right]["cover"]
                share = nodes[left]["cover"] / cover if cover > 0 else 0.5
                means[at] = share * means[left] + (1 - share) * means[right]
    return means


@lean_kernel
def add_contributions(
    features: np.ndarray,
    nodes: np.ndarray,
    roots: np.ndarray,
    categories: np.ndarray,
    means: np.ndarray,
    contributions: np.ndarray,
) -> None:
    """Credit each step's change in the expected value to the feature that decided it (Saabas's method)."""
    for root in roots:
        for row in range(len(features)):
            at = root
            while nodes[at]["feature"] != LEAF:
                feature = nodes[at]["feature"]
                child = root + _child(nodes[at], features[row, feature], categories)
                contributions[row, feature] += means[child] - means[at]
                at = child
