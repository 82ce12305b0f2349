"""Rewrites our trees so that the LTR plugin, with its own rules for missing values, scores as we do."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.importers.nodes import Node, below
from rerank_server.core.trees.forest import CATEGORICAL, LEAF, MISSING_RIGHT, NEAR_ZERO, ZERO_IS_MISSING
from rerank_server.core.trees.model import TreeModel
from rerank_trainer.exchange.feature_views import HIGH, View

# "views": our own feature set leaves no value missing. "never": the user vouches for the same.
# The others are what the plugin does with one: read it as 0, send it right, or follow the split.
MissingRule = Literal["views", "never", "zero", "right", "follow"]

MAX_DEPTH = 400  # the plugin's JSON parser stops at 1,000 levels, and a split takes two
MAX_ADDED_NODES = 1_000_000


@dataclass(frozen=True, slots=True)
class Split:
    """Sends `view <= threshold` left. The threshold is a finite float32, and a leaf is a plain float."""

    view: View
    threshold: float
    left: "Tree"
    right: "Tree"
    missing_left: bool = False


Tree = Split | float


def plugin_trees(model: TreeModel, rule: MissingRule) -> tuple[list[Tree], float]:
    """Return the trees, and what they add to every score so that none is negative."""
    forest, rewriter = model.forest, _Rewriter(model, rule)
    # With no negative leaf, no rounding can bring a sum below zero.
    lowest = [float(tree["value"][tree["feature"] == LEAF].min()) for tree in forest.trees]
    lowest_score = forest.base + sum(lowest)
    trees = [rewriter.rewrite(tree, -low) for tree, low in zip(forest.trees, lowest, strict=True)]
    if lowest_score > 0 or not trees:
        trees.append(max(lowest_score, 0.0))
    return trees, max(-lowest_score, 0.0)


class _Rewriter:
    def __init__(self, model: TreeModel, rule: MissingRule) -> None:
        self._names, self._rule = model.feature_names, rule
        self._n_nodes_left = len(model.forest.nodes) + MAX_ADDED_NODES

    def rewrite(self, tree: np.ndarray, shift: float) -> Tree:
        nodes = list(map(Node._make, tree.tolist()))

        def visit(at: int, depth: int, is_missing: dict[int, bool]) -> Tree:
            """`is_missing` holds what the splits above have settled."""
            self._count(depth)
            node = nodes[at]
            if node.feature == LEAF:
                return node.value + shift
            name, missing_left = self._names[node.feature], not node.flags & MISSING_RIGHT
            threshold = _float32_threshold(node, name)
            if is_missing.get(node.feature):
                return visit(node.left if missing_left else node.right, depth, is_missing)
            if self._rule == "right" and missing_left and node.feature not in is_missing:
                # Only a missing value fails both tests, and it gets its own copy of the left side.
                present = is_missing | {node.feature: False}
                left, right = visit(node.left, depth + 1, present), visit(node.right, depth + 2, present)
                copy = visit(node.left, depth + 2, is_missing | {node.feature: True})
                return Split(View(name), threshold, left, Split(View(name), below(HIGH), right, copy))
            left, right = visit(node.left, depth + 1, is_missing), visit(node.right, depth + 1, is_missing)
            return self._split(name, threshold, left, right, missing_left)

        return visit(0, 0, {})

    def _split(self, name: str, threshold: float, left: Tree, right: Tree, missing_left: bool) -> Split:
        if self._rule == "views" and threshold < 0:  # x <= t is not (-x < -t)
            return Split(View(name, negated=True, missing_high=missing_left), below(-threshold), right, left)
        if self._rule == "views":
            return Split(View(name, missing_high=not missing_left), threshold, left, right)
        if self._rule == "zero" and missing_left != (threshold >= 0):
            raise RerankError(
                f'The model tells a missing "{name}" from 0, which RankLib models and OpenSearch up to 3.1 '
                "cannot. Export as xgboost for a later version, give the features' definitions with "
                "`rerank model import --config`, or pass --never-missing if every feature always has a value."
            )
        return Split(View(name), threshold, left, right, missing_left and self._rule != "right")

    def _count(self, depth: int) -> None:
        self._n_nodes_left -= 1
        if depth > MAX_DEPTH:
            raise RerankError(f"A tree would be over {MAX_DEPTH} splits deep. Train with a lower max_depth.")
        if self._n_nodes_left < 0:
            raise RerankError(
                f"Routing missing values on OpenSearch 3.2 to 3.7 would add over {MAX_ADDED_NODES:,} nodes. "
                "Pass --opensearch-version 3.8 if you run that or later, or --never-missing if every "
                "feature always has a value."
            )


def _float32_threshold(node: Node, name: str) -> float:
    if node.flags & CATEGORICAL:
        raise RerankError(f'The LTR plugin cannot split on the categories of "{name}". Train without it.')
    zero_goes_with_missing = (
        node.threshold < -NEAR_ZERO if node.flags & MISSING_RIGHT else node.threshold >= NEAR_ZERO
    )
    if node.flags & ZERO_IS_MISSING and not zero_goes_with_missing:
        raise RerankError(
            f'The LTR plugin cannot treat a "{name}" of 0 as missing. Train without zero_as_missing.'
        )
    threshold = min(max(node.threshold, -below(HIGH)), below(HIGH))
    nearest = float(np.float32(threshold))
    return nearest if nearest <= threshold else below(nearest)
