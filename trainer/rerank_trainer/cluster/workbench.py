"""Pull the Search Relevance Workbench's judgment lists from a cluster."""

from typing import Any

from rerank_server.core.errors import RerankError, suggest
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.scan import scan

# The index itself is read: the Workbench's own search of its lists leaves the ratings out.
INDEX = "search-relevance-judgment"


def fetch_list(cluster: Cluster, wanted: str) -> dict[str, Any]:
    """Return the list with this id, or else the only one with this name."""
    names = {hit["_id"]: hit["_source"].get("name") for hit in scan(cluster, INDEX, {"_source": ["name"]})}
    ids = [wanted] if wanted in names else sorted(key for key, name in names.items() if name == wanted)
    if len(ids) > 1:
        raise RerankError(
            f'{cluster.url} has {len(ids)} Workbench lists named "{wanted}". '
            f"Name one or more by id: {', '.join(f'workbench:{key}' for key in ids)}."
        )
    if not (hits := list(scan(cluster, INDEX, {"query": {"ids": {"values": ids}}}))):
        known = sorted({str(name or key) for key, name in names.items()})
        raise RerankError(f'{cluster.url} has no Workbench list "{wanted}". {suggest(wanted, known)}')
    return hits[0]["_source"]
