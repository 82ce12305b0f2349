"""Read all of an index, however large, or fail."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from rerank_server.core.errors import RerankError
from rerank_trainer.cluster.connection import Cluster

_KEEP_ALIVE = "5m"


def scan(cluster: Cluster, index: str, search: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield every hit of `search`, from a snapshot. The index may be a pattern or an alias."""
    if not index.strip():  # which would mean every index
        raise RerankError("The name of an index is empty. Give its name or a pattern.")
    page = cluster.call(
        "POST",
        f"/{quote(index, safe=',*')}/_search",
        {"size": 5000, "sort": ["_doc"], "track_total_hits": True, **search},
        scroll=_KEEP_ALIVE,
        search_pipeline="_none",
        allow_partial_search_results="false",
        # Lets an absent index be named as such below. In a list of several, the cluster must refuse it.
        ignore_unavailable="false" if "," in index else "true",
    )
    if not page["_shards"]["total"]:
        raise RerankError(f'{cluster.url} has no open index "{index}". Check the name and the cluster.')
    n_expected, n_read = page["hits"]["total"]["value"], 0
    try:
        while (hits := page["hits"]["hits"]) and _is_whole(page):
            n_read += len(hits)
            yield from hits
            cursor = {"scroll": _KEEP_ALIVE, "scroll_id": page["_scroll_id"]}
            page = cluster.call("POST", "/_search/scroll", cursor)
    finally:
        with suppress(RerankError):  # it expires anyway
            cluster.call("DELETE", "/_search/scroll", {"scroll_id": page["_scroll_id"]})
    # The count also catches a page that was skipped because the client repeated a request.
    if n_read != n_expected or not _is_whole(page):
        raise RerankError(
            f'Reading "{index}" stopped after {n_read:,} documents, so the result would be partial. '
            "Check the cluster's health, and run again."
        )


def _is_whole(page: dict[str, Any]) -> bool:
    return not page["_shards"]["failed"] and not page["timed_out"]
