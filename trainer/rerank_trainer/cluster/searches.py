"""The search bodies that logging and live evaluation send."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from rerank_server.config import Config
from rerank_server.core.errors import RerankError
from rerank_server.core.templates import render
from rerank_trainer.judgments.source import CONTEXT_PREFIX


@dataclass(frozen=True)
class JudgedQuery:
    """A query, the grade of each of its judged documents, and the moment at which it is taken to run."""

    id: str
    text: str
    grades: dict[str, float]
    time_ms: int
    context: dict[str, str] = field(default_factory=dict)


def judged_queries(table: pl.DataFrame, now_ms: int) -> list[JudgedQuery]:
    """Group a judgment table's rows, which must all have a query text."""
    keys = [name for name in table.columns if name.startswith(CONTEXT_PREFIX)]
    times = pl.col("time_ms").first() if "time_ms" in table.columns else pl.lit(None).alias("time_ms")
    grouped = table.group_by("query_id", maintain_order=True).agg(
        pl.col("query", *keys).first(), "doc_id", "grade", times
    )
    return [
        JudgedQuery(
            id=row["query_id"],
            text=row["query"],
            grades=dict(zip(row["doc_id"], row["grade"], strict=True)),
            time_ms=now_ms if row["time_ms"] is None else row["time_ms"],
            context={key.removeprefix(CONTEXT_PREFIX): row[key] for key in keys if row[key] is not None},
        )
        for row in grouped.iter_rows(named=True)
    ]


def first_stage_search(
    config: Config,
    query: JudgedQuery,
    *,
    among: Sequence[str] | None = None,
    pipeline: str | dict[str, Any] | None,
) -> dict[str, Any]:
    """Search for the window, or for the documents `among`: these get their first-stage score, or else 0."""
    context = {CONTEXT_PREFIX + key: value for key, value in query.context.items()}
    try:
        clause = render(
            config.require("first_stage"), {"query": query.text, "now": str(query.time_ms), **context}
        )
    except KeyError as absent:
        raise RerankError(
            f'{config.path}, first_stage: the judgments of "{query.text}" give no value for {absent}. '
            "Add that column."
        ) from None
    if among is not None:
        clause = {"bool": {"should": clause, "filter": {"ids": {"values": among}}}}
    size = config.pipeline.window if among is None else len(among)
    search = {
        "query": clause,
        "size": size,
        "_source": False,
        "track_total_hits": False,
        "search_pipeline": pipeline or "_none",
    }
    if pipeline:
        search["ext"] = {
            "grpc_rerank": {"query": query.text, "context": query.context, "time_ms": query.time_ms}
        }
    return search
