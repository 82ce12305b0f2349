"""Recognise each file's format and read them all into one list."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rerank_server.core.errors import RerankError
from rerank_trainer.datasets.input_files import kind_of
from rerank_trainer.datasets.table_files import read_json, read_table, records_table
from rerank_trainer.datasets.tables import TableOptions
from rerank_trainer.judgments.json_sources import recognise, workbench
from rerank_trainer.judgments.line_sources import letor_source, trec_source
from rerank_trainer.judgments.merging import Judgments, merge
from rerank_trainer.judgments.query_texts import sibling_queries, with_texts
from rerank_trainer.judgments.source import Rating, Source, rating_rows
from rerank_trainer.judgments.table_source import table_source

WORKBENCH_PREFIX = "workbench:"


def read_judgments(
    paths: Sequence[Path],
    *,
    query_column: str | None = None,
    query_id_column: str | None = None,
    doc_column: str | None = None,
    grade_column: str | Sequence[str] | None = None,
    queries: Path | None = None,
    grade_map: Mapping[str, float] | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    decimal_comma: bool | None = None,
    fetch_list: Callable[[str], dict[str, Any]] | None = None,
) -> Judgments:
    """Read and merge judgment files. docs/judgments.md lists the formats and the rules.

    Args:
        grade_column: One column, or one for each rater.
        queries: A file of query ids and texts. BEIR's and WANDS's are found without it.
        grade_map: The grade of each word, in place of the built-in scales.
        decimal_comma: Whether "1,250" is 1.25. Needed only where the file does not show it.
        fetch_list: Returns a cluster's Workbench list by id or name, for sources written "workbench:NAME".
    """
    if not paths:
        raise RerankError("Name at least one judgment file.")
    grades = (grade_column,) if isinstance(grade_column, str) else tuple(grade_column or ())
    options = TableOptions(query_column, query_id_column, doc_column, grades, sheet, encoding, decimal_comma)
    sources = []
    for path in map(Path, paths):
        if fetch_list and (name := str(path)).startswith(WORKBENCH_PREFIX):
            ratings = workbench(fetch_list(name.removeprefix(WORKBENCH_PREFIX)), name)
            sources.append(Source(f"{name} (Search Relevance Workbench)", rating_rows(ratings)))
            continue
        source = _read_source(path, options)
        texts = queries or (None if source.rows["query"].count() else sibling_queries(path))
        # Among several files, one that has its own texts and no ids has nothing to look up.
        if texts and (len(paths) == 1 or source.rows["query_id"].count()):
            source = with_texts(source, texts, encoding)
        sources.append(source)
    return merge(sources, grade_map)


def workbench_judgments(document: dict[str, Any], name: str = "judgment list") -> Judgments:
    """Read a parsed Workbench list, as imported or as a GET returns it. Messages call it `name`."""
    return merge([Source(name, rating_rows(workbench(document, name)))])


def _read_source(path: Path, options: TableOptions) -> Source:
    match kind_of(path):
        case "json":
            return _json_source(path, options)
        case "letor":
            return letor_source(path)
        case "trec":
            return trec_source(path, options.encoding)
        case _:
            return table_source(read_table(path, options), options)


def _json_source(path: Path, options: TableOptions) -> Source:
    documents, lines = read_json(path, options.encoding)
    if not documents:
        raise RerankError(f"{path} is empty. Check the step that wrote it.")
    if not (found := recognise(documents[0])):
        if isinstance(documents[0], dict) and "querySetQueries" in documents[0]:
            raise RerankError(
                f"{path} is a Workbench query set, which has no grades. Export a judgment list."
            )
        return table_source(records_table(path, documents, lines), options)
    name, read = found
    ratings: list[Rating] = []
    for n, document in enumerate(documents):
        where = f"{path}, line {lines[n]}" if lines else f"{path}, record {n + 1}"
        if recognise(document) != found:
            raise RerankError(
                f"{where} is not in the format of the first, {name}. Give it a file of its own."
            )
        ratings += read(document, where if len(documents) > 1 else str(path))
    return Source(f"{path} ({name})", rating_rows(ratings))
