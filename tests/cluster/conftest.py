import pytest

from rerank_cli.local.home import NodeSpec
from rerank_cli.local.node import local_opensearch
from tests.cluster import nodes
from tests.cluster.container import container_opensearch, wants_container
from tests.cluster.votes import ROLES


@pytest.fixture(scope="session")
def opensearch():
    """One real node with the plugin, for the whole run. Tests keep apart by naming their own indexes."""
    spec = NodeSpec(jvm_options=nodes.QUICK_START)
    with container_opensearch() if wants_container() else local_opensearch(spec) as node:
        yield node


@pytest.fixture(scope="session")
def keystore(tmp_path_factory):
    return nodes.write_keystore(tmp_path_factory.mktemp("keystore"), nodes.secrets())


@pytest.fixture(scope="session")
def pair(keystore):
    """Two local nodes in one cluster, with k-NN."""
    with nodes.two_nodes(keystore) as both:
        yield both


@pytest.fixture(scope="session")
def secured(tmp_path_factory, keystore):
    """A local OpenSearch 2.19 with the security plugin."""
    with nodes.secured_node(tmp_path_factory.mktemp("security"), keystore, ROLES) as node:
        yield node
