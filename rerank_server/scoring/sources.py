"""What may stand under `models` in rerank.yaml, and how it becomes a scorer."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rerank_server.core.errors import FeatureMismatchError
from rerank_server.core.features.definitions import FirstStageFeature
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.model import Model
from rerank_server.core.model_store import load_model
from rerank_server.core.request import FieldKind
from rerank_server.scoring.learned import LearnedScorer
from rerank_server.scoring.scorer import Scorer

ModelSource = Path
AnyModel = Scorer | Model | str | os.PathLike[str]


@dataclass(frozen=True)
class Surroundings:
    """The rest of a config, which its models must fit."""

    path: Path
    features: FeatureSet
    window: int
    first_stage: dict[str, Any] | None


def as_scorer(model: AnyModel) -> Scorer:
    model = load_model(model) if isinstance(model, str | os.PathLike) else model
    return LearnedScorer(model) if isinstance(model, Model) else model


def fields_read_by(source: ModelSource) -> list[tuple[str, FieldKind]]:
    """Return the document fields that a model needs beyond those of the config's features."""
    return []


def load_models(sources: Mapping[str, ModelSource], around: Surroundings) -> dict[str, Model]:
    """Return the models that are trained on features."""
    return {
        name: _fitted(name, load_model(around.path.parent / path.expanduser()), around)
        for name, path in sources.items()
    }


def load_scorers(sources: Mapping[str, ModelSource], around: Surroundings) -> dict[str, Scorer]:
    return {name: LearnedScorer(model) for name, model in load_models(sources, around).items()}


def _fitted(name: str, model: Model, around: Surroundings) -> Model:
    """Check that a model would see what it was trained on."""
    if not around.features.names:
        return model
    window, first_stage = model.facts.get("window"), model.facts.get("first_stage")
    try:
        features = model.features.defined_by(around.features)
        if features.looks_across_list and window not in (None, around.window):
            raise FeatureMismatchError(f"its relative features were trained on a window of {window}")
        reads_score = any(isinstance(kind, FirstStageFeature) for kind in features.definitions.values())
        if reads_score and around.first_stage and first_stage not in (None, around.first_stage):
            raise FeatureMismatchError(f"it was trained on the scores of first_stage {first_stage}")
    except FeatureMismatchError as error:
        raise FeatureMismatchError(
            f"{around.path}, models.{name}: {error}. Train it again, or restore the config."
        ) from None
    return model.with_features(features)
