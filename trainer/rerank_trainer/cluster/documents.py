"""Reads features and fields as a served request would hold them: through the plugin, or by named queries."""

import base64
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rerank_server.api.v1.rerank_pb2 import RerankRequest
from rerank_server.core.documents import build_request
from rerank_server.core.errors import RerankError
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.request import RankRequest
from rerank_server.core.text.document_text import texts_of
from rerank_server.core.text.settings import DocumentText
from rerank_server.core.wire import decode_request
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.pipeline import logging_pipeline

_IDS_PER_SEARCH = 500


def log_requests(cluster: Cluster, searches: Sequence[dict[str, Any]]) -> list[RankRequest]:
    """Return what serving would send, for searches that each hold a `logging_pipeline`."""
    if cluster.nodes_without():
        return [_by_named_queries(cluster, search) for search in searches]
    replies = cluster.search_each(searches, keep=["ext"])
    return [
        _from_plugin(reply, each["ext"]["grpc_rerank"]["query"])
        for each, reply in zip(searches, replies, strict=True)
    ]


def _by_named_queries(cluster: Cluster, search: dict[str, Any]) -> RankRequest:
    wanted = search["search_pipeline"]["request_processors"][0]["grpc_rerank"]
    queries = {each["column"]: each["template"] for each in wanted["queries"]}
    fields = [(each["path"], each["kind"]) for each in wanted["fields"]]
    about = build_request(**search["ext"]["grpc_rerank"])
    hits = cluster.named_queries.fetch(
        {"query": search["query"], "size": wanted["window"]}, queries, fields, about
    )
    return cluster.named_queries.describe(hits, queries, fields, about)


def _from_plugin(reply: dict[str, Any], query: str) -> RankRequest:
    outcome = reply.get("ext", {}).get("grpc_rerank", {})
    if "request" not in outcome:
        raise RerankError(
            f'The features of "{query}" could not be logged: '
            f"{outcome.get('reason', 'the plugin did not answer')}."
        )
    return decode_request(RerankRequest.FromString(base64.b64decode(outcome["request"])))


def fetch_texts(
    cluster: Cluster,
    text: DocumentText,
    doc_ids: Iterable[str],
    progress: Callable[[int], None] = lambda n_documents: None,
) -> dict[str, str]:
    """Return each document's text by its id. A field that none of them has is an error."""
    ids: Sequence[str] = list(dict.fromkeys(doc_ids))
    fields = [(path, "text") for path in text.paths]
    pipeline = logging_pipeline(FeatureSet({}), 2 * _IDS_PER_SEARCH, fields)  # an alias may repeat ids
    texts, absent = dict[str, str](), dict.fromkeys(text.paths)
    for first in range(0, len(ids), _IDS_PER_SEARCH):
        batch = ids[first : first + _IDS_PER_SEARCH]
        search = {
            "query": {"ids": {"values": batch}},
            "size": 1,
            "_source": False,
            "search_pipeline": pipeline,
            "ext": {"grpc_rerank": {"query": "documents"}},
        }
        (request,) = log_requests(cluster, [search])
        if len(request.ids):
            texts.update(zip(request.ids, texts_of(text, request), strict=True))
            absent = {path: None for path in absent if not request.fields[path, "text"].counts.any()}
        progress(len(batch))
    if absent:
        raise RerankError(
            f'No document of "{cluster.index}" has the field "{next(iter(absent))}". Check its name, '
            "and that it is in _source."
        )
    return texts
