"""Checks a config against the cluster. To OpenSearch, a misspelt field is one that never matches."""

import fnmatch
from collections.abc import Iterator
from typing import Any

from rerank_server.config import Config
from rerank_server.core.errors import RerankError, suggest
from rerank_server.core.features.definitions import QueryFeature
from rerank_server.search.mappings import DATE_TYPES
from rerank_trainer.cluster.connection import PLUGIN_NAME, Cluster

NUMBER_TYPES = {
    "byte",
    "short",
    "integer",
    "long",
    "unsigned_long",
    "half_float",
    "float",
    "double",
    "scaled_float",
    "boolean",
    "rank_feature",
}
# Queries that name their field as a key, and the other keys that they allow beside it.
_KEYED_BY_FIELD = {
    *(
        "match",
        "match_phrase",
        "match_phrase_prefix",
        "match_bool_prefix",
        "term",
        "terms",
        "terms_set",
        "range",
    ),
    *("prefix", "wildcard", "regexp", "fuzzy", "intervals", "span_term", "gauss", "exp", "linear"),
}
_OPTIONS = {"boost", "_name", "multi_value_mode", "value_type"}
_SOURCE_SAMPLE = 500


def check_cluster(cluster: Cluster, config: Config) -> str:
    """Return the OpenSearch version, once the index and its fields are found."""
    _check_fields(cluster, config)
    return min(version for version, _ in cluster.nodes.values())


def check_plugin(cluster: Cluster) -> None:
    for name in cluster.nodes_without(PLUGIN_NAME):
        raise RerankError(
            f'Node "{name}" lacks the {PLUGIN_NAME} plugin. Run `rerank plugin build --opensearch-version '
            f"{cluster.nodes[name][0]}`, install the zip on every node, and restart them. "
            "On a cluster that takes no plugin, use `Searcher` or pipeline.http_url."
        )


def _check_fields(cluster: Cluster, config: Config) -> None:
    reply = cluster.call("GET", f"{cluster.index_path}/_field_caps", fields="*", allow_no_indices="false")
    types = {path: set(found) for path, found in reply["fields"].items()}

    def unknown(where: str, path: str) -> RerankError:
        known = sorted(name for name in types if not name.startswith("_"))
        return RerankError(
            f'{config.path}, {where}: the index "{cluster.index}" has no field "{path}". '
            f"{suggest(path, known)}"
        )

    queries = {
        f"features.{name}": kind.query
        for name, kind in config.features.items()
        if isinstance(kind, QueryFeature)
    }
    for where, template in {"first_stage": config.first_stage, **queries}.items():
        for path in fields_in(template):
            if not fnmatch.filter(types, path) and "flat_object" not in types.get(path.partition(".")[0], ()):
                raise unknown(where, path)
    for where, (path, kind) in config.fields_to_read:
        found = types.get(path, set())
        if not found and not _is_in_source(cluster, path):
            raise unknown(where, path)
        if where == "objectives.freshness":  # it also reads years and seconds
            found = found - NUMBER_TYPES
        if advice := _wrong_type_advice(path, kind, found):
            raise RerankError(f'{config.path}, {where}: "{path}" is a field of type {min(found)}. {advice}')


def _wrong_type_advice(path: str, kind: str, types: set[str]) -> str | None:
    if types & {"object", "nested"}:
        return f"Name a field inside it, as in {path}.NAME."
    if kind == "number" and types & DATE_TYPES:
        return f"Use {{age: {path}}}."
    if kind == "number" and types and not types & {*NUMBER_TYPES, "knn_vector"}:
        return "Add `categorical: true`, `contains: VALUE` or `reduce: count`."
    return f"Use {{field: {path}}}." if kind == "date" and types & NUMBER_TYPES else None


def _is_in_source(cluster: Cluster, path: str) -> bool:
    """A field that is stored but not indexed can still be read."""
    search = {"size": _SOURCE_SAMPLE, "_source": [path], "search_pipeline": "_none"}
    return "hits" in cluster.search_each([search], keep=["hits.hits._source.*"])[0]


def fields_in(query: Any) -> Iterator[str]:
    """Yield the fields that a query names.

    >>> list(fields_in({"bool": {"must": [{"match": {"a": "x"}}, {"multi_match": {"fields": ["b^2"]}}]}}))
    ['a', 'b']
    """
    for inner in query if isinstance(query, list) else ():
        yield from fields_in(inner)
    for key, inner in query.items() if isinstance(query, dict) else ():
        if key in _KEYED_BY_FIELD and isinstance(inner, dict):
            yield from (name for name in inner if name not in _OPTIONS)
        elif key in ("field", "fields", "default_field"):
            names = inner if isinstance(inner, list) else [inner]
            yield from (
                name.partition("^")[0] for name in names if isinstance(name, str) and "{{" not in name
            )
        elif key != "params":
            yield from fields_in(inner)
