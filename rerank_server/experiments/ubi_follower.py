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

PAGE_SIZE, LOOK_BACK_MS = 2000, 3_600_000
# A method, a path, a body and parameters give the cluster's reply.
Call = Callable[..., Any]

_log = logging.getLogger(__name__)


class _Progress(msgspec.Struct):
    """`read_up_to` is a sequence number by index uuid and shard."""

    version: int
    started_ms: int
    polled_ms: int = 0
    read_up_to: dict[str, int] | None = None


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
        if progress.read_up_to is None:  # an index may hold years of events, which belong to no impression
            recent = {"timestamp": {"gte": progress.started_ms - LOOK_BACK_MS, "format": "epoch_millis"}}
            progress.read_up_to = {
                key: min([checkpoint, *(hit["sort"][0] - 1 for hit in self._hits(index, shard, recent, 1))])
                for index, shard, key, checkpoint in shards
            }
        for index, shard, key, checkpoint in shards:
            if (after := progress.read_up_to.get(key, -1)) < checkpoint:
                hits = self._hits(index, shard, {"_seq_no": {"gt": after, "lte": checkpoint}}, PAGE_SIZE)
                add(_events_in(hits, index))
                progress.read_up_to[key] = hits[-1]["sort"][0] if len(hits) == PAGE_SIZE else checkpoint
                has_more |= progress.read_up_to[key] < checkpoint
        progress.polled_ms *= not has_more
        has_published = store.publish(self._name, msgspec.json.encode(progress), snapshot.revision + 1)
        if not shards:
            raise RerankError(f'The cluster has no index "{self._index}" yet. Check events.ubi_index.')
        return has_published and has_more

    def _shards(self) -> Iterator[tuple[str, str, str, int]]:
        """A shard's checkpoint is the number up to which every copy has every write."""
        path = f"/{quote(self._index, safe=',*')}/_stats/docs"
        reply = self._call("GET", path, level="shards", ignore_unavailable="true")
        for index, stats in reply.get("indices", {}).items():
            for shard, copies in stats["shards"].items():
                checkpoint = min(copy["seq_no"]["local_checkpoint"] for copy in copies)
                yield index, shard, f"{stats['uuid']}/{shard}", checkpoint

    def _hits(self, index: str, shard: str, within: dict[str, Any], size: int) -> list[dict[str, Any]]:
        """Return the shard's first documents in a range, in the order in which they were written."""
        refreshed = self._call("POST", f"/{quote(index)}/_refresh")
        search = {
            "query": {"range": within},
            "sort": ["_seq_no"],
            "size": size,
            "_source": {"excludes": ["event_attributes.object.object_detail"]},
        }
        options = {"search_pipeline": "_none", "allow_partial_search_results": "false"}
        # Under segment replication, a refresh shows new writes on the primary alone.
        options["preference"] = f"_shards:{shard}|_primary"
        reply = self._call("POST", f"/{quote(index)}/_search", search, **options)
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
