"""Recognises another library's model file by its content."""

from pathlib import Path

from rerank_server.core.errors import RerankError
from rerank_server.core.importers.lightgbm import read_lightgbm
from rerank_server.core.model import Model


def import_model(path: Path) -> Model:
    text = path.read_text(encoding="utf-8-sig")
    if text.startswith("tree\n"):
        return read_lightgbm(text)
    raise RerankError("it is not a LightGBM text model")
