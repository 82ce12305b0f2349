"""Feedback over HTTP."""

from starlette.routing import Route

from rerank_server.core.events import read_events
from rerank_server.transport.http_json import json_route, parse_json
from rerank_server.transport.service import Service


def event_routes(service: Service) -> list[Route]:
    def store(body: bytes) -> dict[str, int]:
        events = read_events(parse_json(body, object))
        with service.reranker() as reranker:
            return {"n_stored": reranker.add_events(events)}

    return [json_route(service, "/v1/events", store)]
