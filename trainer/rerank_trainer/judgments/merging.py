"""From the rows of one or more files to one grade per query and document, with every row accounted for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from rerank_server.core.errors import RerankError
from rerank_trainer.datasets.dataset import LABEL_PREFIX
from rerank_trainer.judgments.grades import resolve_words
from rerank_trainer.judgments.source import CONTEXT_PREFIX, Source

MERGED = "repeat of a query and document, merged into the mean grade"
N_EXAMPLES = 3


@dataclass(frozen=True)
class Dropped:
    """How many rows were left out for one reason, and where the first few are."""

    count: int
    examples: tuple[str, ...]

    @classmethod
    def of(cls, rows: pl.DataFrame) -> "Dropped":
        return cls(rows.height, tuple(rows["where"].head(N_EXAMPLES)))


@dataclass(frozen=True)
class Judgments:
    """A judgment list. `n_read` equals the table's rows plus all the dropped ones.

    Attributes:
        table: One row per `query_id` and `doc_id`, in order of first appearance. `query_id` is the file's
            id, or else the text. `query` is null where no text is known. `grade` is finite, on the source's
            scale. `where` cites the row's first appearance. `weight` and `split` (train, valid, test or
            null), `time_ms`, `context.KEY` and `label.NAME` columns are present if a source has them.
        sources: Each file, and how it was understood.
        words: The grade that each word was given.
    """

    table: pl.DataFrame
    n_read: int
    dropped: dict[str, Dropped]
    sources: tuple[str, ...] = ()
    words: dict[str, float] = field(default_factory=dict)


def merge(sources: Sequence[Source], grade_map: Mapping[str, float] | None = None) -> Judgments:
    rows = pl.concat([source.rows for source in sources], how="diagonal")
    rows = rows.with_columns(
        file=pl.concat(pl.repeat(n, source.rows.height, eager=True) for n, source in enumerate(sources))
    )
    n_read, dropped = rows.height, {}

    def drop(rows: pl.DataFrame, reason: str, unusable: pl.Expr) -> pl.DataFrame:
        if (lost := rows.filter(unusable)).height:
            dropped[reason] = Dropped.of(lost)
        return rows.filter(~unusable)

    rows = drop(rows, "no query", pl.col("query_id").is_null() & pl.col("query").is_null())
    rows = drop(rows, "no document id", pl.col("doc_id").is_null())
    rows, words = resolve_words(rows, grade_map)
    rows = drop(rows, "no grade, so unjudged", pl.col("grade").is_null())
    if rows.is_empty():
        reasons = "".join(f" {lost.count:,} rows have {reason}." for reason, lost in dropped.items())
        described = "; ".join(source.description for source in sources)
        raise RerankError(f"Found no judgments in {described}.{reasons} Check the file and its columns.")
    if (huge := rows.filter(pl.col("grade").abs() > 1e30)).height:
        raise RerankError(f"{huge['where'][0]}: the grade is {huge['grade'][0]:g}; expected a finite number.")
    context = [name for name in rows.columns if name.startswith(CONTEXT_PREFIX)]
    rows = _separate_contexts(_identify_queries(rows), context)
    first = drop(rows, MERGED, ~pl.struct("query_id", "doc_id").is_first_distinct())
    table = average(rows) if first.height < rows.height else rows
    further = [name for name in table.columns if name.startswith(LABEL_PREFIX)]
    optional = [name for name in ("weight", "split", "time_ms", *context, *further) if name in table.columns]
    table = table.select("query_id", "query", "doc_id", "grade", *optional, "where")
    if "weight" in optional:
        table = table.with_columns(pl.col("weight").fill_null(1.0))
    return Judgments(table, n_read, dropped, tuple(source.description for source in sources), words)


def average(rows: pl.DataFrame, key: str = "query_id") -> pl.DataFrame:
    """Give each query and document the mean of its grades, and of its weights."""
    number = pl.col(pl.Float64)
    # Equal grades keep their value exactly: the mean of three times 0.1 is not 0.1.
    mean = pl.when(number.min() == number.max()).then(number.min()).otherwise(number.mean())
    others = pl.exclude(key, "doc_id", *rows.select(number).columns)
    return rows.group_by(key, "doc_id", maintain_order=True).agg(mean, others.drop_nulls().first())


def _identify_queries(rows: pl.DataFrame) -> pl.DataFrame:
    """Give every row a `query_id`, and every id one text."""
    query_id, query = pl.col("query_id"), pl.col("query")
    # Text that looks the same is the same query, though macOS or a web page spells it with other characters.
    usual = query.str.normalize("NFC").str.replace_all("\u00a0", " ", literal=True)
    rows = rows.with_columns(usual, query_id=pl.when(query_id == query).then(usual).otherwise(query_id))
    named = rows.drop_nulls(["query_id", "query"]).unique(
        ["file", "query_id", "query"], keep="first", maintain_order=True
    )
    clashes = named.filter(pl.len().over("file", "query_id") > 1)
    if clashes.height:
        one, other = clashes.filter(query_id == clashes["query_id"][0]).head(2).rows(named=True)
        raise RerankError(
            f'{other["where"]}: query {other["query_id"]} is "{other["query"]}", but "{one["query"]}" at '
            f"{one['where']}. Correct it, or tell queries apart by text with --query-id-column TEXT_COLUMN."
        )
    rows = rows.with_columns(query.fill_null(_first_known(query, query_id, "file")))
    if named.select(query.n_unique().over("query_id").max() > 1).item():
        # Separate exports each count their queries from 1, so their ids mean nothing to each other.
        return rows.with_columns(
            query_id=pl.coalesce(query, pl.format("{}/{}", pl.col("file") + 1, query_id))
        )
    # A file with texts only and a file with ids only both meet a file that has the two.
    return rows.with_columns(
        query_id=pl.coalesce(query_id, _first_known(query_id, query), query),
        query=pl.coalesce(query, _first_known(query, query_id)),
    )


def _separate_contexts(rows: pl.DataFrame, context: list[str]) -> pl.DataFrame:
    """One query in two contexts is two lists, which may well be graded differently."""
    if not context:
        return rows
    query_id, label = pl.col("query_id"), pl.concat_str(pl.col(context).fill_null(""), separator=", ")
    varies = label.n_unique().over(query_id) > 1
    return rows.with_columns(
        query_id=pl.when(varies).then(pl.format("{} [{}]", query_id, label)).otherwise(query_id)
    )


def _first_known(value: pl.Expr, key: pl.Expr, *more_keys: str) -> pl.Expr:
    return pl.when(key.is_not_null()).then(value.drop_nulls().first().over(key, *more_keys))
