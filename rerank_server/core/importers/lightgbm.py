"""Reads LightGBM's text format, to give its raw scores."""

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.model import Model
from rerank_server.core.trees.forest import CATEGORICAL, LEAF, MISSING_RIGHT, NODE, ZERO_IS_MISSING, Forest

_MISSING_NONE, _MISSING_ZERO = 0, 1


def read_lightgbm(text: str) -> Model:
    body, ending, _ = text.partition("\nend of trees")
    if not ending:
        raise RerankError("the LightGBM file is cut short")
    header, *sections = (
        dict(line.partition("=")[::2] for line in part.splitlines()) for part in body.split("\nTree=")
    )
    if header["num_tree_per_iteration"] != "1":
        raise RerankError("it is a multiclass model, with no single score to rank by")
    categories: list[int] = []
    trees = [_read_tree(section, categories) for section in sections]
    if "average_output" in header:
        for tree in trees:
            tree["value"] /= len(trees)
    names = header["feature_names"].split(" ")
    forest = Forest.from_trees(trees, n_features=len(names), categories=categories, rounds_to_float32=False)
    return Model(forest, names, {"imported_from": "LightGBM"})


def _read_tree(section: dict[str, str], categories: list[int]) -> np.ndarray:
    def numbers(key: str, dtype: type = np.int64) -> np.ndarray:
        return np.array(section[key].split(), dtype=dtype)

    if section.get("is_linear", "0") != "0":
        raise RerankError("it has linear trees, which are not supported")
    values = numbers("leaf_value", float)
    n_splits = len(values) - 1
    tree = np.zeros(2 * n_splits + 1, NODE)
    splits, leaves = tree[:n_splits], tree[n_splits:]
    leaves["feature"], leaves["value"] = LEAF, values
    if not n_splits:
        return tree
    leaves["cover"], splits["cover"] = numbers("leaf_count"), numbers("internal_count")
    splits["feature"], splits["threshold"] = numbers("split_feature", np.int32), numbers("threshold", float)
    splits["gain"] = numbers("split_gain", float)
    for side in ("left", "right"):
        child = numbers(f"{side}_child", np.int32)
        splits[side] = np.where(child < 0, n_splits - child - 1, child)

    decision = numbers("decision_type")
    missing = decision >> 2 & 3
    # Where LightGBM saw no missing value, it reads NaN as 0.
    missing_right = np.where(missing == _MISSING_NONE, splits["threshold"] < 0, decision & 2 == 0)
    splits["flags"] = MISSING_RIGHT * missing_right + ZERO_IS_MISSING * (missing == _MISSING_ZERO)
    for at in np.flatnonzero(decision & 1):
        bounds, index = numbers("cat_boundaries"), int(splits["threshold"][at])
        words = numbers("cat_threshold", np.uint32)[bounds[index] : bounds[index + 1]].astype("<u4")
        listed = np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little"))
        splits["flags"][at] = CATEGORICAL | MISSING_RIGHT
        splits["first_category"][at], splits["n_categories"][at] = len(categories), len(listed)
        categories += listed.tolist()
    return tree
