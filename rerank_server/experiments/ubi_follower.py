"""Copies new events from a cluster's UBI index to the event store.

It follows each shard's sequence numbers, since browsers set the events' own times and may send them late.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import msgspec

from rerank_server.core.errors import RerankError
from rerank_server.core.events import Event, read_event
from rerank_server.experiments.store import FORMAT_VERSION, EventStore

PAGE_SIZE = 2000
# A method, a path, a body and parameters give the cluster's reply.
Call = Callable[..., Any]

_log = logging.getLogger(__name__)


class _Progress(msgspec.Struct):
    """`read_up_to` is a sequence number by index uuid and shard."""

    version: int
    started_ms: int
    polled_ms: int = 0
    read_up_to: dict[str, int] = {}


class UbiFollower:
    def __init__(self, call: Call, index: str, every_ms: int) -> None:
        self._call, self._index, self._every_ms, self._name = call, index, every_ms, f"ubi/{index}"

    def poll(self, store: EventStore, now_ms: int, add: Callable[[list[Event]], None]) -> bool:
        """Read a page from each shard, unless another worker has just done so. Return whether more waits."""
        snapshot = store.snapshot(self._name)
        progress = snapshot.decoded(_Progress) or _Progress(FORMAT_VERSION, now_ms)
        if 0 <= now_ms - progress.polled_ms < 0.9 * self._every_ms:
            return False
        progress.polled_ms = now_ms
        if not store.publish(self._name, msgspec.json.encode(progress), snapshot.revision):
            return False
        shards, has_more = list(self._shards()), False
        # What the index held before the experiment began belongs to no impression.
        is_first = "" not in progress.read_up_to
        reached = {"": 0}
        for index, shard, key, checkpoint in shards:
            reached[key] = after = checkpoint if is_first else progress.read_up_to.get(key, -1)
            if after < checkpoint:
                hits = self._page(index, shard, after, checkpoint)
                add(_events_in(hits, index))
                reached[key] = hits[-1]["sort"][0] if len(hits) == PAGE_SIZE else checkpoint
                has_more |= reached[key] < checkpoint
        progress.read_up_to |= reached
        progress.polled_ms *= not has_more
        return store.publish(self._name, msgspec.json.encode(progress), snapshot.revision + 1) and has_more

    def _shards(self) -> Iterator[tuple[str, str, str, int]]:
        """A shard's checkpoint is the number up to which every copy has every write."""
        reply = self._call("GET", f"/{quote(self._index, safe=',*')}/_stats/docs", level="shards")
        for index, stats in reply.get("indices", {}).items():
            for shard, copies in stats["shards"].items():
                checkpoint = min(copy["seq_no"]["local_checkpoint"] for copy in copies)
                yield index, shard, f"{stats['uuid']}/{shard}", checkpoint

    def _page(self, index: str, shard: str, after: int, checkpoint: int) -> list[dict[str, Any]]:
        refreshed = self._call("POST", f"/{quote(index)}/_refresh")
        search = {
            "query": {"range": {"_seq_no": {"gt": after, "lte": checkpoint}}},
            "sort": ["_seq_no"],
            "size": PAGE_SIZE,
            "_source": {"excludes": ["event_attributes.object.object_detail"]},
        }
        options = {"search_pipeline": "_none", "allow_partial_search_results": "false"}
        reply = self._call(
            "POST", f"/{quote(index)}/_search", search, preference=f"_shards:{shard}", **options
        )
        if refreshed["_shards"]["failed"] or reply["timed_out"]:
            raise RerankError(f'A shard of "{index}" did not answer in full. It will be read again.')
        return list(reply["hits"]["hits"])


def _events_in(hits: list[dict[str, Any]], index: str) -> list[Event]:
    events = []
    for hit in hits:
        with suppress(RerankError):
            events.append(read_event(hit.get("_source")))
    if len(events) < len(hits):
        _log.warning('%d documents in "%s" are not UBI events.', len(hits) - len(events), index)
    return events
