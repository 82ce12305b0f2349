"""Reads the JSON of XGBoost's `save_model`, to give its margins."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.importers.nodes import Node, below, category_split, flatten, numbered_names
from rerank_server.core.importers.vocabulary import model_with_vocabularies
from rerank_server.core.trees.forest import MISSING_RIGHT, Forest
from rerank_server.core.trees.model import TreeModel

# `base_score` is saved on the scale of the objective's output.
_LINKS: dict[str, Callable[[float], float]] = {
    **dict.fromkeys(("binary:logistic", "reg:logistic"), lambda p: math.log(p / (1 - p))),
    **dict.fromkeys(("count:poisson", "reg:gamma", "reg:tweedie", "survival:aft", "survival:cox"), math.log),
    **dict.fromkeys(("rank:map", "rank:ndcg", "rank:pairwise", "binary:hinge", "binary:logitraw"), float),
    **dict.fromkeys(("reg:absoluteerror", "reg:linear", "reg:pseudohubererror", "reg:quantileerror"), float),
    **dict.fromkeys(("reg:squarederror", "reg:squaredlogerror"), float),
}


def read_xgboost_saved(saved: dict[str, Any]) -> TreeModel:
    learner = saved["learner"]
    booster, shape = learner["gradient_booster"], learner["learner_model_param"]
    objective = learner["objective"]["name"]
    if booster["name"] not in ("gbtree", "dart"):
        raise RerankError(
            f"its booster is {booster['name']}, and only trees are supported. Train with gbtree"
        )
    if int(shape["num_class"]) > 1 or int(shape.get("num_target", 1)) > 1:
        raise RerankError("it is a multiclass or multi-target model, with no single score to rank by")
    if objective not in _LINKS:
        raise RerankError(f"its objective {objective} is not supported. Choose from: {', '.join(_LINKS)}")
    model = booster.get("gbtree", booster)["model"]
    if len(model["trees"]) != int(model["gbtree_model_param"]["num_trees"]):
        raise ValueError("num_trees does not count the trees")
    # Dart's weights stand beside the trees in XGBoost 3.4, and a level higher in 3.2.
    weights = model.get("weight_drop") or booster.get("weight_drop") or [1] * len(model["trees"])
    weighted = list(zip(model["trees"], weights, strict=True))
    facts: dict[str, Any] = {"imported_from": "XGBoost", "objective": objective}
    if (best := learner.get("attributes", {}).get("best_iteration")) is not None:
        facts["best_iteration"] = int(best)
        if not 0 <= int(best) < len(weighted):
            raise ValueError("best_iteration is out of range")
        weighted = weighted[: (int(best) + 1) * int(model["gbtree_model_param"].get("num_parallel_tree", 1))]

    categories: list[int] = []
    n_features = int(shape["num_feature"])
    names = learner.get("feature_names") or numbered_names(n_features, start=0)
    if len(names) != n_features:
        raise ValueError("feature_names does not agree with num_feature")
    forest = Forest.from_trees(
        [_read_tree(tree, weight, categories) for tree, weight in weighted],
        n_features=n_features,
        categories=categories,
        base=_LINKS[objective](float(np.float32(shape["base_score"].strip("[]")))),
    )
    encodings = enumerate(model.get("cats", {}).get("enc", ()))
    vocabularies = {at: _vocabulary(names[at], encoded) for at, encoded in encodings if encoded["values"]}
    return model_with_vocabularies(forest, names, vocabularies, facts)


def _read_tree(tree: dict[str, Any], weight: float, categories: list[int]) -> np.ndarray:
    """Follows the children from the root, because pruning leaves dead nodes in the arrays."""
    slices, end = {}, 0
    for at, size in zip(tree.get("categories_nodes", ()), tree.get("categories_sizes", ()), strict=True):
        slices[at] = slice(end, end + max(size, 0))
        end = slices[at].stop
    split_types = tree.get("split_type") or [0] * len(tree["left_children"])
    unseen = set(range(len(tree["left_children"])))

    def read(at: int) -> tuple[Node, list[int]]:
        if at not in unseen:
            raise ValueError("a child's index is out of range, or is used twice")
        unseen.remove(at)
        children = [tree["left_children"][at], tree["right_children"][at]]
        condition, cover = tree["split_conditions"][at], tree["sum_hessian"][at]
        if children[0] == -1:
            return Node(value=condition * float(weight), cover=cover), []
        missing_right = not tree["default_left"][at]
        if split_types[at]:
            node = category_split(tree["categories"][slices[at]], categories, missing_is_listed=missing_right)
            children.reverse()  # XGBoost sends the listed categories right
        else:
            node = Node(threshold=below(condition), flags=MISSING_RIGHT * missing_right)
        feature, gain = tree["split_indices"][at], tree["loss_changes"][at]
        return node._replace(feature=feature, cover=cover, gain=gain), children

    return flatten(0, read)


def _vocabulary(name: str, encoded: dict[str, Any]) -> list[Any]:
    if "offsets" not in encoded:
        return encoded["values"]
    # XGBoost 3.2 counts characters where it means bytes, and so cuts such names in the wrong places.
    if not all(0 <= byte < 128 for byte in encoded["values"]):
        raise RerankError(
            f'"{name}" has categories beyond ASCII, whose names XGBoost does not save reliably. '
            "Train on the column's `.cat.codes`"
        )
    if encoded["offsets"] != sorted(encoded["offsets"]):
        raise ValueError("the categories' offsets are out of order")
    text = bytes(encoded["values"]).decode()
    return [text[start:stop] for start, stop in pairwise(encoded["offsets"])]
