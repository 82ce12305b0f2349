"""Cohere's rerank API."""

import math
import time
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import msgspec
from starlette.routing import Route

from rerank_server.core.documents import build_request
from rerank_server.core.errors import RerankError
from rerank_server.core.limits import MAX_CANDIDATES, MAX_FEATURES
from rerank_server.core.request import Ranking, RankRequest
from rerank_server.transport.http_json import json_route
from rerank_server.transport.screening import parse_json
from rerank_server.transport.service import Service

TEXT_FIELD = "text"
_OPTIONS = ("user_id", "query_id", "context", "time_ms", "features", "arm", "weights", "offset", "explain")


class _Body(msgspec.Struct):
    """Cohere's other keys say how to cut long texts, which each model here decides for itself."""

    query: str
    documents: Annotated[list[str | dict[str, Any]], msgspec.Meta(max_length=MAX_CANDIDATES)]
    top_n: Annotated[int, msgspec.Meta(ge=1)] | None = None
    model: str | None = None
    return_documents: bool | None = None
    rank_fields: Annotated[list[str], msgspec.Meta(max_length=100)] | None = None
    user_id: str | int | None = None
    query_id: str | None = None
    context: dict[str, str | float | int | bool | None] | None = None
    time_ms: Annotated[int, msgspec.Meta(ge=0, le=2**53)] | None = None
    timeout_ms: Annotated[float, msgspec.Meta(gt=0)] | None = None
    arm: str | None = None
    weights: dict[str, float] | None = None
    offset: Annotated[int, msgspec.Meta(ge=0, le=MAX_CANDIDATES)] | None = None
    explain: bool | None = None
    features: (
        Annotated[dict[str, list[str | float | int | bool | None]], msgspec.Meta(max_length=MAX_FEATURES)]
        | None
    ) = None


def rerank_routes(service: Service) -> list[Route]:
    return [json_route(service, f"/{version}/rerank", partial(_rerank, service)) for version in ("v1", "v2")]


def _rerank(service: Service, content: bytes) -> Any:
    arrived, body = time.monotonic(), parse_json(content, _Body)
    return service.answer("http", partial(_request, service, body, arrived), partial(_reply, body))


def _request(service: Service, body: _Body, arrived: float) -> RankRequest:
    documents = [{TEXT_FIELD: each} if isinstance(each, str) else each for each in body.documents]
    if body.rank_fields:
        if absent := [
            name for name in body.rank_fields if documents and not any(name in d for d in documents)
        ]:
            raise RerankError(f'rank_fields names "{absent[0][:100]}", which no document has.')
        documents = [each | {TEXT_FIELD: [each.get(name) for name in body.rank_fields]} for each in documents]
    # Clients must name a model, and many have one of Cohere's written in.
    is_coheres = (model := body.model or "").startswith("rerank-") and model not in service.versions
    model = model.rpartition("/")[2]  # a hub's OWNER/NAME is served as NAME
    options = {name: value for name in _OPTIONS if (value := getattr(body, name)) is not None}
    size = max(min(body.top_n or MAX_CANDIDATES, MAX_CANDIDATES) - (body.offset or 0), 1)
    request = build_request(body.query, documents, model="" if is_coheres else model, size=size, **options)
    return replace(request, deadline=arrived + (body.timeout_ms or math.inf) / 1000)


def _reply(body: _Body, ranking: Ranking) -> dict[str, Any]:
    page = slice(body.offset, body.top_n)
    # No more digits than float32 has: OpenSearch's connectors cast to Double, which a long decimal can fail.
    order, scores = ranking.order[page].tolist(), map(float, map(str, ranking.scores[page]))
    results: list[dict[str, Any]] = [
        {"index": index, "relevance_score": score} for index, score in zip(order, scores, strict=True)
    ]
    for result in results if body.return_documents else ():
        document = body.documents[result["index"]]
        result["document"] = {TEXT_FIELD: document} if isinstance(document, str) else document
    for key, explanation in (("parts", ranking.parts), ("explanation", ranking.explanation)):
        if explanation:
            for result, row in zip(results, explanation.contributions[order].tolist(), strict=True):
                result[key] = dict(zip(explanation.features, row, strict=True))
    meta: dict[str, Any] = {
        "arm": ranking.arm,
        "weights": dict(ranking.weights),
        "model": ranking.model,
        "model_version": ranking.model_version,
        "warnings": list(ranking.notes),
    }
    if ranking.explanation:
        meta["base"] = ranking.explanation.base
    return {"id": ranking.query_id, "results": results, "meta": meta}
