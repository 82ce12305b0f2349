"""Reads LightGBM's text format, to give its raw scores."""

import json
import re
from typing import Any

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.importers.vocabulary import model_with_vocabularies
from rerank_server.core.trees.forest import (
    CATEGORICAL,
    LEAF,
    MISSING_RIGHT,
    NEAR_ZERO,
    NODE,
    ZERO_IS_MISSING,
    Forest,
)
from rerank_server.core.trees.model import TreeModel

_MISSING_NONE, _MISSING_ZERO = 0, 1


def read_lightgbm(text: str) -> TreeModel:
    body, ending, trailer = text.partition("\nend of trees")
    # The trailer ends with the categories' names, so a file that lost it would be misread.
    if not ending or ("\nparameters:" in trailer and "\nend of parameters" not in trailer):
        raise RerankError("the LightGBM file is cut short. Copy or save it again")
    header, *sections = (
        dict(line.strip().partition("=")[::2] for line in part.split("\n")) for part in body.split("\nTree=")
    )
    if header["num_tree_per_iteration"] != "1":
        raise RerankError("it is a multiclass model, with no single score to rank by. Train a ranker")
    if "tree_sizes" in header and len(header["tree_sizes"].split()) != len(sections):
        raise ValueError("tree_sizes does not count the trees that follow")
    categories: list[int] = []
    trees = [_read_tree(section, categories) for section in sections]
    if "average_output" in header:
        for tree in trees:
            tree["value"] /= len(trees)
    names = header["feature_names"].split(" ")
    if len(names) != int(header["max_feature_idx"]) + 1:
        raise ValueError("feature_names does not agree with max_feature_idx")
    forest = Forest.from_trees(trees, n_features=len(names), categories=categories, rounds_to_float32=False)
    facts = {"imported_from": "LightGBM", "objective": header.get("objective", "custom")}
    return model_with_vocabularies(forest, names, _vocabularies(header["feature_infos"], trailer), facts)


def _read_tree(section: dict[str, str], categories: list[int]) -> np.ndarray:
    def numbers(key: str, count: int, dtype: type = np.int32) -> np.ndarray:
        if len(words := section[key].split()) != count:
            raise ValueError(f"a tree's {key} has {len(words)} values, not {count}")
        return np.array(words, dtype=dtype)

    if section.get("is_linear", "0") != "0":
        raise RerankError("it has linear trees, which are not supported. Train without linear_tree")
    values = numbers("leaf_value", int(section["num_leaves"]), float)
    n_splits = len(values) - 1
    tree = np.zeros(2 * n_splits + 1, NODE)
    splits, leaves = tree[:n_splits], tree[n_splits:]
    leaves["feature"], leaves["value"] = LEAF, values
    if not n_splits:
        return tree
    leaves["cover"] = numbers("leaf_count", n_splits + 1, float)
    splits["cover"] = numbers("internal_count", n_splits, float)
    splits["feature"] = numbers("split_feature", n_splits)
    splits["gain"] = numbers("split_gain", n_splits, float)
    for side in ("left", "right"):
        child = numbers(f"{side}_child", n_splits)
        splits[side] = np.where(child < 0, n_splits - child - 1, child)

    # LightGBM reads whatever is near zero as 0, so all of that must go one way.
    threshold = numbers("threshold", n_splits, float)
    edge = np.where(threshold < 0, np.nextafter(-NEAR_ZERO, -1), NEAR_ZERO)
    splits["threshold"] = np.where(np.abs(threshold) <= NEAR_ZERO, edge, threshold)
    decision = numbers("decision_type", n_splits)
    missing = decision >> 2 & 3
    # Where LightGBM saw no missing value, it reads NaN as 0.
    missing_right = np.where(missing == _MISSING_NONE, threshold < 0, decision & 2 == 0)
    splits["flags"] = MISSING_RIGHT * missing_right + ZERO_IS_MISSING * (missing == _MISSING_ZERO)

    if len(by_category := np.flatnonzero(decision & 1)):
        bounds = numbers("cat_boundaries", len(by_category) + 1)
        if (np.diff(bounds, prepend=0) < 0).any() or (
            threshold[by_category] != range(len(by_category))
        ).any():
            raise ValueError("a split's categories are out of range")
        bitsets = np.split(numbers("cat_threshold", bounds[-1], np.uint32).astype("<u4"), bounds[1:-1])
        for at, words in zip(by_category, bitsets, strict=True):
            listed = np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little"))
            splits["flags"][at] = CATEGORICAL | MISSING_RIGHT
            splits["first_category"][at], splits["n_categories"][at] = len(categories), len(listed)
            categories += listed.tolist()
    return tree


def _vocabularies(feature_infos: str, trailer: str) -> dict[int, list[Any]]:
    """The file lists the categories of pandas columns in order, but does not say of which columns."""
    written = trailer.partition("\npandas_categorical:")[2].partition("\n")[0]
    if not (vocabularies := json.loads(written or "null")):
        return {}
    declared = re.search(r"\[categorical_feature: ([\d,]+)\]", trailer)
    codes = {int(feature): [0] for feature in declared[1].split(",")} if declared else {}
    for feature, info in enumerate(feature_infos.split()):
        if info != "none" and not info.startswith("["):
            codes[feature] = list(map(int, info.split(":")))
    found = dict(zip(sorted(codes), vocabularies, strict=False))
    if len(codes) != len(vocabularies) or any(max(codes[at]) >= (len(found[at]) or 1) for at in found):
        raise RerankError(
            "it was trained on pandas categories that cannot be matched with its features, as happens with "
            "ordered ones. To score by `.cat.codes`, delete the file's last line, pandas_categorical"
        )
    return found
