"""Joins events to the pages that users saw, and gives each search one reward.

The learner and the report both come here. Nothing depends on the order of the events. This module loads
Polars, so only a server with a bandit imports it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from rerank_server.core.events import action_meanings
from rerank_server.experiments.settings import EventsConfig
from rerank_server.experiments.store import Batch

CONTEXT_PREFIX = "context."
_CHUNK_BYTES = 2**24
_PAGE_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("query_id", "page_of", "experiment", "arm", "weights", "fallback", "teams"), pl.String),
    **dict.fromkeys(("time_ms", "user"), pl.Int64),
    **dict.fromkeys(("phase", "offset"), pl.UInt32),
    **dict.fromkeys(("anonymous", "left_out"), pl.Boolean),
    "shown": pl.List(pl.String),
}
_EVENT_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("query_id", "doc", "action"), pl.String),
    "time_ms": pl.Int64,
    "dwell_s": pl.Float32,
}
_RESPONSES = pl.Enum(["click", "cart", "purchase", "dwell"])


class Attributed(NamedTuple):
    """
    Attributes:
        searches: Each search's first page, with `first_click` (a rank from 1, or null), `n_clicks`, `dwell`,
            `cart`, `purchase`, `credit` (clicks on team a's results less those on team b's), `reward`, and
            `waited_ms` (until its last event happened or was stored, or null).
        events: How many events were `used`, and how many were left out for each reason.
    """

    searches: pl.DataFrame
    events: dict[str, int]


def read_pages(
    batches: Iterable[Batch], context: Sequence[str] = (), more: Mapping[str, Any] | None = None
) -> pl.DataFrame:
    """Return impressions with the `context` keys as columns, and `more` of their fields by type.

    Ids become hashes and repeated texts become categories, so that millions fit in memory.
    """
    schema = {**_PAGE_FIELDS, **(more or {})}
    if context:
        schema["context"] = pl.Struct(dict.fromkeys(context, pl.String))
    columns = [
        pl.col("experiment", "arm", "weights", "fallback").cast(pl.Categorical),
        pl.col("phase", "offset").fill_null(0),
        pl.col("anonymous", "left_out").fill_null(False),
        pl.col("shown").list.eval(_short_hash(pl.element())),
        pl.col("query_id").hash(),
        pl.col("page_of").is_not_null().alias("is_later"),
        pl.coalesce("page_of", "query_id").hash().alias("search"),
        *(
            pl.col("context").struct.field(key).fill_null("").cast(pl.Categorical).alias(CONTEXT_PREFIX + key)
            for key in context
        ),
        *(
            pl.col(name).cast(pl.Categorical)
            for name in ("model", "model_version", "design")
            if name in schema
        ),
    ]
    return _read(batches, schema, columns, dropped=["page_of", "context"])


def read_events(batches: Iterable[Batch], config: EventsConfig) -> pl.DataFrame:
    """An action that earns nothing is null."""
    meanings = {name: kind for name, kind in action_meanings(config.actions).items() if kind != "impression"}
    columns = [
        pl.col("query_id").hash(),
        _short_hash(pl.col("doc")),
        pl.col("action").replace_strict(meanings, default=None, return_dtype=_RESPONSES),
    ]
    return _read(batches, _EVENT_FIELDS, columns)


def _read(
    batches: Iterable[Batch], schema: dict[str, Any], columns: list[pl.Expr], dropped: Sequence[str] = ()
) -> pl.DataFrame:
    """Return the records, each with its `stored_ms`."""
    times, counts = list[int](), list[int]()

    def counted(batch: Batch) -> Batch:
        times.append(batch.stored_ms)
        counts.append(batch.lines.count(b"\n"))
        return batch

    frames = (pl.read_ndjson(chunk, schema=schema) for chunk in _chunks(map(counted, batches)))
    records = pl.concat(frame.with_columns(columns).drop(dropped, strict=False) for frame in frames).slice(1)
    return records.with_columns(stored_ms=pl.Series(np.repeat(np.array(times, np.int64), counts)))


def _short_hash(texts: pl.Expr) -> pl.Expr:
    """Enough to tell apart the documents of one page."""
    return texts.hash().cast(pl.UInt32, wrap_numerical=True)


def _chunks(batches: Iterable[Batch]) -> Iterator[bytes]:
    """The first line is a blank record, which gives an empty log its columns."""
    waiting, size = [b"{}\n"], 0
    for _, lines in batches:
        if size > _CHUNK_BYTES:
            yield b"".join(waiting)
            waiting, size = [], 0
        waiting.append(lines)
        size += len(lines)
    yield b"".join(waiting)


def attribute(
    pages: pl.DataFrame, events: pl.DataFrame, config: EventsConfig, max_delay_ms: int
) -> Attributed:
    pages = _as_seen(pages)
    counts, n_left = {}, events.height

    def kept(frame: pl.DataFrame, reason: str) -> pl.DataFrame:
        nonlocal n_left
        counts[reason], n_left = n_left - frame.height, frame.height
        return frame

    events = kept(events.filter(pl.col("action").is_not_null()), "other_action").with_row_index("event")
    known = events.join(pages.select("query_id").with_row_index("page"), on="query_id")
    counts["orphan"] = n_left - known["event"].n_unique()
    n_left -= counts["orphan"]
    shown = pl.DataFrame(
        {"doc": known["doc"], "shown": pages["shown"].gather(known["page"])}
    ).with_row_index()
    shown = shown.with_columns(at=pl.int_ranges(pl.col("shown").list.len(), dtype=pl.UInt16))
    places = (
        shown.lazy().explode("shown", "at").filter(pl.col("doc") == pl.col("shown")).select("index", "at")
    )
    found = places.collect()
    known = known[found["index"]].with_columns(found["at"])
    of_page = pages.select("search", "offset", "teams", shown_ms="time_ms", logged_ms="stored_ms")[
        known["page"]
    ]
    known = kept(known.hstack(of_page).filter(pl.col("event").is_first_distinct()), "not_shown")
    known = kept(known.filter(pl.col("time_ms") - pl.col("shown_ms") <= max_delay_ms), "late")

    action, team = pl.col("action"), pl.col("teams").str.slice(pl.col("at"), 1)
    counts["used"] = known.select(pl.struct("search", "doc", "action").hash().n_unique()).item()
    counts["duplicate"] = n_left - counts["used"]
    # A cart, a purchase or a dwell stands for a click that was not logged.
    responses = (
        known.lazy()
        .select(
            "search",
            rank=pl.col("offset") + pl.col("at") + 1,
            is_new=pl.struct("search", "doc").hash().is_first_distinct(),
            side=(team == "a").cast(pl.Int32) - (team == "b").cast(pl.Int32),
            dwell=action.is_in(["click", "dwell"]) & (pl.col("dwell_s") * 1000 >= config.long_dwell),
            cart=action == "cart",
            purchase=action == "purchase",
            waited_ms=pl.max_horizontal(
                pl.col("time_ms") - pl.col("shown_ms"), pl.col("stored_ms") - pl.col("logged_ms")
            ),
        )
        .with_columns(side=pl.col("side") * pl.col("is_new"))
        .group_by("search")
        .agg(
            pl.col("dwell", "cart", "purchase").any(),
            pl.col("waited_ms").max(),
            first_click=pl.col("rank").min(),
            n_clicks=pl.col("is_new").sum(),
            credit=pl.col("side").sum(),
        )
    )
    firsts = pages.drop("shown", "teams", "query_id", "stored_ms").filter(~pl.col("is_later"))
    firsts = firsts.filter(pl.col("search").is_first_distinct()).drop("is_later")
    searches = (
        firsts.lazy()
        .join(responses, on="search", how="left", maintain_order="left")
        .with_columns(
            pl.col("dwell", "cart", "purchase").fill_null(False), pl.col("n_clicks", "credit").fill_null(0)
        )
        .with_columns(reward=_reward(config.reward))
    )
    return Attributed(searches.drop("search").collect(), {"used": counts.pop("used"), **counts})


def _as_seen(pages: pl.DataFrame) -> pl.DataFrame:
    """Drop a server's record of a page when a node says that its reply came too late to be shown."""
    page, fell_back = pl.struct("query_id", "offset").hash(), pl.col("fallback").is_not_null()
    if not (missed := pages.select(page.filter(fell_back)).to_series()).len():
        return pages
    return pages.filter(fell_back | ~page.is_in(missed.implode()))


def _reward(weights: Mapping[Any, float]) -> pl.Expr:
    """The weighted mean of the parts, each from 0 to 1."""
    rank = pl.col("first_click")
    parts = {"click": rank.is_not_null(), "reciprocal_rank": (1 / rank).fill_null(0)}
    total = sum(weights.values())
    return pl.sum_horizontal(
        parts.get(name, pl.col(name)).cast(pl.Float64) * (weight / total) for name, weight in weights.items()
    )
