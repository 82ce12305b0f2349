"""Reads RankLib's tree ensembles: LambdaMART, MART and Random Forests."""

import re
from xml.etree import ElementTree

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.importers.nodes import Node, flatten, numbered_names, with_missing_as_zero
from rerank_server.core.trees.forest import Forest
from rerank_server.core.trees.model import TreeModel

_ALGORITHMS = ("lambdamart", "mart", "random forests")


def read_ranklib(text: str) -> TreeModel:
    heading = re.match(r"\s*##(.*)", text)
    algorithm = heading[1].strip() if heading else "LambdaMART"
    if algorithm.lower() not in _ALGORITHMS:
        raise RerankError(
            f'it is a RankLib model of kind "{algorithm[:40]}", which is not made of trees. '
            "Train LambdaMART, MART or Random Forests"
        )
    if "<!DOCTYPE" in text or "<!ENTITY" in text:
        raise RerankError(
            "it declares XML entities, which RankLib never writes. Use the file as it was saved"
        )
    xml = re.sub(r"(?m)^[ \t]*##.*", "", text)
    ensembles = ElementTree.fromstring(f"<bag>{xml}</bag>")
    if not len(ensembles) or any(each.tag != "ensemble" for each in ensembles):
        raise ValueError("expected <ensemble>")
    trees = []
    for ensemble in ensembles:
        for written in ensemble:
            (root,) = written
            tree = with_missing_as_zero(flatten(root, _read_split))
            tree["value"] *= float(written.attrib["weight"]) / len(ensembles)  # a forest averages its bags
            trees.append(tree)
    n_features = 1 + max([0, *(int(tree["feature"].max()) for tree in trees)])
    names = numbered_names(n_features, start=1)
    facts = {"imported_from": f"RankLib {algorithm}", "open_ended": True}
    return TreeModel(Forest.from_trees(trees, n_features=n_features), names, facts)


def _read_split(split: ElementTree.Element) -> tuple[Node, list[ElementTree.Element]]:
    match [(child.tag, child.get("pos")) for child in split]:
        case [("output", _)]:
            return Node(value=float(split[0].text or "")), []
        case [("feature", _), ("threshold", _), ("split", "left" | None), ("split", "right" | None)]:
            if (number := int(split[0].text or "")) < 1:
                raise ValueError(f"features count from 1, but a split uses {number}")
            return Node(number - 1, threshold=float(np.float32(split[1].text or ""))), split[2:]
    raise ValueError("a <split> needs an <output>, or a <feature>, a <threshold>, a left and a right <split>")
