"""Records as documents of User Behavior Insights (UBI) 1.3, and back. The rest is under `rerank`."""

import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from rerank_server.core.events import Event
from rerank_server.experiments.store import Impression, Kind, Loss, first_page_keys

ORDER = ("rerank.stored_ms", "rerank.serial", "rerank.at")
_YEAR_10000_MS = 253_402_300_800_000
R = TypeVar("R")


class Own(msgspec.Struct, Generic[R], omit_defaults=True, gc=False):
    """
    Attributes:
        serial, at: With `stored_ms`, they name the write and the record's place in it.
        record: Less the fields that the document has elsewhere.
        first_page_of: The keys by which later pages find it.
        amends: It is a later page or a fallback.
    """

    stored_ms: int
    serial: int
    at: int
    record: R
    first_page_of: tuple[int, ...] = ()
    amends: bool = False


class _Query(msgspec.Struct, gc=False):
    rerank: Own[Impression]
    query_id: str
    user_query: str
    query_response_hit_ids: list[str] | None

    def record(self) -> Impression:
        page = self.rerank.record
        page.query_id, page.query, page.shown = self.query_id, self.user_query, self.query_response_hit_ids
        return page


class _Whole(msgspec.Struct, Generic[R], gc=False):
    rerank: Own[R]

    def record(self) -> R:
        return self.rerank.record


def _query(own: Own[Impression]) -> dict[str, Any]:
    page = own.record
    own.first_page_of, own.amends = first_page_keys(page), bool(page.page_of or page.fallback)
    own.record = msgspec.structs.replace(page, query_id="", query="", shown=None)
    return {
        "timestamp": _timestamp(page.time_ms),
        "query_id": page.query_id,
        "user_query": page.query,
        "client_id": f"{page.user:x}",
        "query_response_hit_ids": page.shown,
        "query_attributes": {"experiment": page.experiment, "arm": page.arm},
        "rerank": own,
    }


def _event(own: Own[Event]) -> dict[str, Any]:
    event = own.record
    attributes: dict[str, Any] = {"object": {"object_id": event.doc}}
    if event.ordinal is not None:
        attributes["position"] = {"ordinal": event.ordinal}
    if event.dwell_s is not None:
        attributes["dwell_time"] = event.dwell_s
    return {
        "timestamp": _timestamp(event.time_ms or own.stored_ms),
        "action_name": event.action,
        "query_id": event.query_id,
        "event_attributes": attributes,
        "rerank": own,
    }


def _timestamp(time_ms: int) -> str:
    """
    >>> _timestamp(1_750_000_000_020)
    '2025-06-15T15:06:40.020Z'
    """
    seconds, rest = divmod(min(max(time_ms, 0), _YEAR_10000_MS - 1), 1000)
    return f"{_second(seconds)}.{rest:03}Z"


@lru_cache(1024)
def _second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def _object(**properties: Any) -> dict[str, Any]:
    return {"properties": properties}


# No value may make the cluster refuse its document, which would hold up the spool.
_KEYWORD = {"type": "keyword", "ignore_above": 8000}
_LENIENT = {"ignore_malformed": True}
_COMMON = {
    "timestamp": {"type": "date", "format": "strict_date_time"},
    "rerank": _object(
        stored_ms={"type": "long"},
        serial={"type": "long", "index": False},
        at={"type": "integer", "index": False},
        first_page_of={"type": "long", "doc_values": False},
        amends={"type": "boolean", "doc_values": False},
        record={"type": "object", "enabled": False},
    ),
}


class Shape(NamedTuple):
    """How one kind of record is kept. A `stored` document gives its `record()`."""

    part: str
    record: Any
    stored: Any
    document: Callable[[Own[Any]], dict[str, Any]]
    fields: dict[str, Any]


SHAPES: dict[Kind, Shape] = {
    "impressions": Shape(
        "queries",
        Impression,
        _Query,
        _query,
        _COMMON
        | dict.fromkeys(("query_id", "user_query", "client_id", "query_response_hit_ids"), _KEYWORD)
        | {"query_attributes": _object(experiment=_KEYWORD, arm=_KEYWORD)},
    ),
    "events": Shape(
        "events",
        Event,
        _Whole[Event],
        _event,
        _COMMON
        | dict.fromkeys(("action_name", "query_id"), _KEYWORD)
        | {
            "event_attributes": _object(
                object=_object(object_id=_KEYWORD),
                position=_object(ordinal={"type": "integer", **_LENIENT}),
                dwell_time={"type": "float", **_LENIENT},
            )
        },
    ),
    "losses": Shape("losses", Loss, _Whole[Loss], lambda own: {"rerank": own}, _COMMON),
}
