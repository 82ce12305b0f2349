"""Document vectors that were computed ahead: two arrays in one file, keyed by the texts' content."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.files import replacing
from rerank_server.core.text.cache import KEY_BYTES

FORMAT_VERSION = 1


def write_vectors(path: Path, vectors: Mapping[bytes, np.ndarray], model_version: str) -> None:
    with replacing(path) as draft, draft.open("wb") as stream:
        np.savez(
            stream,
            format_version=FORMAT_VERSION,
            model_version=model_version,
            keys=np.frombuffer(b"".join(vectors), np.uint8).reshape(-1, KEY_BYTES),
            vectors=np.array(list(vectors.values()), np.float32),
        )


def is_vector_file(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return "model_version.npy" in archive.namelist()


def read_vectors(path: Path, model_version: str, n_dimensions: int) -> dict[bytes, np.ndarray]:
    remedy = "Run `rerank text embed`."
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as arrays:
            version = arrays["format_version"].item()
            if version == FORMAT_VERSION:
                made_by, keys, vectors = arrays["model_version"].item(), arrays["keys"], arrays["vectors"]
    except (OSError, ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile) as error:
        raise RerankError(f"{path}: cannot read the vectors ({error}). {remedy}") from error
    if version != FORMAT_VERSION:
        raise RerankError(
            f"{path} has format version {version}, and this release reads {FORMAT_VERSION}. "
            "Upgrade Rerank Server."
        )
    if made_by != model_version:
        raise RerankError(f"{path} holds another model's vectors, or those of other settings. {remedy}")
    if keys.shape[1:] != (KEY_BYTES,) or vectors.shape != (len(keys), n_dimensions):
        raise RerankError(f"{path} is damaged: its arrays have the wrong shapes. {remedy}")
    return dict(zip(map(bytes, keys), vectors.astype(np.float32, copy=False), strict=True))
