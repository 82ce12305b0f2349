"""The model folder: `model.json`, and arrays or an ONNX graph, with no pickle."""

import hashlib
import io
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, TypeAdapter

from rerank_server.core.blend import BlendModel
from rerank_server.core.errors import RerankError
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.files import check_writable, replacing
from rerank_server.core.importers.detect import import_model
from rerank_server.core.model import Model
from rerank_server.core.trees.forest import Forest
from rerank_server.core.trees.model import TreeModel
from rerank_server.core.validation import validated

FORMAT_VERSION = 1
MANIFEST, FOREST, GRAPH, ENCODING = "model.json", "forest.npz", "network.onnx", "encoding.npz"
_FOREST_ARRAYS = ("nodes", "offsets", "categories")
_Weight = Annotated[float, Field(ge=0, le=1e30)]


class _Part(BaseModel, extra="forbid", defer_build=True):
    pass


class _Feature(_Part):
    name: str
    definition: dict[str, Any] | None


class _Forest(_Part):
    kind: Literal["forest"] = "forest"
    base: float
    rounds_to_float32: bool
    arrays_sha256: str

    @classmethod
    def write(cls, model: Any, folder: Path) -> "_Forest":
        forest = model.forest
        checksum = _write_arrays(folder / FOREST, {name: getattr(forest, name) for name in _FOREST_ARRAYS})
        return cls(base=forest.base, rounds_to_float32=forest.rounds_to_float32, arrays_sha256=checksum)

    def read(self, folder: Path, features: FeatureSet, facts: dict[str, Any]) -> Model:
        nodes, offsets, categories = map(
            _arrays(folder / FOREST, self.arrays_sha256).__getitem__, _FOREST_ARRAYS
        )
        forest = Forest(nodes, offsets, categories, len(features.names), self.base, self.rounds_to_float32)
        return TreeModel(forest, features, facts)


class _Network(_Part):
    kind: Literal["network"] = "network"
    heads: list[str]
    attends: bool
    graph_sha256: str
    encoding_sha256: str

    @classmethod
    def write(cls, model: Any, folder: Path) -> "_Network":
        return cls(
            heads=list(model.heads),
            attends=model.attends,
            graph_sha256=_write(folder / GRAPH, model.graph),
            encoding_sha256=_write_arrays(folder / ENCODING, model.encoding.arrays),
        )

    def read(self, folder: Path, features: FeatureSet, facts: dict[str, Any]) -> Model:
        # Trees are served without waiting for ONNX Runtime.
        from rerank_server.core.networks.encoding import Encoding
        from rerank_server.core.networks.model import NetworkModel

        encoding = Encoding(**_arrays(folder / ENCODING, self.encoding_sha256))
        graph = _checked(folder / GRAPH, self.graph_sha256)
        return NetworkModel(graph, encoding, features, facts, self.heads, self.attends)


class _Blend(_Part):
    kind: Literal["blend"] = "blend"
    forest: tuple[_Weight, _Forest]
    network: tuple[_Weight, _Network]

    @classmethod
    def write(cls, model: Any, folder: Path) -> "_Blend":
        (forest_weight, forest), (network_weight, network) = model.parts
        return cls(
            forest=(forest_weight, _Forest.write(forest, folder)),
            network=(network_weight, _Network.write(network, folder)),
        )

    def read(self, folder: Path, features: FeatureSet, facts: dict[str, Any]) -> Model:
        parts = [(weight, part.read(folder, features, {})) for weight, part in (self.forest, self.network)]
        return BlendModel(parts, features, facts)


class _Facts(BaseModel, strict=True, defer_build=True):
    """Those of a model's facts that serving reads."""

    categorical: list[str] = []
    effects: list[FiniteFloat] = []
    missing_shares: list[FiniteFloat] = []
    opensearch_version: str = ""


class _Header(_Part):
    format_version: int
    features: list[_Feature]
    facts: dict[str, Any]


_AnyKind = Annotated[_Forest | _Network | _Blend, Field(discriminator="kind")]


def check_replaceable(folder: Path) -> None:
    """Refuse a place where saving a model would destroy anything but an older model."""
    check_writable(folder)
    ours = {MANIFEST, FOREST, GRAPH, ENCODING, ".DS_Store"}
    if folder.is_file() or (folder.is_dir() and {path.name for path in folder.iterdir()} - ours):
        raise RerankError(f"{folder} holds something other than a model. Choose a new or an empty folder.")


def save_model(model: Model, folder: str | os.PathLike[str]) -> None:
    check_replaceable(Path(folder))
    kind = _Forest if isinstance(model, TreeModel) else _Blend if isinstance(model, BlendModel) else _Network
    features = [_Feature(name=name, definition=written) for name, written in model.features.to_json().items()]
    header = _Header(format_version=FORMAT_VERSION, features=features, facts=model.facts)
    with replacing(Path(folder)) as draft:
        draft.mkdir()
        manifest = {**kind.write(model, draft).model_dump(), **json.loads(header.model_dump_json())}
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2, ensure_ascii=False) + "\n", "utf-8")


def load_model(path: str | os.PathLike[str]) -> Model:
    """Open a model folder, or a LightGBM, XGBoost or RankLib file."""
    path = Path(path)
    if path.name in (MANIFEST, FOREST, GRAPH) and any(
        path.with_name(name).exists() for name in (FOREST, GRAPH)
    ):
        path = path.parent
    if not path.exists():
        raise RerankError(f"{path}: there is no model here. Check the path, or run `rerank train`.")
    try:
        return _read_folder(path) if path.is_dir() else import_model(path)
    except OSError as error:
        raise RerankError(
            f"{path}: cannot read {Path(error.filename or path).name}: {error.strerror}."
        ) from error
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise RerankError(f"{path}: cannot use this model: {str(error).rstrip('.')}.") from error


def load_trees(path: str | os.PathLike[str]) -> TreeModel:
    if not isinstance(model := load_model(path), TreeModel):
        raise RerankError(f"{path} holds {model.summary}, and this works on trees only.")
    return model


def _read_folder(folder: Path) -> Model:
    try:
        written = json.loads((folder / MANIFEST).read_bytes())
    except ValueError as error:
        raise RerankError(f"{MANIFEST} is damaged ({error}). Copy or train the model again") from error
    written = validated(TypeAdapter(dict[str, Any]), written, MANIFEST)
    if (version := written.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise RerankError(
            f"it has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade Rerank Server"
        )
    common = {key: written.pop(key) for key in _Header.model_fields if key in written}
    header = validated(TypeAdapter(_Header), common, MANIFEST)
    kind: _Forest | _Network | _Blend = validated(TypeAdapter(_AnyKind), written, MANIFEST)
    validated(TypeAdapter(_Facts), header.facts, f"{MANIFEST}, facts")
    features = FeatureSet.from_json({each.name: each.definition for each in header.features}, MANIFEST)
    if len(features.names) < len(header.features):
        raise RerankError("its features' names are not distinct")
    return kind.read(folder, features, header.facts)


def _write(path: Path, content: bytes) -> str:
    path.write_bytes(content)
    return hashlib.sha256(content).hexdigest()


def _write_arrays(path: Path, arrays: Mapping[str, Any]) -> str:
    np.savez(packed := io.BytesIO(), **arrays)
    return _write(path, packed.getvalue())


def _checked(path: Path, checksum: str) -> bytes:
    if hashlib.sha256(content := path.read_bytes()).hexdigest() != checksum:
        raise RerankError(f"{path.name} is damaged: its checksum is wrong. Copy or train the model again")
    return content


def _arrays(path: Path, checksum: str) -> dict[str, np.ndarray]:
    packed = io.BytesIO(_checked(path, checksum))
    try:
        with np.load(packed, allow_pickle=False) as arrays:
            return {name: np.asarray(array) for name, array in arrays.items()}
    except Exception as error:  # zip and its codecs have many kinds
        raise RerankError(f"{path.name} is damaged ({error}). Copy or train the model again") from error
