"""Lets a model that was trained on a data frame's category codes read the categories themselves."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.tables import category_code
from rerank_server.core.trees.forest import CATEGORICAL, Forest
from rerank_server.core.trees.model import TreeModel


def model_with_vocabularies(
    forest: Forest, names: Sequence[str], vocabularies: Mapping[int, Sequence[Any]], facts: dict[str, Any]
) -> TreeModel:
    """Make splits list each category's hash, which is how text reaches a tree, beside its number.

    Args:
        vocabularies: For a feature's position, its categories in the order of their codes.
    """
    aliases = {feature: _aliases(names[feature], words) for feature, words in vocabularies.items()}
    n_owners = {
        feature: Counter(n for pair in pairs for n in set(pair)) for feature, pairs in aliases.items()
    }
    nodes, categories = forest.nodes.copy(), list[int]()
    for at in np.flatnonzero(nodes["flags"] & CATEGORICAL):
        feature, first, count = nodes[["feature", "first_category", "n_categories"]][at].item()
        listed = forest.categories[first : first + count].tolist()
        if feature in aliases:
            listed = sorted({number for code in listed for number in aliases[feature][code]})
            if any(n_owners[feature][number] > 1 for number in listed):
                raise RerankError(
                    f'two categories of "{names[feature]}" share a hash. Train on the column\'s `.cat.codes`'
                )
        nodes["first_category"][at], nodes["n_categories"][at] = len(categories), len(listed)
        categories += listed
    forest = replace(forest, nodes=nodes, categories=np.array(categories, np.int32))
    return TreeModel(forest, names, facts | {"categorical": [names[feature] for feature in vocabularies]})


def _aliases(name: str, words: Sequence[Any]) -> list[tuple[int, int]]:
    """An array stands for text by its code. A whole number can only stand for itself."""
    if all(isinstance(word, str) for word in words):
        return [(code, category_code(word)) for code, word in enumerate(words)]
    if all(type(word) in (int, float) and 0 <= word <= 2**24 and word == int(word) for word in words):
        return [(word, category_code(str(word))) for word in map(int, words)]
    raise RerankError(
        f'the categories of "{name}" are neither text nor whole numbers from 0 to 2**24. '
        "Train on the column as text"
    )
