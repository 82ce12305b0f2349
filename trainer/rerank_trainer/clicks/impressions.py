"""Join searches and events into impressions. Nothing here depends on the order of the records."""

from collections.abc import Iterator, Mapping

import polars as pl

from rerank_server.core.errors import RerankError, suggest
from rerank_trainer.clicks.ledger import Ledger
from rerank_trainer.clicks.log import MALFORMED, SEARCH, ClickLog

ACTIONS = {
    "impression": ("impression",),
    "click": ("click", "click_through", "item_click"),
    "cart": ("add_to_cart", "cart"),
    "purchase": ("purchase",),
    "dwell": ("dwell", "page_exit"),
}
LATE_MINUTES = 60

DUPLICATE = "duplicate: its search has the same record already"
UNKNOWN_SEARCH = "orphan: no query text is known for its query id"
NOT_SHOWN = "orphan: its search is not known to have shown the document"
TOO_LATE = "late: more than --max-delay-minutes after its search"
LATE = f"late: more than {LATE_MINUTES} minutes after its search"
REORDERED = "reordered: logged before its search, or after a later event of it"

_PART_ROWS, _MOST_UNKNOWN_ACTIONS = 500_000, 20
_PAIR = ("search", "doc")
_action, _ordinal, _time = pl.col("action"), pl.col("ordinal"), pl.col("time_ms")
_is_search, _is_impression = _action == SEARCH, _action == "impression"


def impressions_of(
    log: ClickLog, ledger: Ledger, actions: Mapping[str, str], max_delay_minutes: float | None
) -> Iterator[pl.DataFrame]:
    """Yield one row per search and document shown, in parts that each hold whole queries.

    The columns are `query`, `nameless`, `user`, `doc`, `position` (from 0), `click`, `cart`, `purchase` and
    `dwell_s` (null if unknown).
    """
    records = _with_known_actions(log.records.drop("source", "place").with_row_index("row"), actions)
    records = records.with_columns(query=_queries(records))
    ordinals = records.select("search", "application", "ordinal", "action").filter(_is_impression)
    firsts = ordinals.filter(_ordinal >= 0).group_by("application", "search").agg(_ordinal.min())
    bases = firsts.group_by("application").agg(base=((_ordinal == 1).sum() >= (_ordinal == 0).sum()))
    del ordinals, firsts
    # Hit lists grow many times over when they become rows, so only a part is spread out at a time.
    n_parts = 1 + (records.height + int(records["hits"].list.len().sum())) // _PART_ROWS
    part_of = records["query"].hash() % n_parts
    for part in range(n_parts):
        usable = _usable(records.filter(part_of == part), ledger)
        yield _joined(usable, bases, ledger, max_delay_minutes)


def _with_known_actions(records: pl.DataFrame, actions: Mapping[str, str]) -> pl.DataFrame:
    """Rename the actions to those of ACTIONS, and keep any other's name in `unknown`."""
    for name, meaning in actions.items():
        if meaning not in ACTIONS:
            raise RerankError(
                f'--action {name}: "{meaning}" is no kind of event. {suggest(meaning, ACTIONS)}'
            )
    meanings = {name: meaning for meaning, names in ACTIONS.items() for name in names}
    meanings |= {name.lower(): meaning for name, meaning in actions.items()} | {SEARCH: SEARCH}
    known = _action.replace_strict(meanings, default=None, return_dtype=pl.Enum([SEARCH, *ACTIONS]))
    return records.with_columns(action=known, unknown=pl.when(known.is_null()).then(_action))


def _queries(records: pl.DataFrame) -> pl.Series:
    """Give each record its search's text: from its query record, or else its impressions, or else any event.

    Where one id has several texts, they are several searches, and a record keeps its own.
    """
    trust = pl.when(_is_search).then(0).when(_is_impression).then(1).otherwise(2).cast(pl.UInt8)
    texts = records.lazy().select("search", "query", trust=trust).drop_nulls().unique()
    best = texts.filter(pl.col("trust") == pl.col("trust").min().over("search"))
    only = best.filter(pl.col("search").is_unique()).select("search", text="query")
    named = (
        records.lazy().select("search", "query").join(only, on="search", how="left", maintain_order="left")
    )
    return named.select(pl.coalesce("text", "query")).collect().to_series()


def _usable(records: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
    unknown = pl.col("unknown")
    records = ledger.drop(records, "malformed: neither UBI's nor Metarank's JSON", unknown == MALFORMED)
    for name in records["unknown"].drop_nulls().unique().sort().head(_MOST_UNKNOWN_ACTIONS):
        records = ledger.drop(records, f'the action "{name[:40]}" gives no label', unknown == name)
    records = ledger.drop(records, "some other action, which gives no label", _action.is_null())
    records = ledger.drop(records, "no query id, nor a user and a query text", pl.col("search").is_null())
    records = ledger.drop(records, "no document id", ~_is_search & pl.col("doc").is_null())
    records = ledger.drop(
        records, "a dwell event without a dwell_time", (_action == "dwell") & pl.col("dwell_s").is_null()
    )
    records = ledger.drop(records, UNKNOWN_SEARCH, pl.col("query").is_null())
    return records.with_columns(search=pl.struct("search", "query").hash())


def _joined(
    records: pl.DataFrame, bases: pl.DataFrame, ledger: Ledger, max_delay_minutes: float | None
) -> pl.DataFrame:
    shown = _shown(records, bases)
    records = records.join(shown, on=_PAIR, how="left", maintain_order="left")
    unshown = ~_is_search & pl.col("position").is_null()
    records = ledger.drop(records, "an impression without a position", unshown & _is_impression)
    records = ledger.drop(records, NOT_SHOWN, unshown)
    empty = _is_search & ~pl.col("search").is_in(shown["search"].implode())
    records = ledger.drop(records, "a search with no hit list and no impressions", empty)

    opens = _is_search | _is_impression
    searches = (
        records.filter(opens)
        .group_by("search")
        .agg(
            pl.col("query").first(),
            pl.col("nameless").any(),
            pl.col("user").min(),
            started_ms=_time.min(),
            first_row=pl.col("row").min(),
        )
    )
    records = records.join(
        searches.select("search", "started_ms", "first_row"), on="search", maintain_order="left"
    )
    delay_minutes = (_time - pl.col("started_ms")) / 60_000
    if max_delay_minutes is not None:
        records = ledger.drop(records, TOO_LATE, ~opens & (delay_minutes > max_delay_minutes))
    responses = (
        records.filter(~opens)
        .group_by(_PAIR)
        .agg(
            click=True,  # a cart, a purchase or a dwell stands for a click that was not logged
            cart=(_action == "cart").any(),
            purchase=(_action == "purchase").any(),
            dwell_s=pl.col("dwell_s").filter(_action.is_in(["click", "dwell"])).max(),
        )
    )
    first = pl.struct(*_PAIR, "action", pl.col("hits").hash()).hash().is_first_distinct()
    records = ledger.drop(records, DUPLICATE, ~first)
    ledger.note(records, LATE, ~opens & (delay_minutes > LATE_MINUTES))
    overtaken = (pl.col("row") < pl.col("first_row")) | (_time < _time.cum_max().over("search"))
    ledger.note(records, REORDERED, ~_is_search & overtaken)
    return (
        shown.join(searches.drop("started_ms", "first_row"), on="search")
        .join(responses, on=_PAIR, how="left")
        .with_columns(pl.col("click", "cart", "purchase").fill_null(False), pl.coalesce("user", "search"))
    )


def _shown(records: pl.DataFrame, bases: pl.DataFrame) -> pl.DataFrame:
    """Return each search's documents at their best positions: its impressions, or else its hit list."""
    listed = (
        records.filter(pl.col("hits").is_not_null())
        .select("search", doc="hits", position=pl.int_ranges(pl.col("hits").list.len(), dtype=pl.Int32))
        .explode("doc", "position")
    )
    # A list that starts further down, as a second page does, has the base that its application mostly has.
    first = _ordinal.min().over("search")
    base = pl.when(first <= 1).then(first).otherwise("base")
    impressions = records.select(*_PAIR, "action", "ordinal", "application").filter(_is_impression)
    numbered = impressions.filter(_ordinal >= 0).join(bases, on="application", nulls_equal=True)
    unnumbered = impressions.join(numbered, on="search", how="anti")
    shown = [
        numbered.select(*_PAIR, position=(_ordinal - base).cast(pl.Int32)),
        listed.join(unnumbered, on=_PAIR, how="semi"),
        listed.join(impressions, on="search", how="anti"),
    ]
    return pl.concat(shown).group_by(_PAIR).agg(pl.col("position").min())
