"""The model folder: `model.json` and `forest.npz`, with no pickle."""

import hashlib
import io
import json
import os
import zipfile
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, TypeAdapter

from rerank_server.core.errors import RerankError
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.files import check_writable, replacing
from rerank_server.core.importers.detect import import_model
from rerank_server.core.model import Model
from rerank_server.core.trees.forest import Forest
from rerank_server.core.trees.model import TreeModel
from rerank_server.core.validation import validated

FORMAT_VERSION = 1
MANIFEST, ARRAYS = "model.json", "forest.npz"
_ARRAY_NAMES = ("nodes", "offsets", "categories")


class _Feature(BaseModel, extra="forbid"):
    name: str
    definition: dict[str, Any] | None


class _Manifest(BaseModel, extra="forbid", defer_build=True):
    format_version: int
    kind: Literal["forest"]
    features: list[_Feature]
    base: float
    rounds_to_float32: bool
    arrays_sha256: str
    facts: dict[str, Any]


def check_replaceable(folder: Path) -> None:
    """Refuse a place where saving a model would destroy anything but an older model."""
    check_writable(folder)
    if folder.is_file() or (
        folder.is_dir() and {path.name for path in folder.iterdir()} - {MANIFEST, ARRAYS, ".DS_Store"}
    ):
        raise RerankError(f"{folder} holds something other than a model. Choose a new or an empty folder.")


def save_model(model: Model, folder: str | os.PathLike[str]) -> None:
    check_replaceable(Path(folder))
    with replacing(Path(folder)) as draft:
        draft.mkdir()
        np.savez(draft / ARRAYS, **{name: getattr(model.forest, name) for name in _ARRAY_NAMES})
        manifest = _Manifest(
            format_version=FORMAT_VERSION,
            kind="forest",
            features=[
                _Feature(name=name, definition=written) for name, written in model.features.to_json().items()
            ],
            base=model.forest.base,
            rounds_to_float32=model.forest.rounds_to_float32,
            arrays_sha256=hashlib.sha256((draft / ARRAYS).read_bytes()).hexdigest(),
            facts=model.facts,
        )
        (draft / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")


def load_model(path: str | os.PathLike[str]) -> Model:
    """Open a model folder, or a LightGBM, XGBoost or RankLib file."""
    path = Path(path)
    if path.name in (MANIFEST, ARRAYS) and (path.parent / ARRAYS).exists():
        path = path.parent
    if not path.exists():
        raise RerankError(f"{path}: there is no model here. Check the path, or run `rerank train`.")
    try:
        return _read_folder(path) if path.is_dir() else import_model(path)
    except OSError as error:
        raise RerankError(
            f"{path}: cannot read {Path(error.filename or path).name}: {error.strerror}."
        ) from error
    except (ValueError, KeyError, EOFError, RecursionError, zipfile.BadZipFile) as error:
        raise RerankError(f"{path}: cannot use this model: {str(error).rstrip('.')}.") from error


def _read_folder(folder: Path) -> Model:
    try:
        written = json.loads((folder / MANIFEST).read_bytes())
    except ValueError as error:
        raise RerankError(f"{MANIFEST} is damaged ({error}). Copy or train the model again") from error
    if (
        isinstance(written, dict)
        and (version := written.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION
    ):
        raise RerankError(
            f"it has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade Rerank Server"
        )
    manifest = validated(TypeAdapter(_Manifest), written, MANIFEST)
    packed = (folder / ARRAYS).read_bytes()
    if hashlib.sha256(packed).hexdigest() != manifest.arrays_sha256:
        raise RerankError(f"{ARRAYS} is damaged: its checksum is wrong. Copy or train the model again")
    with np.load(io.BytesIO(packed), allow_pickle=False) as arrays:
        nodes, offsets, categories = (arrays[name] for name in _ARRAY_NAMES)
    forest = Forest(
        nodes, offsets, categories, len(manifest.features), manifest.base, manifest.rounds_to_float32
    )
    features = FeatureSet.from_json(
        {feature.name: feature.definition for feature in manifest.features}, MANIFEST
    )
    return TreeModel(forest, features, manifest.facts)
