"""Feedback over HTTP."""

from starlette.routing import Route

from rerank_server.transport.service import Service


def event_routes(service: Service) -> list[Route]:
    return []
