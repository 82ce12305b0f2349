"""Impressions, events and losses in OpenSearch: a document each, in an index a day."""

import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from rerank_server.core.cluster import reason_of
from rerank_server.experiments.replicas.documents import ORDER, SHAPES, Own, Shape
from rerank_server.experiments.replicas.indexes import WHOLE_SEARCH, Indexes
from rerank_server.experiments.store import (
    FIRST_PAGE_MS,
    FOREVER_MS,
    Batch,
    Impression,
    Kind,
    Only,
    UnreachableError,
)

PAGE_SIZE, IDS_AT_ONCE, WRITE_SECONDS, READ_SECONDS = 5000, 10_000, 10, 60
_LAST_DAY_MS = 253_402_214_400_000
_encoder = msgspec.json.Encoder()
_Filters = list[dict[str, Any]]
D = TypeVar("D")


class Parcel(NamedTuple):
    """One write. Its time and `serial` decide its documents' index and ids, so sending it again adds none."""

    kind: Kind
    stored_ms: int
    serial: int
    lines: bytes


class _Hit(msgspec.Struct, Generic[D], gc=False):
    source: D = msgspec.field(name="_source")


class _Hits(msgspec.Struct, Generic[D]):
    hits: list[_Hit[D]] = []


class _Reply(msgspec.Struct, Generic[D]):
    timed_out: bool
    hits: _Hits[D] = msgspec.field(default_factory=_Hits)


class Records:
    def __init__(self, indexes: Indexes, shards: int) -> None:
        self._indexes, self._shards = indexes, shards

    def deliver(self, parcels: Sequence[Parcel]) -> int:
        """Return how many of their records were not there yet."""
        days = {(parcel.kind, _day(parcel.stored_ms)) for parcel in parcels}
        lines = [line for parcel in parcels for line in self._bulk_lines(parcel)]
        body = _encoder.encode_lines(lines)
        errors = self._bulk(body)
        n_new = len(lines) // 2 - len(errors)
        if any(error["type"] == "index_not_found_exception" for error in errors):
            for kind, day in days:
                shape = SHAPES[kind]
                alias = self._write_alias(shape, day)
                self._indexes.create(shape.part, day, shape.fields, alias, shards=self._shards)
            errors = self._bulk(body)
            n_new += len(lines) // 2 - len(errors)
        for error in errors:
            if error["type"] != "version_conflict_engine_exception":
                # The reason may name a document, and a new one each time would fill the server's log.
                cause = reason_of(error) if "block" in error["type"] else error["type"]
                raise self._indexes.failure(f"the cluster refused a write: {cause}")
        return n_new

    def _bulk_lines(self, parcel: Parcel) -> Iterator[dict[str, Any]]:
        kind, stored_ms, serial, lines = parcel
        shape = SHAPES[kind]
        # Ids that begin with the time let the engine skip old segments when it checks for a repeat.
        alias, prefix = self._write_alias(shape, _day(stored_ms)), f"{stored_ms:011x}{serial:016x}"
        for at, record in enumerate(msgspec.json.Decoder(shape.record).decode_lines(lines)):
            yield {"create": {"_index": alias, "_id": f"{prefix}{at:05x}"}}
            yield shape.document(Own(stored_ms, serial, at, record))

    def _write_alias(self, shape: Shape, day: str) -> str:
        return self._indexes.name(shape.part, f"{day}-write")

    def _bulk(self, body: bytes) -> list[dict[str, Any]]:
        reply = self._indexes.call(
            "POST",
            "/_bulk",
            body,
            timeout_s=WRITE_SECONDS,
            timeout=f"{WRITE_SECONDS // 2}s",
            require_alias="true",
            filter_path="errors,items.*.error",
        )
        if "errors" not in reply:
            raise self._indexes.failure("the reply to a write is not what OpenSearch would give")
        return [item["create"]["error"] for item in reply.get("items", ())]

    def read(self, kind: Kind, after_ms: int, until_ms: int, only: Only) -> Iterator[Batch]:
        shape, selections = SHAPES[kind], _selections(only)
        first, last = (self._indexes.name(shape.part, _day(each)) for each in (after_ms, until_ms))
        for index in (each for each in self._indexes.existing(shape.part) if first <= each <= last):
            self._indexes.refresh(index)
            last_ms = until_ms
            if until_ms == FOREVER_MS:  # a reader that is slower than the writers must still come to an end
                newest = self._search(shape, index, _latest(_between(after_ms + 1, until_ms, [])))
                last_ms = newest[0].rerank.stored_ms if newest else after_ms
            for filters in selections:
                found = self._in_order(shape, index, after_ms + 1, last_ms, filters)
                for stored_ms, same_time in itertools.groupby(found, lambda each: each.rerank.stored_ms):
                    yield Batch(stored_ms, _encoder.encode_lines([each.record() for each in same_time]))

    def _in_order(
        self, shape: Shape, index: str, first_ms: int, last_ms: int, filters: _Filters
    ) -> Iterator[Any]:
        search = {"query": _between(first_ms, last_ms, filters), "sort": ORDER, "size": PAGE_SIZE}
        while True:
            yield from (page := self._search(shape, index, search))
            if len(page) < PAGE_SIZE:
                return
            own = page[-1].rerank
            search["query"] = _between(own.stored_ms, last_ms, filters)
            search["search_after"] = [own.stored_ms, own.serial, own.at]

    def first_page(self, key: int, now_ms: int, timeout_s: float) -> Impression | None:
        shape = SHAPES["impressions"]
        names = {self._indexes.name(shape.part, _day(each)) for each in (now_ms - FIRST_PAGE_MS, now_ms)}
        search = _latest({"term": {"rerank.first_page_of": key}})
        found = self._search(shape, ",".join(names), search, timeout_s, ignore_unavailable="true")
        return found[0].record() if found else None

    def _search(
        self, shape: Shape, index: str, search: dict[str, Any], timeout_s: float = READ_SECONDS, **params: Any
    ) -> list[Any]:
        reply = self._indexes.call(
            "POST",
            f"/{index}/_search",
            {**search, "track_total_hits": False},
            schema=_Reply[shape.stored],  # type: ignore[name-defined]
            timeout_s=timeout_s,
            **WHOLE_SEARCH | params,
        )
        if reply.timed_out:
            raise self._indexes.failure("a search stopped early", UnreachableError)
        return [hit.source for hit in reply.hits.hits]

    def expire(self, before_ms: int) -> None:
        """Delete the days that ended before then, which costs the cluster nothing."""
        for shape in SHAPES.values():
            for index in self._indexes.existing(shape.part):
                if index < self._indexes.name(shape.part, _day(before_ms)):
                    self._indexes.call("DELETE", f"/{index}", allowed=(404,))


def _selections(only: Only) -> list[_Filters]:
    """Return the filters of each search that it takes to find the records."""
    wanted = {"query_attributes.arm": only.arm, "rerank.amends": only.amendments}
    filters: _Filters = [{"term": {field: value}} for field, value in wanted.items() if value]
    if only.query_ids is None:
        return [filters]
    ids = list(dict.fromkeys(only.query_ids))
    return [
        [*filters, {"terms": {"query_id": ids[at : at + IDS_AT_ONCE]}}]
        for at in range(0, len(ids), IDS_AT_ONCE)
    ]


def _between(first_ms: int, last_ms: int, filters: _Filters) -> dict[str, Any]:
    return {"bool": {"filter": [{"range": {ORDER[0]: {"gte": first_ms, "lte": last_ms}}}, *filters]}}


def _latest(query: dict[str, Any]) -> dict[str, Any]:
    return {"query": query, "sort": [{field: "desc"} for field in ORDER], "size": 1}


def _day(time_ms: int) -> str:
    return time.strftime("%Y.%m.%d", time.gmtime(min(max(time_ms, 0), _LAST_DAY_MS) // 1000))
