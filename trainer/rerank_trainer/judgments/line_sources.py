"""Judgments kept one to a line: TREC qrels, and LETOR, RankLib and hello-ltr files."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from rerank_server.core.errors import RerankError
from rerank_trainer.datasets.table_files import read_text
from rerank_trainer.judgments.source import Rating, Source, rating_rows


def trec_source(path: Path, encoding: str | None) -> Source:
    return Source(f"{path} (TREC qrels)", rating_rows(_qrels(path, read_text(path, encoding))))


def _qrels(path: Path, text: str) -> Iterator[Rating]:
    for number, line in enumerate(text.splitlines(), 1):
        fields = line.split()
        if not fields or fields[0].startswith("#"):
            continue
        if len(fields) < 4 or (len(fields) > 4 and not fields[4].startswith("#")):
            raise RerankError(
                f"{path}, line {number}: found {len(fields)} fields; "
                "TREC qrels have four: query id, 0, document id, grade."
            )
        yield Rating(f"{path}, line {number}", None, fields[2], fields[3], fields[0])


def letor_source(path: Path) -> Source:
    """Read the labels. In a file that names no documents, each row is its own: "FILE:LINE"."""
    from rerank_trainer.datasets.letor import parse_letor  # loads numba

    file = parse_letor(path)
    lines = file.rows.lines.tolist()
    doc_ids, queries = file.columns.get("doc_ids"), file.columns.get("queries")
    texts = {
        "where": [f"{path}, line {line}" for line in lines],
        "query_id": file.query_ids.tolist(),
        "query": [None] * len(lines) if queries is None else queries.tolist(),
        "doc_id": [f"{path}:{line}" for line in lines]
        if doc_ids is None
        else [doc or None for doc in doc_ids],
        "word": [None] * len(lines),
    }
    rows = pl.DataFrame(texts, dict.fromkeys(texts, pl.String)).with_columns(grade=file.rows.labels)
    if (weights := file.columns.get("weights")) is not None:
        rows = rows.with_columns(weight=weights)
    return Source(f"{path} (LETOR{', without document ids' if doc_ids is None else ''})", rows)
