"""Turns a model into the requests that store it in the OpenSearch LTR plugin."""

import re
from dataclasses import dataclass
from typing import Any

from rerank_server.core.errors import RerankError, suggest
from rerank_server.core.importers.adapting import used_features
from rerank_server.core.trees.model import TreeModel
from rerank_trainer.exchange.feature_views import check_expressible, ltr_feature
from rerank_trainer.exchange.plugin_trees import MissingRule, Split, Tree, plugin_trees
from rerank_trainer.exchange.writers import write_ranklib, write_xgboost_dump, write_xgboost_saved

FORMATS = {
    "xgboost": ("model/xgboost+json", write_xgboost_dump),
    "xgboost-raw": ("model/xgboost+json+raw", write_xgboost_saved),
    "ranklib": ("model/ranklib", write_ranklib),
}


@dataclass(frozen=True)
class Export:
    """What to send to the plugin, and what to expect of it.

    Attributes:
        model: The body for `_createmodel`.
        feature_set: The body for `_featureset`, or None if the model does not define its features.
        features: The names that the plugin's feature set must hold; for RankLib, in this order.
        n_nodes: The size of the exported trees, which copied subtrees can multiply.
        score_offset: What the plugin's scores exceed ours by, since Lucene forbids negative ones.
        opensearch_versions: Where the scores match, in words.
    """

    model: dict[str, Any]
    feature_set: dict[str, Any] | None
    features: tuple[str, ...]
    n_nodes: int
    score_offset: float
    opensearch_versions: str


def export_model(
    model: TreeModel,
    format: str,
    *,
    name: str,
    opensearch_version: str | None = None,
    never_missing: bool = False,
) -> Export:
    """Return an export that ranks as `model` does, or refuse and name the feature in the way.

    Args:
        format: A key of FORMATS, or the plugin's own name for it.
        opensearch_version: The target. It matters where the feature set is the user's own, and so may
            have missing values. By default, the export suits every version from 3.2.
        never_missing: The user's word that their feature set always gives every feature a value.
    """
    found = [entry for key, entry in FORMATS.items() if format in (key, entry[0])]
    if not found:
        raise RerankError(f'There is no format "{format}". {suggest(format, FORMATS)}')
    (kind, write), version = found[0], _parse_version(opensearch_version or "3.2")
    if write is write_xgboost_saved and version < (3, 0):
        raise RerankError(f"OpenSearch {opensearch_version} does not read {kind}. Use --format xgboost.")
    definitions = {feature: model.features.definitions[feature] for feature in used_features(model)}
    for feature, definition in definitions.items():
        check_expressible(feature, definition)

    rule: MissingRule
    versions = "3.0 and later" if write is write_xgboost_saved else "every version"
    if definitions and all(definitions.values()):
        rule = "views"
    elif never_missing:
        rule = "never"
    elif write is write_ranklib:
        rule = "zero"
    elif version < (3, 2):
        rule, versions = "zero", "up to 3.1, and from 3.8"
    elif version < (3, 8):
        rule, versions = "right", "3.2 and later"
    else:
        rule, versions = "follow", "3.8 and later"
    trees, score_offset = plugin_trees(model, rule)

    splits = _splits(trees)
    names, feature_set = model.feature_names, None
    if rule == "views":
        views = sorted({split.view for split in splits})
        names = tuple(view.name for view in views)
        features = [ltr_feature(view, definitions[view.feature]) for view in views]
        feature_set = {"featureset": {"features": features}}
    body = {"model": {"name": name, "model": {"type": kind, "definition": write(trees, names)}}}
    return Export(body, feature_set, names, 2 * len(splits) + len(trees), score_offset, versions)


def _parse_version(text: str) -> tuple[int, int]:
    if not (found := re.match(r"(\d+)\.(\d+)", text)):
        raise RerankError(f'"{text}" is not an OpenSearch version. Write it like 3.5 or 2.19.1.')
    return int(found[1]), int(found[2])


def _splits(trees: list[Tree]) -> list[Split]:
    queue = list(trees)
    for node in queue:
        if isinstance(node, Split):
            queue += [node.left, node.right]
    return [node for node in queue if isinstance(node, Split)]
