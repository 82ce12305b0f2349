"""Decision trees as flat arrays: the form in which they are trained, imported and stored."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rerank_server.core.errors import RerankError

LEAF = -1

# Bits of a node's flags.
MISSING_RIGHT = 1
ZERO_IS_MISSING = 2
CATEGORICAL = 4
# LightGBM's idea of zero: float32 1e-35, either side.
NEAR_ZERO = float(np.float32(1e-35))

NODE = np.dtype(
    [
        ("feature", "<i4"),  # LEAF in a leaf
        ("left", "<i4"),  # children count from their tree's root, and come after their parent
        ("right", "<i4"),
        ("flags", "<i4"),
        ("first_category", "<i4"),  # a categorical split owns this slice of Forest.categories
        ("n_categories", "<i4"),
        ("threshold", "<f8"),
        ("value", "<f8"),  # in a leaf, with the learning rate applied
        ("cover", "<f8"),  # how much training data came here; 0 if unknown
        ("gain", "<f8"),  # how much the split lowered the loss; 0 if unknown
    ]
)


@dataclass(frozen=True, eq=False)
class Forest:
    """A sum of trees. Construction checks every index, because kernels check none.

    A numeric split sends `value <= threshold` left. A categorical one sends the listed categories left,
    by the value's whole part. Missing values (NaN) go where the node's flags say.

    Attributes:
        nodes: NODE[n_nodes], tree after tree.
        offsets: int64[n_trees + 1]; tree `t` has its root at `offsets[t]`.
        categories: int32; each split's slice is sorted.
        base: Added to every score.
        rounds_to_float32: Whether float64 input is rounded before it is compared.
    """

    nodes: np.ndarray
    offsets: np.ndarray
    categories: np.ndarray
    n_features: int
    base: float = 0.0
    rounds_to_float32: bool = True

    def __post_init__(self) -> None:
        for name, dtype in (("nodes", NODE), ("offsets", np.int64), ("categories", np.int32)):
            array = getattr(self, name)
            _require(array.dtype == dtype and array.ndim == 1, f"the {name} array has the wrong type")
        nodes, offsets, sizes = self.nodes, self.offsets, np.diff(self.offsets)
        _require(
            len(offsets)
            and offsets[0] == 0
            and offsets[-1] == len(nodes)
            and (offsets >= 0).all()
            and (sizes > 0).all(),
            "the trees' offsets do not cover the nodes",
        )
        _require(
            (nodes["feature"] >= LEAF) & (nodes["feature"] < self.n_features),
            f"a split uses a feature beyond the model's {self.n_features}",
        )
        is_split = nodes["feature"] != LEAF
        splits, parents = nodes[is_split], np.flatnonzero(is_split)
        roots, ends = (np.repeat(bounds, sizes)[is_split] for bounds in (offsets[:-1], offsets[1:]))
        children = np.stack([splits["left"], splits["right"]]) + roots
        _require((children > parents) & (children < ends), "a child's index is out of range")
        n_parents = np.bincount(np.r_[children.ravel(), offsets[:-1]], minlength=len(nodes))
        _require(n_parents == 1, "the nodes do not form trees")
        _require(
            (nodes["flags"] >= 0) & (nodes["flags"] <= MISSING_RIGHT | CATEGORICAL),
            "a node has unknown flags",
        )
        _require(~np.isnan(splits["threshold"]), "a threshold is not a number")
        largest = np.maximum.reduceat(np.abs(nodes["value"]), offsets[:-1]) if len(nodes) else np.zeros(0)
        _require(abs(self.base) + largest.sum() < 1e37, "the leaf values do not add up to a finite score")
        _require(
            np.isfinite(nodes["gain"]) & np.isfinite(nodes["cover"]) & (nodes["cover"] >= 0),
            "a gain or cover is out of range",
        )
        self._check_categories(splits[splits["flags"] & CATEGORICAL > 0])

    def _check_categories(self, splits: np.ndarray) -> None:
        first = splits["first_category"].astype(np.int64)
        last = first + splits["n_categories"] - 1
        _require(
            (first >= 0) & (last >= first) & (last < len(self.categories)),
            "a split's categories are out of range",
        )
        n_descents = np.r_[0, np.cumsum(self.categories[1:] <= self.categories[:-1])]
        _require(
            (n_descents[first] == n_descents[last]) & (self.categories[first] >= 0),
            "a split's categories are negative or unsorted",
        )

    @classmethod
    def from_trees(
        cls,
        trees: Sequence[np.ndarray],
        *,
        n_features: int,
        categories: Sequence[int] | np.ndarray = (),
        base: float = 0.0,
        rounds_to_float32: bool = True,
    ) -> "Forest":
        return cls(
            nodes=np.concatenate(trees) if trees else np.zeros(0, NODE),
            offsets=np.cumsum([0, *map(len, trees)], dtype=np.int64),
            categories=np.asarray(categories, dtype=np.int32),
            n_features=n_features,
            base=base,
            rounds_to_float32=rounds_to_float32,
        )

    @property
    def n_trees(self) -> int:
        return len(self.offsets) - 1

    @property
    def trees(self) -> list[np.ndarray]:
        return np.split(self.nodes, self.offsets[1:-1]) if self.n_trees else []

    def importance(self, measure: str) -> np.ndarray:
        """Return each feature's total "gain" or "cover" over its splits, or its number of "splits"."""
        splits = self.nodes[self.nodes["feature"] != LEAF]
        weights = np.ones(len(splits)) if measure == "splits" else splits[measure]
        return np.bincount(splits["feature"], weights, minlength=self.n_features).astype(np.float64)


def _require(condition: object, problem: str) -> None:
    if not np.all(np.asarray(condition, dtype=bool)):
        raise RerankError(problem)
