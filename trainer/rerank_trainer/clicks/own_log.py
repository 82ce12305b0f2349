"""The server's own event log as a behaviour log."""

from collections.abc import Iterator

import msgspec

from rerank_server.core.events import Event
from rerank_server.experiments.store import EventStore, Impression
from rerank_trainer.clicks.log import LEFT_OUT, REPLACED, SEARCH, ClickLog, Record, hit_list

_MARKS = (b'"fallback":', b'"left_out":', b'"page_of":')
_pages, _events = msgspec.json.Decoder(Impression).decode_lines, msgspec.json.Decoder(Event).decode_lines


def read_click_store(store: EventStore) -> ClickLog:
    """Read the pages that were shown, fallbacks among them, and their events."""
    fell_back, left_out, paged = set(), set(), set()
    for _, lines in store.read("impressions"):
        for page in _pages(lines) if any(mark in lines for mark in _MARKS) else ():
            if page.left_out:
                left_out.add(page.query_id)
            if page.fallback:
                fell_back.add((page.query_id, page.offset))
            if page.offset:
                paged.add(page.query_id)

    def searches() -> Iterator[tuple[str, Record]]:
        for page in (page for _, lines in store.read("impressions") for page in _pages(lines)):
            place, shown = f'search "{page.query_id}"', page.shown or ()
            known = (page.query_id, page.query, str(page.user), page.time_ms, "(own log)")
            if page.left_out:
                yield place, Record(LEFT_OUT)
            elif not page.fallback and (page.query_id, page.offset) in fell_back:
                yield place, Record(REPLACED)
            elif page.offset or page.query_id in paged:  # a hit list cannot say where it starts
                for rank, doc in enumerate(shown, page.offset + 1):
                    yield place, Record("impression", *known, doc=doc, ordinal=rank)
            else:
                yield place, Record(SEARCH, *known, hits=hit_list(shown))

    def responses() -> Iterator[tuple[str, Record]]:
        for event in (event for _, lines in store.read("events") for event in _events(lines)):
            action = LEFT_OUT if event.query_id in left_out else event.action
            found = Record(
                action,
                event.query_id,
                None,
                None,
                event.time_ms,
                None,
                event.doc,
                event.ordinal,
                event.dwell_s,
            )
            yield f'search "{event.query_id}"', found

    return ClickLog.of([("impressions", searches()), ("events", responses())])
