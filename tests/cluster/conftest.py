import pytest

from rerank_cli.local.node import local_opensearch


@pytest.fixture(scope="session")
def opensearch():
    """One real node with the plugin, for the whole run. Tests keep apart by naming their own indexes."""
    with local_opensearch() as node:
        yield node
