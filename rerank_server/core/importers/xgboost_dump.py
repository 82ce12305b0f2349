"""Reads XGBoost's JSON dump, which the LTR plugin calls `model/xgboost+json`."""

import json
import re
from typing import Any

from rerank_server.core.errors import RerankError
from rerank_server.core.importers.nodes import (
    Node,
    below,
    category_split,
    flatten,
    numbered_names,
    with_features_moved,
)
from rerank_server.core.trees.forest import MISSING_RIGHT, Forest
from rerank_server.core.trees.model import TreeModel


def read_xgboost_dump(dump: list[Any]) -> TreeModel:
    """A dump names only the features that it uses: "f0", "f1" keep their places, and others are sorted."""
    if not dump:
        raise RerankError("the XGBoost dump has no trees")
    used: dict[str, int] = {}
    categories: list[int] = []

    def read(written: dict[str, Any]) -> tuple[Node, list[Any]]:
        cover = written.get("cover", 0)
        if "leaf" in written:
            return Node(value=written["leaf"], cover=cover), []
        name, yes, no = written["split"], written["yes"], written["no"]
        if "split_condition" not in written:
            raise RerankError(
                f'the dump gives no threshold for "{name}", as happens with boolean columns. '
                "Save the model with save_model('model.json')"
            )
        children = {child["nodeid"]: child for child in written["children"]}
        if len(written["children"]) != 2 or yes == no or {yes, no, written.get("missing", no)} != {*children}:
            raise ValueError(f'a split on "{name}" points to a node that is not its child')
        missing_right = written.get("missing", no) == no
        if isinstance(condition := written["split_condition"], list):
            node = category_split(condition, categories, missing_is_listed=not missing_right)
        else:
            node = Node(threshold=below(condition), flags=MISSING_RIGHT * missing_right)
        node = node._replace(
            feature=used.setdefault(name, len(used)), cover=cover, gain=written.get("gain", 0)
        )
        return node, [children[yes], children[no]]

    # `get_dump` returns each tree as text.
    trees = [flatten(json.loads(tree) if isinstance(tree, str) else tree, read) for tree in dump]
    numbered = all(re.fullmatch(r"f(0|[1-9][0-9]*)", name) for name in used)
    count = max((int(name[1:]) + 1 for name in used), default=1) if numbered else 0
    names = numbered_names(count, start=0) if numbered else sorted(used)
    position_of = {name: position for position, name in enumerate(names)}
    positions = [position_of[name] for name in used]
    trees = [with_features_moved(tree, positions) for tree in trees]
    forest = Forest.from_trees(trees, n_features=len(names), categories=categories)
    return TreeModel(
        forest, names, {"imported_from": "XGBoost dump", "categorical": [], "open_ended": numbered}
    )
