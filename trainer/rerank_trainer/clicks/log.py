"""The one shape in which every reader hands a behaviour log to the label maker."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import polars as pl

SEARCH, MALFORMED = "(search)", "(malformed)"  # in brackets, to differ from any event's name
LEFT_OUT, REPLACED = "(left out)", "(replaced)"
_BATCH_RECORDS = 20_000


class Record(NamedTuple):
    """A search with its `hits` in order, or an event. Values are as JSON gives them; any may be None.

    Attributes:
        action: SEARCH, the event's own name, or why it is of no use: MALFORMED, LEFT_OUT or REPLACED.
        search: The id that joins a search and its events.
        nameless: The search has no text, and `query` is an id that stands in for it.
        hits: Document ids, as `hit_list` joins them.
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
    hits: str | None = None
    nameless: bool = False


def hit_list(ids: Iterable[Any]) -> str | None:
    """Join ids into one text, since building millions of small lists is many times slower."""
    return "\0".join(map(str, ids)) or None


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
        # Polars releases the GIL, so one batch becomes columns while the next is parsed.
        with ThreadPoolExecutor(1) as pool:
            frames = [pool.submit(_frame, _texts("", [], []))]
            for name, records in sources:
                for places, values in _batches(records):
                    texts = _texts(name, places, values)
                    frames[-1].result()  # or else batches could pile up
                    frames.append(pool.submit(_frame, texts))
        return cls(pl.concat(frame.result() for frame in frames))


def _batches(records: Iterable[tuple[str, Record]]) -> Iterator[tuple[list[str], list[Any]]]:
    places: list[str] = []
    values: list[Any] = []  # flat, since the garbage collector would keep visiting a list of tuples
    for place, record in records:
        places.append(place)
        values += record
        if len(places) == _BATCH_RECORDS:
            yield places, values
            places, values = [], []
    yield places, values


def _texts(source: str, places: list[str], values: list[Any]) -> pl.LazyFrame:
    columns = {name: values[n :: len(Record._fields)] for n, name in enumerate(Record._fields)}
    nameless = pl.Series("nameless", columns.pop("nameless"), pl.Boolean)
    texts = pl.DataFrame(pl.Series(name, cells, pl.String, strict=False) for name, cells in columns.items())
    stripped = texts.lazy().select(pl.all().str.strip_chars().replace("", None))
    return stripped.with_columns(nameless, source=pl.lit(source), place=pl.Series(places, dtype=pl.String))


def _frame(texts: pl.LazyFrame) -> pl.DataFrame:
    query, search, user, time = map(pl.col, ("query", "search", "user", "time"))
    texts = texts.with_columns(query.str.normalize("NFC").str.replace_all(r"\s{2,}|[^\S ]", " "))
    # UBI lets an event go without a query id. One user's events for one text then count as one search.
    texts = texts.with_columns(pl.coalesce(search, pl.concat_str(user, query, separator="\0")))
    dates = (time.str.to_datetime(form, time_zone="UTC", strict=False) for form in ("%+", "%FT%T%.f"))
    dwell_s = pl.col("dwell_s").cast(pl.Float32, strict=False)
    return texts.select(
        "place",
        "nameless",
        pl.col("source", "application", "doc").cast(pl.Categorical),
        action=pl.col("action").str.to_lowercase().cast(pl.Categorical),
        search=pl.when(search.is_not_null()).then(search.hash()),
        user=pl.when(user.is_not_null()).then(user.hash()),
        query=query.cast(pl.Categorical),
        time_ms=pl.coalesce(time.cast(pl.Int64, strict=False), *(date.dt.epoch("ms") for date in dates)),
        ordinal=pl.col("ordinal").cast(pl.Float64, strict=False).cast(pl.Int32, strict=False),
        dwell_s=pl.when(dwell_s.is_finite() & (dwell_s >= 0)).then(dwell_s),
        hits=pl.col("hits").str.split("\0").list.eval(pl.element().str.strip_chars().cast(pl.Categorical)),
    ).collect(engine="in-memory")
