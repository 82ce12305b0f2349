"""The three forms in which the LTR plugin takes trees. Each writer returns a model's `definition`."""

import json
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np

from rerank_trainer.exchange.plugin_trees import Split, Tree

_NO_PARENT = 2**31 - 1


def write_ranklib(trees: Sequence[Tree], names: Sequence[str]) -> str:
    numbers = {name: number for number, name in enumerate(names, start=1)}
    lines = ["## LambdaMART", f"## No. of trees = {len(trees)}", "", "<ensemble>"]

    def write(tree: Tree, opening: str) -> None:
        lines.append(opening)
        if isinstance(tree, Split):
            lines.append(f"<feature> {numbers[tree.view.name]} </feature>")
            lines.append(f"<threshold> {_short(tree.threshold)} </threshold>")
            write(tree.left, '<split pos="left">')
            write(tree.right, '<split pos="right">')
        else:
            lines.append(f"<output> {_short(tree)} </output>")
        lines.append("</split>")

    for number, tree in enumerate(trees, start=1):
        lines.append(f'<tree id="{number}" weight="1.0">')
        write(tree, "<split>")
        lines.append("</tree>")
    return "\n".join([*lines, "</ensemble>", ""])


def write_xgboost_dump(trees: Sequence[Tree], names: Sequence[str]) -> str:
    def write(tree: Tree, ids: Iterator[int], depth: int) -> dict[str, Any]:
        nodeid = next(ids)
        if not isinstance(tree, Split):
            return {"nodeid": nodeid, "leaf": _short(tree)}
        yes, no = write(tree.left, ids, depth + 1), write(tree.right, ids, depth + 1)
        return {
            "nodeid": nodeid,
            "depth": depth,
            "split": tree.view.name,
            "split_condition": _condition(tree),
            "yes": yes["nodeid"],
            "no": no["nodeid"],
            "missing": (yes if tree.missing_left else no)["nodeid"],
            "children": [yes, no],
        }

    return _compact([write(tree, count(), 0) for tree in trees])


def write_xgboost_saved(trees: Sequence[Tree], names: Sequence[str]) -> str:
    """Holds more than the plugin reads, so that XGBoost itself can load it."""
    positions = {name: position for position, name in enumerate(names)}
    model = {
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
        "iteration_indptr": list(range(len(trees) + 1)),
        "tree_info": [0] * len(trees),
        "trees": [{"id": number, **_saved_tree(tree, positions)} for number, tree in enumerate(trees)],
    }
    learner = {
        "attributes": {},
        "feature_names": list(names),
        "feature_types": ["float"] * len(names),
        "gradient_booster": {"name": "gbtree", "model": model},
        "learner_model_param": {"base_score": "0", "num_class": "0", "num_feature": str(len(names))},
        "objective": {"name": "rank:pairwise"},  # the ranking objective that every plugin version knows
    }
    return _compact({"learner": learner, "version": [3, 0, 0]})


def _saved_tree(root: Tree, positions: dict[str, int]) -> dict[str, Any]:
    # Level by level, because XGBoost looks for the right child just after the left one.
    queue, parents, rows = [root], [_NO_PARENT], []
    for at, node in enumerate(queue):
        if isinstance(node, Split):
            feature = positions[node.view.name]
            rows.append((len(queue), len(queue) + 1, feature, _condition(node), int(node.missing_left), 0.0))
            queue += [node.left, node.right]
            parents += [at, at]
        else:  # XGBoost reads a leaf's value from split_conditions, and the plugin from base_weights
            rows.append((-1, -1, 0, _short(node), 0, _short(node)))
    keys = (
        "left_children",
        "right_children",
        "split_indices",
        "split_conditions",
        "default_left",
        "base_weights",
    )
    return {
        **dict(zip(keys, zip(*rows, strict=True), strict=True)),
        **{key: [] for key in ("categories", "categories_nodes", "categories_segments", "categories_sizes")},
        "parents": parents,
        "split_type": [0] * len(rows),
        "loss_changes": [0.0] * len(rows),
        "sum_hessian": [0.0] * len(rows),
        "tree_param": {
            "num_nodes": str(len(rows)),
            "num_feature": str(len(positions)),
            "size_leaf_vector": "1",
        },
    }


def _condition(split: Split) -> float:
    """XGBoost tests with `<`, so it needs the next float32 up."""
    return _short(float(np.nextafter(np.float32(split.threshold), np.float32(np.inf))))


def _short(value: float) -> float:
    """Nine digits name a float32."""
    return float(f"{value:.9g}")


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)
