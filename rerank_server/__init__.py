"""Rerank search results, in process or over gRPC."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rerank_server.client import AsyncClient, Client
    from rerank_server.core.errors import RerankError
    from rerank_server.core.model_store import load_model
    from rerank_server.reranker import Reranker
    from rerank_server.search.searcher import Searcher

# ONNX Runtime would report to its makers and store a device id. It reads this once, as it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["AsyncClient", "Client", "RerankError", "Reranker", "Searcher", "load_model"]

_MODULES = {
    "AsyncClient": "client",
    "Client": "client",
    "RerankError": "core.errors",
    "Reranker": "reranker",
    "Searcher": "search.searcher",
    "load_model": "core.model_store",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that a client or `rerank --help` does not wait for numba."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
