"""Models whose scores say which model gave them."""

import numpy as np

from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.trees.forest import LEAF, NODE, Forest
from rerank_server.core.trees.model import TreeModel

DOCUMENTS = [{"id": "cheap", "price": 1}, {"id": "dear", "price": 99}]


def stump(feature, threshold, low, high):
    tree = np.zeros(3, NODE)
    tree["feature"], tree["value"], tree["threshold"] = [feature, LEAF, LEAF], [0, low, high], threshold
    tree["left"][0], tree["right"][0] = 1, 2
    return tree


def paying(reward, definition=None, **facts):
    """Gives `reward` for a price above 10, and 0 otherwise."""
    features = FeatureSet.from_json({"price": definition or {"field": "price"}}, "test")
    return TreeModel(Forest.from_trees([stump(0, 10, 0, reward)], n_features=1), features, facts)
