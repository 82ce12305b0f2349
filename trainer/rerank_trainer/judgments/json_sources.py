"""Judgments in nested JSON: the Workbench, `_rank_eval`, Quepid, RRE and SQuAD."""

from collections.abc import Callable, Iterator
from typing import Any

from rerank_server.core.errors import RerankError
from rerank_trainer.datasets.columns import KNOWN_NAMES, fold
from rerank_trainer.judgments.source import Rating

Document = dict[str, Any]
Reader = Callable[[Document, str], Iterator[Rating]]

_TEXT_QUERIES = ("match", "match_phrase", "match_phrase_prefix", "match_bool_prefix")
_TEXT_PARAMETERS = ("query", "query_string", "query_text", "keywords", "q")


def recognise(document: object) -> tuple[str, Reader] | None:
    """Return the format's name and its reader, or None for what may be a record of a table."""
    if not isinstance(document, dict) or len(KNOWN_NAMES.intersection(map(fold, document))) >= 3:
        return None
    for key, found in _FORMATS.items():
        if isinstance(document.get(key), list | dict):
            return found
    if isinstance(queries := document.get("queries"), list):
        rre = any(isinstance(query, dict) and "placeholders" in query for query in queries)
        return ("RRE", _rre) if rre else ("Quepid JSON", _quepid)
    return None


def workbench(document: Document, where: str) -> Iterator[Rating]:
    if isinstance(hits := document.get("hits"), dict):
        for hit, place in _each(hits, "hits", where):
            yield from workbench(hit, place)
        return
    if isinstance(document.get("_source"), dict):
        document = document["_source"]
    if (status := document.get("status") or "COMPLETED") != "COMPLETED":
        raise RerankError(f"{where}: the list's status is {status}. Export it once it is COMPLETED.")
    for entry, place in _each(document, "judgmentRatings", where):
        if "ratings" not in entry and "failures" not in entry:
            raise RerankError(
                f'{place} has no "ratings". A search of the lists leaves them out: GET the list by id.'
            )
        yield from _ratings(entry, place, entry.get("query"), "docId")
        for failure, failure_place in _each(entry, "failures", place, optional=True):
            yield Rating(failure_place, entry.get("query"), failure.get("docId"))


def _rank_eval(document: Document, where: str) -> Iterator[Rating]:
    for request, place in _each(document, "requests", where):
        texts = set(_searched_texts(request.get("request")))
        query = texts.pop() if len(texts) == 1 else _parameter(request.get("params"))
        yield from _ratings(request, place, query, "_id", request.get("id"))


def _searched_texts(node: object, parent: str = "") -> Iterator[str]:
    """Yield the texts that a search body scores by."""
    if isinstance(node, list):
        for item in node:
            yield from _searched_texts(item)
    elif isinstance(node, dict):
        for key, value in node.items():
            if isinstance(value, str) and (key in ("query", "query_text") or parent in _TEXT_QUERIES):
                yield value
            elif key not in ("filter", "must_not", "post_filter"):
                yield from _searched_texts(value, key)


def _parameter(parameters: object) -> object:
    """Return the template parameter that holds the query: the one named so, or the only one."""
    if not isinstance(parameters, dict):
        return None
    named = [value for key, value in parameters.items() if key.lstrip("$").lower() in _TEXT_PARAMETERS]
    values = named or list(parameters.values())
    return values[0] if len(values) == 1 else None


def _quepid(document: Document, where: str) -> Iterator[Rating]:
    for entry, place in _each(document, "queries", where):
        yield from _ratings(entry, place, entry.get("query", entry.get("query_text")), "doc_id")


def _quepid_book(document: Document, where: str) -> Iterator[Rating]:
    for pair, place in _each(document, "query_doc_pairs", where):
        for judgement, row in list(_each(pair, "judgements", place, optional=True)) or [({}, place)]:
            unjudged = judgement.get("unrateable") or judgement.get("judge_later")
            yield Rating(
                row, pair.get("query_text"), pair.get("doc_id"), None if unjudged else judgement.get("rating")
            )


def _rre(node: Document, where: str, inherited: object = None) -> Iterator[Rating]:
    """Walk topics, query groups and queries. Documents that a group lists apply to each of its queries."""
    documents = node.get("relevant_documents", inherited) or {}
    for key in ("topics", "query_groups", "queries"):
        for child, place in _each(node, key, where, optional=True):
            yield from _rre(child, place, documents)
    if "placeholders" not in node:
        return
    query = _parameter(node["placeholders"])
    if not isinstance(documents, dict):
        raise RerankError(f'{where}: expected "relevant_documents" to be an object, keyed by id or by grade.')
    if not documents:
        yield Rating(where, query)
    for key, value in documents.items():
        if isinstance(value, list):
            yield from (Rating(f'{where}, document "{doc_id}"', query, doc_id, key) for doc_id in value)
        else:
            gain = value.get("gain", value.get("rating")) if isinstance(value, dict) else value
            yield Rating(f'{where}, document "{key}"', query, key, gain)


def _squad(document: Document, where: str) -> Iterator[Rating]:
    """Each question's own paragraph is relevant. A paragraph without an id is known by title and number."""
    for article, article_place in _each(document, "data", where):
        for n, (paragraph, place) in enumerate(_each(article, "paragraphs", article_place)):
            doc_id = paragraph.get("id") or f"{article.get('title')}_{n}"
            for question, row in _each(paragraph, "qas", place):
                grade = "0" if question.get("is_impossible") else "1"
                yield Rating(row, question.get("question"), doc_id, grade, question.get("id"))


def _ratings(
    entry: Document, where: str, query: object, id_key: str, query_id: object = None
) -> Iterator[Rating]:
    """Read `ratings`, a list of objects or a map from id to grade. A query without any is one empty row."""
    if isinstance(ratings := entry.get("ratings"), dict):
        for doc_id, grade in ratings.items():
            yield Rating(f'{where}, document "{doc_id}"', query, doc_id, grade, query_id)
    else:
        for rating, place in _each(entry, "ratings", where, optional=True):
            yield Rating(place, query, rating.get(id_key), rating.get("rating"), query_id)
    if not ratings and not entry.get("failures"):
        yield Rating(where, query, query_id=query_id)


def _each(
    parent: Document, key: str, where: str, *, optional: bool = False
) -> Iterator[tuple[Document, str]]:
    """Yield the objects listed under `key`, each with its place in the file."""
    items = parent.get(key)
    if items is None and optional:
        return
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise RerankError(f'{where}: expected "{key}" to be a list of objects.')
    for n, item in enumerate(items):
        yield item, f"{where}, {key}[{n}]"


_FORMATS: dict[str, tuple[str, Reader]] = {
    **dict.fromkeys(["judgmentRatings", "hits", "_source"], ("Search Relevance Workbench", workbench)),
    "requests": ("_rank_eval request", _rank_eval),
    "query_doc_pairs": ("Quepid book", _quepid_book),
    **dict.fromkeys(["topics", "query_groups"], ("RRE", _rre)),
    "data": ("SQuAD", _squad),
}
