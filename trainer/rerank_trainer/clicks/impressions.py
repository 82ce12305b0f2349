"""Join searches and events, and count impressions. Nothing here depends on the order of the records."""

from collections.abc import Iterator, Mapping

import polars as pl

from rerank_server.core.errors import RerankError, suggest
from rerank_server.core.events import ACTIONS, action_meanings
from rerank_trainer.clicks.ledger import Ledger
from rerank_trainer.clicks.log import LEFT_OUT, MALFORMED, REPLACED, SEARCH, ClickLog
from rerank_trainer.clicks.shown import count_shown, find_shown

LATE_MINUTES = 60

DUPLICATE = "duplicate: its search has the same record already"
UNKNOWN_SEARCH = "orphan: no query text is known for its query id"
NOT_SHOWN = "orphan: its search is not known to have shown the document"
TOO_LATE = "late: more than --max-delay-minutes after its search"
LATE = f"late: more than {LATE_MINUTES} minutes after its search"
REORDERED = "reordered: logged before its search, or after a later event of it"

_PART_ROWS, _HITS_PER_ROW, _MOST_UNKNOWN_ACTIONS = 400_000, 8, 20
_action, _ordinal, _time = pl.col("action"), pl.col("ordinal"), pl.col("time_ms")
_is_search, _is_impression = _action == SEARCH, _action == "impression"


def count_impressions(
    log: ClickLog, ledger: Ledger, actions: Mapping[str, str], max_delay_minutes: float | None, n_votes: int
) -> Iterator[pl.DataFrame]:
    """Yield the sums of `count_shown`, in parts that each hold whole queries, to bound the memory."""
    records = _with_known_actions(log.records.drop("source", "place").with_row_index("row"), actions)
    records = records.with_columns(query=_queries(records))
    numbered = records.lazy().filter(_is_impression, _ordinal >= 0)
    firsts = numbered.group_by("application", "search").agg(_ordinal.min())
    bases = firsts.group_by("application").agg(base=(_ordinal == 1).sum() >= (_ordinal == 0).sum()).collect()
    n_parts = 1 + (records.height + int(records["hits"].list.len().sum()) // _HITS_PER_ROW) // _PART_ROWS
    part_of = records["query"].to_physical().fill_null(0) % n_parts
    for part in range(n_parts):
        usable = _usable(records.filter(part_of == part), ledger)
        yield _counted(_positioned(usable, bases), ledger, max_delay_minutes, n_votes)


def _with_known_actions(records: pl.DataFrame, actions: Mapping[str, str]) -> pl.DataFrame:
    """Rename the actions to those of ACTIONS, and keep any other's name in `unknown`."""
    for name, meaning in actions.items():
        if meaning not in ACTIONS:
            raise RerankError(
                f'--action {name}: "{meaning}" is no kind of event. {suggest(meaning, ACTIONS)}'
            )
    meanings = action_meanings(actions) | {SEARCH: SEARCH}
    known = _action.replace_strict(meanings, default=None, return_dtype=pl.Enum([SEARCH, *ACTIONS]))
    return records.with_columns(action=known, unknown=pl.when(known.is_null()).then(_action))


def _queries(records: pl.DataFrame) -> pl.Series:
    """Give each record its search's text: from its query record, or else its impressions, or else any event.

    Where one id has several texts, they are several searches, and a record keeps its own.
    """
    trust = pl.when(_is_search).then(0).when(_is_impression).then(1).otherwise(2).cast(pl.UInt8)
    texts, parts = records.select("row", "search", "query", trust=trust), []
    n_parts, code = 1 + records.height // _PART_ROWS, pl.col("query").to_physical()
    part_of = (records["search"].fill_null(0) % n_parts).cast(pl.UInt32)
    for n in range(n_parts):
        part = texts.filter(part_of == n)
        best = part.drop_nulls().filter(pl.col("trust") == pl.col("trust").min().over("search"))
        only = best.group_by("search").agg(text=pl.col("query").first(), low=code.min(), high=code.max())
        named = part.join(only.filter(pl.col("low") == pl.col("high")), on="search")
        parts.append(named.filter(pl.col("text").ne_missing(pl.col("query"))).select("row", "text"))
    renamed = pl.concat(parts)
    return records["query"].rechunk().scatter(renamed["row"], renamed["text"])


def _usable(records: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
    unknown = pl.col("unknown")
    records = ledger.drop(records, "malformed: neither UBI's nor Metarank's JSON", unknown == MALFORMED)
    records = ledger.drop(records, "the search chose its own model, arm or weights", unknown == LEFT_OUT)
    records = ledger.drop(records, "a reply that came too late to be shown", unknown == REPLACED)
    for name in records["unknown"].drop_nulls().unique().sort().head(_MOST_UNKNOWN_ACTIONS):
        records = ledger.drop(records, f'the action "{name[:40]}" gives no label', unknown == name)
    records = ledger.drop(records, "some other action, which gives no label", _action.is_null())
    records = ledger.drop(records, "no query id, nor a user and a query text", pl.col("search").is_null())
    records = ledger.drop(records, "no document id", ~_is_search & pl.col("doc").is_null())
    records = ledger.drop(
        records, "a dwell event without a dwell_time", (_action == "dwell") & pl.col("dwell_s").is_null()
    )
    return ledger.drop(records, UNKNOWN_SEARCH, pl.col("query").is_null())


def _positioned(records: pl.DataFrame, bases: pl.DataFrame) -> pl.DataFrame:
    """Sort by search, number the searches from 0, and give impressions their `position` from 0."""
    key = pl.col("search") ^ pl.col("query").to_physical().hash()
    records = records.with_columns(search=key).sort("search", maintain_order=True)
    ordinal = pl.when(_is_impression, _ordinal >= 0).then(_ordinal)
    records = records.with_columns(pl.col("search").rle_id().set_sorted(), ordinal=ordinal)
    records = records.join(bases, on="application", how="left", nulls_equal=True, maintain_order="left")
    # A list that starts further down, as a second page does, has the base that its application mostly has.
    first = _ordinal.min().over("search")
    base = pl.when(first <= 1).then(first).otherwise("base")
    return records.with_columns(impression=_is_impression, position=(_ordinal - base).cast(pl.Int32))


def _counted(
    records: pl.DataFrame, ledger: Ledger, max_delay_minutes: float | None, n_votes: int
) -> pl.DataFrame:
    shown, slots = find_shown(records)
    empty = pl.Series(shown.offsets[1:] == shown.offsets[:-1]).gather(records["search"])
    # Searches that share an id are duplicates only if their hit lists agree.
    subject = pl.when(_is_search).then(pl.col("hits").to_physical().hash()).otherwise(slots)
    kept = ("row", "search", "query", "nameless", "user", "action", "time_ms", "dwell_s")
    records = records.select(*kept, slots, subject=subject, empty=empty)
    unshown = ~_is_search & pl.col("slot").is_null()
    records = ledger.drop(records, "an impression without a position", unshown & _is_impression)
    records = ledger.drop(records, NOT_SHOWN, unshown)
    records = ledger.drop(records, "a search with no hit list and no impressions", pl.col("empty"))

    opens = _is_search | _is_impression
    searches = (
        records.filter(opens)
        .set_sorted("search")
        .group_by("search", maintain_order=True)
        .agg(
            pl.col("query").first(),
            pl.col("nameless").any(),
            pl.col("user").min(),
            started_ms=_time.min(),
            first_row=pl.col("row").min(),
        )
    )
    starts = searches.select("started_ms", "first_row")[records["search"].rle_id()]
    records = records.hstack(starts)
    delay_minutes = (_time - pl.col("started_ms")) / 60_000
    if max_delay_minutes is not None:
        records = ledger.drop(records, TOO_LATE, ~opens & (delay_minutes > max_delay_minutes))
    dwell_s = pl.col("dwell_s")
    responses = (
        records.filter(~opens)
        .with_columns(dwell_s=pl.when(_action.is_in(["click", "dwell"])).then(dwell_s))
        .group_by("slot")
        .agg(dwell_s.max(), carts=(_action == "cart").any(), purchases=(_action == "purchase").any())
        # A cart, a purchase or a dwell stands for a click that was not logged.
        .with_columns(clicks=True, dwells=dwell_s.is_not_null(), log_dwell=dwell_s.log1p().fill_null(0))
    )
    first = pl.struct("search", "action", "subject").hash().is_first_distinct()
    records = ledger.drop(records, DUPLICATE, ~first)
    ledger.note(records, LATE, ~opens & (delay_minutes > LATE_MINUTES))
    # Whole numbers that rise from one search to the next let one running maximum serve them all.
    clock = pl.col("search").cast(pl.Int128) * 2**64 + _time
    overtaken = (pl.col("row") < pl.col("first_row")) | (clock < clock.cum_max())
    ledger.note(records, REORDERED, ~_is_search & overtaken)
    return count_shown(shown, searches.with_columns(pl.coalesce("user", "search")), responses, n_votes)
