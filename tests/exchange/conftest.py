import json

import pytest

from rerank_server import load_model


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    """Load a model from bytes, text or JSON values."""
    path = tmp_path_factory.mktemp("models") / "model"

    def load(content):
        content = json.dumps(content) if isinstance(content, dict | list) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_model(path)

    return load
