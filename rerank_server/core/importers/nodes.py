"""Brings other libraries' trees into the forest's layout and its rules for splitting."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.trees.forest import CATEGORICAL, LEAF, MISSING_RIGHT, NODE

MAX_FEATURES = 100_000


class Node(NamedTuple):
    """A row of NODE."""

    feature: int = LEAF
    left: int = 0
    right: int = 0
    flags: int = 0
    first_category: int = 0
    n_categories: int = 0
    threshold: float = 0.0
    value: float = 0.0
    cover: float = 0.0
    gain: float = 0.0


def flatten(root: Any, read: Callable[[Any], tuple[Node, Sequence[Any]]]) -> np.ndarray:
    """Lay a tree out level by level, so that no depth is too much. `read` gives a node and its children."""
    queue, nodes = [root], []
    for source in queue:
        node, children = read(source)
        if len(children) != (0 if node.feature == LEAF else 2):
            raise RerankError("a split does not have two children")
        nodes.append((node.feature, len(queue), len(queue) + 1, *node[3:]) if children else tuple(node))
        queue.extend(children)
    return np.array(nodes, NODE)


def below(threshold: float) -> float:
    """Return the threshold that makes `<=` decide as `<` does in float32.

    >>> below(1.0) == 1 - 2**-24
    True
    """
    return float(np.nextafter(np.float32(threshold), np.float32(-np.inf)))


def with_missing_as_zero(nodes: np.ndarray) -> np.ndarray:
    """Return the nodes with every numeric split sending a missing value the way that 0 goes."""
    nodes = nodes.copy()
    plain = (nodes["feature"] != LEAF) & (nodes["flags"] <= MISSING_RIGHT)
    nodes["flags"][plain] = MISSING_RIGHT * (nodes["threshold"][plain] < 0)
    return nodes


def with_features_moved(nodes: np.ndarray, positions: Sequence[int]) -> np.ndarray:
    """Return the nodes with feature `i` at `positions[i]`."""
    nodes = nodes.copy()
    nodes["feature"] = np.array([*positions, LEAF])[nodes["feature"]]  # LEAF, being -1, finds itself
    return nodes


def category_split(listed: Sequence[int], categories: list[int], *, missing_is_listed: bool) -> Node:
    """Append the split's categories, which go left, to the forest's."""
    first = len(categories)
    categories += sorted(set(listed))
    flags = CATEGORICAL | MISSING_RIGHT * (not missing_is_listed)
    return Node(flags=flags, first_category=first, n_categories=len(categories) - first)


def numbered_names(count: int, *, start: int) -> list[str]:
    if not 0 <= count <= MAX_FEATURES:
        raise RerankError(f"it claims {count:,} features, and the limit is {MAX_FEATURES:,}")
    return [f"f{number}" for number in range(start, start + count)]
