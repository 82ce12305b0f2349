"""The one shape in which every reader hands a behaviour log to the label maker."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import polars as pl

SEARCH, MALFORMED = "(search)", "(malformed)"  # in brackets, to differ from any event's name
_BATCH_RECORDS = 20_000


class Record(NamedTuple):
    """A search with its `hits` in order, or an event. Values are as JSON gives them; any may be None.

    Attributes:
        action: SEARCH, MALFORMED or the event's own name.
        search: The id that joins a search and its events.
        nameless: The search has no text, and `query` is an id that stands in for it.
        ordinal: Counted from 0 or from 1.
        time: ISO 8601, or milliseconds since 1970.
    """

    action: Any
    search: Any = None
    query: Any = None
    user: Any = None
    time: Any = None
    application: Any = None
    doc: Any = None
    ordinal: Any = None
    dwell_s: Any = None
    hits: tuple[str, ...] = ()
    nameless: bool = False


@dataclass(frozen=True)
class ClickLog:
    """Records in the order read, before any is joined or dropped.

    Attributes:
        records: The fields of `Record`, with `time_ms` for `time`. Searches and users are 64-bit hashes and
            other texts are categories, so that millions fit in memory. `source` and `place` cite the record.
    """

    records: pl.DataFrame

    @classmethod
    def of(cls, sources: Iterable[tuple[str, Iterable[tuple[str, Record]]]]) -> "ClickLog":
        """Gather each named source's records, which come with their places in it, such as "line 7"."""
        frames = []
        for name, records in sources:
            places: list[str] = []
            values: list[Any] = []  # flat, since the garbage collector would keep visiting a list of tuples
            for place, record in records:
                places.append(place)
                values += record
                if len(places) == _BATCH_RECORDS:
                    frames.append(_frame(name, places, values))
                    places, values = [], []
            frames.append(_frame(name, places, values))
        return cls(pl.concat(frames or [_frame("", [], [])]))


def _frame(source: str, places: list[str], values: list[Any]) -> pl.DataFrame:
    columns = {name: values[n :: len(Record._fields)] for n, name in enumerate(Record._fields)}
    # Through one text a row, since building millions of small lists is many times slower.
    hits = ["\0".join(ids) or None for ids in columns.pop("hits")]
    nameless = pl.Series("nameless", columns.pop("nameless"), pl.Boolean)
    texts = pl.DataFrame(pl.Series(name, cells, pl.String, strict=False) for name, cells in columns.items())
    texts = texts.select(pl.all().str.strip_chars().replace("", None)).hstack(
        [pl.Series("place", places, pl.String), pl.Series("hits", hits, pl.String), nameless]
    )
    query = pl.col("query").str.normalize("NFC").str.replace_all(r"\s+", " ")
    user, time = pl.col("user"), pl.col("time")
    # UBI lets an event go without a query id. One user's events for one text then count as one search.
    search = pl.coalesce("search", pl.concat_str(user, query, separator="\0"))
    dates = (time.str.to_datetime(form, time_zone="UTC", strict=False) for form in ("%+", "%FT%T%.f"))
    dwell_s = pl.col("dwell_s").cast(pl.Float32, strict=False)
    return texts.select(
        pl.lit(source, pl.Categorical).alias("source"),
        "place",
        "nameless",
        pl.col("application", "doc").cast(pl.Categorical),
        action=pl.col("action").str.to_lowercase().cast(pl.Categorical),
        search=pl.when(search.is_not_null()).then(search.hash()),
        user=pl.when(user.is_not_null()).then(user.hash()),
        query=query.cast(pl.Categorical),
        time_ms=pl.coalesce(time.cast(pl.Int64, strict=False), *(date.dt.epoch("ms") for date in dates)),
        ordinal=pl.col("ordinal").cast(pl.Float64, strict=False).cast(pl.Int32, strict=False),
        dwell_s=pl.when(dwell_s.is_finite() & (dwell_s >= 0)).then(dwell_s),
        hits=pl.col("hits").str.split("\0").cast(pl.List(pl.Categorical)),
    )
