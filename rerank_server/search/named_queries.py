"""Gets from a stock cluster the request that the plugin would build: scores by named queries, and fields."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from rerank_server.core.cluster import Connection
from rerank_server.core.document_fields import DocumentFields, flattened, values_at
from rerank_server.core.errors import RerankError
from rerank_server.core.parsing import parse_date
from rerank_server.core.request import FieldKind, FieldValues, RankRequest
from rerank_server.core.tables import as_text
from rerank_server.core.templates import render
from rerank_server.search.mappings import DATE_TYPES, IndexFields

Hit = dict[str, Any]
# Only the URL's parameter prints the scores, and `_msearch` does not take it.
PRINT_SCORES = {"include_named_queries_score": "true"}
_DECIMAL = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\s*", re.ASCII)


class NamedQueries:
    """Safe to share between threads."""

    def __init__(self, cluster: Connection) -> None:
        self._cluster = cluster
        self._indexes = self._read_mappings()

    def fetch(
        self,
        search: Mapping[str, Any],
        queries: Mapping[str, Any],
        fields: Sequence[tuple[str, FieldKind]],
        about: RankRequest,
        preference: str | None = None,
    ) -> list[Hit]:
        """Run a search, whose hits then carry all that `describe` needs. `about` fills in the templates."""
        indexes = self._indexes.values()
        sources = {source for path, _ in fields for index in indexes for source in index.sources_of(path)}
        body = {
            **search,
            "_source": sorted(sources) or False,
            "fields": self._dates(fields),
            "track_total_hits": False,
            "search_pipeline": "_none",
        }
        hits = self._hits(body, _named(queries, about), preference)
        if not self.knows(hits):  # an alias has moved
            before, self._indexes = self._indexes, self._read_mappings()
            if self._indexes.keys() != before.keys():
                return self.fetch(search, queries, fields, about, preference)
        return hits

    def additions(
        self, queries: Mapping[str, Any], fields: Sequence[tuple[str, FieldKind]], about: RankRequest
    ) -> dict[str, Any]:
        """Return the keys with which a search's own hits carry it all, given `PRINT_SCORES` and `_source`."""
        return {"post_filter": _post_filter(_named(queries, about)), "fields": self._dates(fields)}

    def knows(self, hits: Sequence[Hit]) -> bool:
        """Whether it has read the mappings of these hits' indexes."""
        return all(hit["_index"] in self._indexes for hit in hits)

    def _dates(self, fields: Sequence[tuple[str, FieldKind]]) -> list[dict[str, str]]:
        return [
            {"field": path, "format": "epoch_millis"} for path, kind in fields if self._is_date(path, kind)
        ]

    def _hits(self, body: dict[str, Any], named: list[Any], preference: str | None) -> list[Hit]:
        search = body | {"post_filter": _post_filter(named)}
        params = PRINT_SCORES | ({"preference": preference} if preference else {})
        try:
            reply = self._cluster.call("POST", f"{self._cluster.index_path}/_search", search, **params)
            self._cluster.check_whole(reply)
        except RerankError as error:
            if len(named) < 2 or "maxClauseCount" not in str(error):
                raise
            # The engine's limit is on the clauses of all the features together.
            hits, others = (self._hits(body, named[half::2], preference) for half in (0, 1))
            scores = {(hit["_index"], hit["_id"]): hit.get("matched_queries", {}) for hit in others}
            for hit in hits:
                hit.setdefault("matched_queries", {}).update(scores.get((hit["_index"], hit["_id"]), {}))
            return hits
        return reply["hits"]["hits"]

    def describe(
        self,
        hits: Sequence[Hit],
        queries: Mapping[str, Any],
        fields: Sequence[tuple[str, FieldKind]],
        about: RankRequest,
    ) -> RankRequest:
        """Return `about` with these hits as its candidates."""
        matched = [hit.get("matched_queries", {}) for hit in hits]
        scores = [[each.get(name) for each in matched] for name in map(_name, range(len(queries)))]
        documents = DocumentFields([hit.get("_source", {}) for hit in hits])
        names = {hit["_index"] for hit in hits}
        indexes = {name: self._indexes.get(name) or IndexFields({}) for name in names}
        return replace(
            about,
            ids=[hit["_id"] for hit in hits],
            first_stage_scores=np.array([hit["_score"] for hit in hits], np.float32),
            columns=tuple(queries),
            matrix=np.array(scores, np.float32).reshape(len(queries), len(hits)).T.copy(),
            fields={key: self._column(hits, documents, indexes, *key) for key in fields},
            whole_documents=False,
        )

    def _column(
        self,
        hits: Sequence[Hit],
        documents: DocumentFields,
        indexes: Mapping[str, IndexFields],
        path: str,
        kind: FieldKind,
    ) -> FieldValues:
        if self._is_date(path, kind):
            counts, dates = flattened([hit.get("fields", {}).get(path, ()) for hit in hits])
            return FieldValues(counts, np.floor(np.array(list(map(float, dates)))))
        sources = {name: index.sources_of(path) for name, index in indexes.items()}
        if all(each == [path] for each in sources.values()) and (plain := documents.get((path, kind))):
            return plain
        found: list[list[Any]] = []
        for hit, source in zip(hits, documents.documents, strict=True):
            values = [value for each in sources[hit["_index"]] for value in values_at(source, each)]
            if kind == "text":
                found.append(list(map(as_text, values)))
            else:
                is_boolean = indexes[hit["_index"]].type_of(path) == "boolean"
                numbers = (_number(each, kind, is_boolean) for each in values)
                found.append([number for number in numbers if math.isfinite(number)])
        counts, flat = flattened(found)
        return FieldValues(counts, flat if kind == "text" else np.array(flat, float))

    def _is_date(self, path: str, kind: FieldKind) -> bool:
        """Only the engine can read a date in its mapping's own format."""
        if kind != "date":
            return False
        types = {index.type_of(path) for index in self._indexes.values()} - {None}
        return bool(types) and types <= DATE_TYPES

    def _read_mappings(self) -> dict[str, IndexFields]:
        reply = self._cluster.call("GET", f"{self._cluster.index_path}/_mapping")
        return {name: IndexFields(index["mappings"]) for name, index in reply.items()}


def _named(queries: Mapping[str, Any], about: RankRequest) -> list[dict[str, Any]]:
    values = {"query": about.query, "now": str(about.time_ms)}
    values |= {f"context.{key}": value for key, value in about.context.items()}
    values |= {"user_id": about.user_id} if about.user_id else {}
    named = []
    for number, template in enumerate(queries.values()):
        with suppress(KeyError):  # the search lacks a value, so the feature is missing
            named.append({"bool": {"must": render(template, values), "_name": _name(number)}})
    return named


def _post_filter(named: list[dict[str, Any]]) -> dict[str, Any]:
    """There they change neither what matches nor any score."""
    return {"bool": {"filter": {"match_all": {}}, "should": named}}


def _name(number: int) -> str:
    return f"feature {number}"


def _number(value: Any, kind: FieldKind, is_boolean: bool) -> float:
    """Return NaN for a value of another kind, which the plugin skips too."""
    if not isinstance(value, str):
        return math.nan if kind == "date" and isinstance(value, bool) else float(str(value + 0))
    if kind == "date":
        return parse_date(value)
    if is_boolean:
        return {"true": 1.0, "false": 0.0}.get(value, math.nan)
    return float(value) if _DECIMAL.fullmatch(value) else math.nan
