"""What may stand under `models` in rerank.yaml, and how it becomes a scorer."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Discriminator, Tag

from rerank_server.core.errors import FeatureMismatchError, RerankError, located, suggest
from rerank_server.core.features.definitions import FirstStageFeature
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.model import Model
from rerank_server.core.model_store import load_model
from rerank_server.core.request import FieldKind
from rerank_server.core.text.locating import names_text_model
from rerank_server.core.text.manifest import is_text_model, read_manifest
from rerank_server.core.text.settings import TextSettings
from rerank_server.scoring.cascade import CascadeScorer, CascadeSettings, Stage
from rerank_server.scoring.first_stage import FIRST_STAGE, FirstStageScorer
from rerank_server.scoring.learned import LearnedScorer
from rerank_server.scoring.scorer import Scorer

# A config's bare `out/ltr` is a model still to be trained. Only these owners are taken to mean the hub.
_PUBLISHERS = ("sentence-transformers", "cross-encoder", "intfloat", "BAAI")


def _kind_of(value: Any) -> str | None:
    if isinstance(value, str | Path):
        return "<path>"
    keys = value if isinstance(value, dict) else getattr(type(value), "model_fields", ())
    return next((f"<{key}>" for key in ("text_model", "cascade") if key in keys), None)


ModelSource = Annotated[
    Annotated[Path, Tag("<path>")]
    | Annotated[TextSettings, Tag("<text_model>")]
    | Annotated[CascadeSettings, Tag("<cascade>")],
    Discriminator(
        _kind_of,
        custom_error_type="model_kind",
        custom_error_message="a model is a path, a hub name, or settings with the key text_model or cascade",
    ),
]
AnyModel = Scorer | Model | str | os.PathLike[str]


@dataclass(frozen=True)
class Surroundings:
    """The rest of a config, which its models must fit."""

    path: Path
    features: FeatureSet
    window: int
    first_stage: dict[str, Any] | None


def as_scorer(model: AnyModel) -> Scorer:
    if isinstance(model, str | os.PathLike):
        if names_text_model(model, Path()):
            return _text_scorer(TextSettings(text_model=Path(model).as_posix()), Path())
        model = load_model(model)
    return LearnedScorer(model) if isinstance(model, Model) else model


def text_settings(source: ModelSource, base: Path) -> TextSettings | None:
    """Return None unless a config's entry is a text model. Relative paths count from `base`."""
    if isinstance(source, Path) and names_text_model(source, base):
        is_meant = (base / source.expanduser()).exists() or source.parts[0] in _PUBLISHERS
        return TextSettings(text_model=source.as_posix()) if is_meant else None
    return source if isinstance(source, TextSettings) else None


def fields_read_by(source: ModelSource, base: Path) -> list[tuple[str, FieldKind]]:
    """Return the document fields that a model needs beyond those of the config's features."""
    if not (settings := text_settings(source, base)):
        return []
    folder = base / Path(settings.text_model).expanduser()
    return settings.fields_read(read_manifest(folder).text if is_text_model(folder) else None)


def learned_paths(sources: Mapping[str, ModelSource], base: Path) -> dict[str, Path]:
    """Return where the models that are trained on features are, or are to be written."""
    return {
        name: base / source.expanduser()
        for name, source in sources.items()
        if isinstance(source, Path) and not text_settings(source, base)
    }


def load_models(sources: Mapping[str, ModelSource], around: Surroundings) -> dict[str, Model]:
    paths = learned_paths(sources, around.path.parent)
    return {name: _fitted(name, load_model(path), around) for name, path in paths.items()}


def load_scorers(sources: Mapping[str, ModelSource], around: Surroundings) -> dict[str, Scorer]:
    models, base = load_models(sources, around), around.path.parent
    scorers: dict[str, Scorer] = {FIRST_STAGE: FirstStageScorer()}
    for name, source in sorted(sources.items(), key=lambda entry: isinstance(entry[1], CascadeSettings)):
        with located(f"{around.path}, models.{name}"):
            if isinstance(source, CascadeSettings):
                scorers[name] = _cascade(source, scorers)
            elif settings := text_settings(source, base):
                scorers[name] = _text_scorer(settings, base)
            else:
                scorers[name] = LearnedScorer(models[name])
    return {name: scorers[name] for name in sources}


def _text_scorer(settings: TextSettings, base: Path) -> Scorer:
    """Imports here, so that serving trees loads neither ONNX Runtime nor a tokenizer."""
    from rerank_server.core.text.matcher import open_matcher
    from rerank_server.scoring.text import TextScorer

    return TextScorer(open_matcher(settings, base))


def _cascade(settings: CascadeSettings, scorers: Mapping[str, Scorer]) -> Scorer:
    plain = {name: scorer for name, scorer in scorers.items() if not isinstance(scorer, CascadeScorer)}
    stages = []
    for name, top in zip(settings.cascade, [None, *settings.tops], strict=True):
        if (scorer := plain.get(name)) is None:
            raise RerankError(f'"{name}" is no model of this config, or is a cascade. {suggest(name, plain)}')
        if (
            top
            and isinstance(scorer, LearnedScorer)
            and (scorer.model.attends or scorer.model.features.looks_across_list)
        ):
            raise RerankError(
                f'"{name}" compares each document with the whole window, so it cannot score just the best '
                f"{top}. Make it the first stage."
            )
        stages.append(Stage(name, scorer, top))
    return CascadeScorer(stages)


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
