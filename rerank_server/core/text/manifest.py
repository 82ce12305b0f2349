"""The text model folder: `text_model.json`, a tokenizer and ONNX graphs, with no pickle and no code."""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from rerank_server.core.errors import RerankError
from rerank_server.core.text.settings import DocumentText
from rerank_server.core.validation import validated

FORMAT_VERSION = 1
MANIFEST, TOKENIZER = "text_model.json", "tokenizer.json"
FLOAT32, INT8 = "float32.onnx", "int8.onnx"
WEIGHTS_SUFFIX = ".data"

Kind = Literal["bi-encoder", "cross-encoder"]
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]
Activation = Literal["identity", "sigmoid", "tanh"]


class Probe(BaseModel, extra="forbid", frozen=True):
    """A pair and the score that the original model gave it, before any activation."""

    query: str
    document: str
    score: float = Field(allow_inf_nan=False)


class Reading(BaseModel, extra="forbid", frozen=True, defer_build=True):
    """All beside the weights that decides a score."""

    kind: Kind
    max_tokens: int = Field(ge=1)
    trigram_buckets: int | None = Field(None, ge=2, description="Letter trigrams stand in for a tokenizer.")
    pad_id: int = Field(0, ge=0)
    query_prefix: str = ""
    document_prefix: str = ""
    pools_prefix: bool = True
    similarity: Similarity = "cosine"
    activation: Activation = "identity"


class Manifest(Reading):
    format_version: int = FORMAT_VERSION
    version: str = Field(description="A hash of the weights and the reading, the same on any machine.")
    text: DocumentText | None = Field(None, description="What it was fine-tuned to read.")
    probes: list[Probe] = Field(min_length=2)
    sha256: dict[str, str] = {}
    facts: dict[str, Any] = {}


def is_text_model(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        written = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise RerankError(f"{path} is unreadable ({error}). Copy or export the model again.") from error
    if isinstance(written, dict) and written.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise RerankError(
            f"{path} has format version {written['format_version']}, and this release reads "
            f"{FORMAT_VERSION}. Upgrade Rerank Server."
        )
    return validated(TypeAdapter(Manifest), written, str(path))


def write_manifest(manifest: Manifest, folder: Path) -> None:
    """Record the checksums of the files that are in the folder now."""
    sums = {path.name: _checksum(path) for path in sorted(folder.iterdir()) if path.is_file()}
    sums.pop(MANIFEST, None)
    written = manifest.model_copy(update={"sha256": sums}).model_dump_json(indent=2)
    (folder / MANIFEST).write_text(written + "\n", encoding="utf-8")


def intact(folder: Path, manifest: Manifest, name: str) -> Path:
    """Return a file of the model, after checking it and the weights that it refers to."""
    for each in {name, name + WEIGHTS_SUFFIX} & {name, *manifest.sha256}:
        if not (folder / each).is_file() or _checksum(folder / each) != manifest.sha256.get(each):
            raise RerankError(f"{folder / each} is missing or damaged. Copy or export the model again.")
    return folder / name


def _checksum(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
