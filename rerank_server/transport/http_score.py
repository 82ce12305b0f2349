"""Scores in the documents' own order, as OpenSearch's stock `ml_inference` processor hands them out."""

from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np
from starlette.routing import Route

from rerank_server.core.documents import build_request
from rerank_server.core.limits import MAX_CANDIDATES
from rerank_server.core.request import Ranking
from rerank_server.transport.http_json import json_route
from rerank_server.transport.screening import parse_json
from rerank_server.transport.service import Service

SCORE_PATH = "/v1/score"


class _Params(msgspec.Struct):
    query: str
    user_id: str | int = ""
    query_id: str = ""
    context: dict[str, str | float | int | bool | None] = {}
    size: int = 10


class _Body(msgspec.Struct):
    params: _Params
    documents: Annotated[list[dict[str, Any]], msgspec.Meta(max_length=MAX_CANDIDATES)]


def score_route(service: Service) -> Route:
    def score(content: bytes) -> Any:
        body = parse_json(content, _Body)
        request = partial(build_request, documents=body.documents, **msgspec.structs.asdict(body.params))
        return service.answer("http", request, _reply)

    return json_route(service, SCORE_PATH, score)


def _reply(ranking: Ranking) -> dict[str, Any]:
    """The scores fall strictly, since the engine sorts by them alone, and are never negative."""
    scores = np.empty(len(ranking.order))
    scores[ranking.order] = np.arange(len(scores), 0, -1)
    return {"scores": scores.tolist(), "query_id": ranking.query_id, "arm": ranking.arm}
