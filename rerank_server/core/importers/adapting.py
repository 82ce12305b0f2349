"""Tells an imported model what its file left out: its features' names, and what missing meant."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from rerank_server.core.errors import FeatureMismatchError, RerankError, suggest
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.importers.nodes import with_features_moved, with_missing_as_zero
from rerank_server.core.trees.model import TreeModel


def used_features(model: TreeModel) -> list[str]:
    n_splits = model.forest.importance("splits")
    return [name for name, count in zip(model.feature_names, n_splits, strict=True) if count]


def with_feature_names(
    model: TreeModel, names: Sequence[str], *, match: Literal["name", "position"] | None = None
) -> TreeModel:
    """Return a model whose features are `names`, in that order.

    By default, features that the file names are matched by name, and those that it numbers by position.
    """
    own, position_of = model.feature_names, {name: position for position, name in enumerate(names)}
    if len(position_of) < len(names):
        twice = next(name for position, name in enumerate(names) if position_of[name] != position)
        raise RerankError(f'The feature "{twice}" is named twice. List each one once.')
    numbered = all(re.fullmatch(r"(f|Column_)\d+", name) for name in own)
    if match == "position" or (not match and numbered and not position_of.keys() >= set(own)):
        # RankLib files and dumps do not say how many features follow the last one used.
        if len(names) < len(own) or (len(names) > len(own) and not model.facts.get("open_ended")):
            raise FeatureMismatchError(
                f"The model has {len(own)} features, but {len(names)} are named. "
                "Name each one, in the order of training."
            )
        renamed = dict(zip(own, names, strict=False))
    elif absent := [name for name in used_features(model) if name not in position_of]:
        raise FeatureMismatchError(
            f'The model\'s feature "{absent[0]}" is not among those named. {suggest(absent[0], names)}'
        )
    else:
        renamed = {name: name for name in own if name in position_of}
    positions = [position_of[renamed[name]] if name in renamed else 0 for name in own]
    nodes = with_features_moved(model.forest.nodes, positions)
    facts = {key: value for key, value in model.facts.items() if key != "open_ended"}
    if "categorical" in facts:
        facts["categorical"] = [renamed[name] for name in facts["categorical"] if name in renamed]
    definitions = dict.fromkeys(names) | {
        new: model.features.definitions[old] for old, new in renamed.items()
    }
    return TreeModel(
        replace(model.forest, nodes=nodes, n_features=len(names)), FeatureSet(definitions), facts
    )


def reading_missing_as_zero(model: TreeModel) -> TreeModel:
    """Return the model as it scores where a missing number is filled with 0."""
    forest = replace(model.forest, nodes=with_missing_as_zero(model.forest.nodes))
    return TreeModel(forest, model.features, model.facts | {"missing_as_zero": True})


def with_definitions(model: TreeModel, configured: FeatureSet) -> TreeModel:
    """Return the model with a config's definitions, which must hash a value only where it expects a hash."""
    features = model.features.defined_by(configured)
    if "imported_from" in model.facts:
        hashed, expected = set(features.categorical), set(model.facts.get("categorical", ()))
        for name in used_features(model):
            if name in (hashed & model.categorical) - expected:
                raise FeatureMismatchError(
                    f'it reads "{name}" as codes that its file does not explain. Train it on a data frame in '
                    "which that column has the type `category`"
                )
            if name in hashed - expected:
                raise FeatureMismatchError(f'it reads "{name}" as a number. Remove `categorical: true`')
            if name in expected - hashed:
                raise FeatureMismatchError(f'it reads "{name}" as a category. Add `categorical: true`')
    return TreeModel(model.forest, features, model.facts)
