"""The libraries that only some commands need."""

from importlib.util import find_spec
from typing import Literal

from rerank_server.core.errors import RerankError

_MODULES = {
    "neural": ("torch", "onnxscript"),
    "text": ("torch", "onnxscript", "sentence_transformers"),
    "ray": ("ray", "pyarrow", "torch"),
}


def require(extra: Literal["neural", "text", "ray"]) -> None:
    if absent := [name for name in _MODULES[extra] if find_spec(name) is None]:
        raise RerankError(
            f'This needs {absent[0]}, from the {extra} extra. In the checkout, run: pip install ".[{extra}]"'
        )
