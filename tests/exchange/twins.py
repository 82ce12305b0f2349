"""Naive scorers written from the source of RankLib and of the LTR plugin."""

import json
from xml.etree import ElementTree

import numpy as np


def ranklib_scores(text, X):
    bags = ElementTree.fromstring(f"<bags>{text[text.index('<ensemble>') :]}</bags>")

    def output(split, row):
        while split[0].tag == "feature":
            value = row[int(split[0].text) - 1]
            split = split[2] if (0 if np.isnan(value) else value) <= np.float32(split[1].text) else split[3]
        return float(split[0].text)

    return [
        np.mean([sum(float(tree.get("weight")) * output(tree[0], row) for tree in bag) for bag in bags])
        for row in X.astype(np.float32)
    ]


def plugin_scores(body, names, X, version):
    """Score a `_createmodel` body as the plugin for an OpenSearch version, such as (3, 5), does."""
    kind, definition = body["model"]["model"]["type"], body["model"]["model"]["definition"]
    if kind == "model/ranklib":
        return ranklib_scores(definition, X)

    def goes_left(value, condition, missing_left):
        if np.isnan(value) and version >= (3, 2):
            return missing_left and version >= (3, 8)
        return (0 if np.isnan(value) else value) < np.float32(condition)

    def dumped(node, row):
        while "leaf" not in node:
            left = goes_left(row[node["split"]], node["split_condition"], node["missing"] == node["yes"])
            node = node["children"][0 if left else 1]
        return node["leaf"]

    def saved(tree, row):
        at = 0
        while tree["left_children"][at] != -1:
            value = row[written["learner"]["feature_names"][tree["split_indices"][at]]]
            left = goes_left(value, tree["split_conditions"][at], tree["default_left"][at])
            at = tree["left_children" if left else "right_children"][at]
        return tree["base_weights"][at]

    written = json.loads(definition)
    leaf, trees = dumped, written
    if kind.endswith("raw"):
        leaf, trees = saved, written["learner"]["gradient_booster"]["model"]["trees"]
    rows = (dict(zip(names, row, strict=True)) for row in X.astype(np.float32))
    return [sum(leaf(tree, row) for tree in trees) for row in rows]
