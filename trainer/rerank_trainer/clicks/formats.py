"""UBI's and Metarank's documents as records."""

from collections.abc import Iterable, Iterator
from typing import Any

from rerank_trainer.clicks.log import MALFORMED, SEARCH, Record, hit_list

Document = dict[str, Any]

_NOTHING: Document = {}
_BULK_ACTIONS = {"index", "create"}


def records_in(documents: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Record]]:
    """Yield each document's record with its place, from within search responses and `_bulk` bodies too."""
    for place, document in documents:
        try:
            if "action_name" in document or "event_attributes" in document:
                yield place, _ubi_event(document)
            elif len(document) == 1 and document.keys() <= _BULK_ACTIONS:
                continue
            elif "_source" in document:
                yield from records_in([(place, document["_source"])])
            elif isinstance(document.get("hits"), dict):
                hits = enumerate(document["hits"]["hits"], 1)
                yield from records_in((f"{place}, hit {n}", hit) for n, hit in hits)
            elif isinstance(document.get("event"), str):
                yield place, _metarank(document)
            else:
                yield place, _ubi_query(document)
        except (AttributeError, KeyError, TypeError):
            yield place, Record(MALFORMED)


def _ubi_event(event: Document) -> Record:
    get = event.get
    attributes = get("event_attributes") or _NOTHING
    ordinal = (attributes.get("position") or _NOTHING).get("ordinal")
    return Record(
        event["action_name"],
        get("query_id"),
        get("user_query"),
        get("user_id") or get("client_id") or get("session_id"),
        get("timestamp"),
        get("application"),
        (attributes.get("object") or _NOTHING).get("object_id"),
        ordinal.get("index") if isinstance(ordinal, dict) else ordinal,  # an object in UBI 1.0
        attributes.get("dwell_time"),
    )


def _ubi_query(query: Document) -> Record:
    get = query.get
    hits = get("query_response_hit_ids") or get("query_response_object_ids")
    hits = hits or get("query_response_objects_ids") or []
    return Record(
        SEARCH,
        query["query_id"],
        get("user_query"),
        get("user_id") or get("client_id"),
        get("timestamp"),
        hits=hit_list(hits if isinstance(hits, list) else [hits]),
    )


def _metarank(event: Document) -> Record:
    get = event.get
    kind, user = event["event"].lower(), get("user") or get("session")
    if kind not in ("ranking", "interaction"):
        return Record(kind)
    fields = {field["name"]: field.get("value") for field in get("fields") or ()}
    if kind == "interaction":
        dwell_s = fields.get("dwell_time")
        return Record(
            get("type"), get("ranking"), None, user, get("timestamp"), doc=get("item"), dwell_s=dwell_s
        )
    text, hits = fields.get("query"), hit_list(item["id"] for item in event["items"])
    return Record(
        SEARCH, event["id"], text or event["id"], user, get("timestamp"), hits=hits, nameless=not text
    )
