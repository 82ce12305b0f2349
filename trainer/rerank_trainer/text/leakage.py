"""Keeps trees from learning on the scores that a text model gives its own training queries.

Those scores are far better than any on a new query, so trees would trust them too much.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.model import Model
from rerank_server.core.text.locating import locate
from rerank_server.core.text.manifest import Manifest, is_text_model, read_manifest
from rerank_server.scoring.cascade import CascadeScorer
from rerank_server.scoring.learned import LearnedScorer
from rerank_server.scoring.scorer import Scorer
from rerank_trainer.datasets.splits import keys_seen_in_training, text_key

# In a model's folder: its twins, each of which was trained without one fold of the queries.
FOLDS = "folds"
# The fact that lists the queries whose labels shaped the weights. "seen_queries" adds the validation ones.
TRAINED = "trained_queries"


def trained_keys(facts: Mapping[str, str]) -> np.ndarray:
    return keys_seen_in_training({"seen_queries": facts.get(TRAINED, "")})


class UnseenFeatures:
    """For each query, the features as computed by text models that never trained on it."""

    def __init__(self, features: FeatureSet) -> None:
        self.features, self._sets = features, dict[tuple[Path, ...], FeatureSet]()
        self._choices: dict[str, dict[Path, set[int]]] = {}
        for name, matcher in features.matchers.items():
            if TRAINED in matcher.encoder.manifest.facts:
                folder = locate(matcher.settings.text_model, features.base)
                # A twin could not use the vectors in a field, which are the whole model's.
                twins = filter(is_text_model, sorted(folder.glob(f"{FOLDS}/*"))) if matcher.text.paths else ()
                self._choices[name] = {
                    each: set(trained_keys(read_manifest(each).facts).tolist()) for each in (folder, *twins)
                }

    def of(self, query: str) -> FeatureSet | None:
        """Return None if some text feature has no model that is new to the query."""
        key, chosen, changes = text_key(query), [], {}
        for name, choices in self._choices.items():
            if (
                folder := next((each for each, trained in choices.items() if key not in trained), None)
            ) is None:
                return None
            chosen.append(folder)
            if folder != next(iter(choices)):
                changes[name] = {
                    "text_model": str(folder),
                    **dict.fromkeys(("version", "vectors", "vector_field")),
                }
        if not changes:
            return self.features
        if tuple(chosen) not in self._sets:
            self._sets[tuple(chosen)] = self.features.with_text_settings(changes)
        return self._sets[tuple(chosen)]


def learners_in(ranker: Model | Scorer) -> list[Model | Manifest]:
    """Return all inside a ranker that may have been trained on judgments. Each has `facts`."""
    if isinstance(ranker, CascadeScorer):
        return [each for stage in ranker.stages for each in learners_in(stage.scorer)]
    if isinstance(ranker, LearnedScorer):
        return learners_in(ranker.model)
    if isinstance(ranker, Model):
        return [ranker, *(matcher.encoder.manifest for matcher in ranker.features.matchers.values())]
    return [matcher.encoder.manifest] if (matcher := getattr(ranker, "matcher", None)) else []
