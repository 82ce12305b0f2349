"""Query texts, for the formats that keep them apart from the judgments."""

import html
import re
from pathlib import Path

import polars as pl

from rerank_server.core.errors import RerankError
from rerank_trainer.datasets.columns import fold
from rerank_trainer.datasets.input_files import kind_of
from rerank_trainer.datasets.table_files import read_table, read_text
from rerank_trainer.datasets.tables import TableOptions
from rerank_trainer.judgments.source import Source

_TREC_TOPIC = re.compile(r"<num>\s*(?:Number:)?\s*([^\s<]+).*?<title>\s*(?:Topic:)?([^<]*)", re.DOTALL | re.I)
_XML_TOPIC = re.compile(r'<topic\s+number="([^"]+)".*?<query>([^<]*)', re.DOTALL)
_ID_AND_TEXT = re.compile(r"^(\S+?)[\t:](.*)", re.MULTILINE)


def sibling_queries(path: Path) -> Path | None:
    """Return the queries file where BEIR, WANDS or our TREC export puts it, if it is there."""
    folder = path.absolute().parent
    places = [path.with_suffix(".queries.tsv")]
    places += [folder.parent / "queries.jsonl"] if folder.name == "qrels" else []
    places += [folder / "queries.jsonl", folder / "query.csv"]
    candidates = (place.with_name(place.name + gz) for place in places for gz in ("", ".gz"))
    return next(filter(Path.is_file, candidates), None)


def with_texts(source: Source, path: Path, encoding: str | None) -> Source:
    """Look up the source's query ids in the file at `path`. Without ids, its query column holds them."""
    texts = _read_texts(path, encoding)
    rows = source.rows.with_columns(pl.col("query_id").fill_null(pl.col("query")))
    found = rows["query_id"].replace_strict(texts, default=None, return_dtype=pl.String)
    if rows.height and not found.count():
        raise RerankError(
            f'{path} has none of the query ids in {source.description}, such as "{rows["query_id"][0]}". '
            "Name the right file with --queries."
        )
    rows = rows.with_columns(query=found.fill_null(source.rows["query"]))
    return Source(f"{source.description} with query texts from {path}", rows)


def _read_texts(path: Path, encoding: str | None) -> dict[str, str]:
    if kind_of(path) not in ("parquet", "excel", "json"):
        text = read_text(path, encoding)
        if topics := _TREC_TOPIC.findall(text) or _XML_TOPIC.findall(text):
            # Early TREC topics pad their numbers with zeros, which the qrels lack.
            titles = {number: " ".join(html.unescape(title).split()) for number, title in topics}
            return {number.lstrip("0"): title for number, title in titles.items()} | titles
        if re.match(r"\s*\S*\d\S*[\t:]", text):  # no header, as in MS MARCO
            return {
                query_id: query.strip() for query_id, query in _ID_AND_TEXT.findall(text) if query.strip()
            }
    table = read_table(path, TableOptions(query_column="text", encoding=encoding))
    by_name = {fold(name): name for name in table.frame.columns}
    ids = table.find("query_id") or by_name.get("id")
    queries = table.find("query") or by_name.get("text") or by_name.get("title")
    if ids is None or queries is None:
        raise RerankError(f'{path}: expected TREC topics, or a table with columns "query_id" and "query".')
    pairs = pl.DataFrame({"id": table.ids(ids), "text": table.text(queries)})
    changed = pairs.select(pl.col("text") != pl.col("text").drop_nulls().first().over("id")).to_series()
    table.refuse(changed & pairs["id"].is_not_null(), ids, "an earlier row gives this id another text")
    return dict(pairs.drop_nulls().iter_rows())
