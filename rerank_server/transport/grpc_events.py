"""Feedback over gRPC."""

import grpc

from rerank_server.transport.service import Service


def add_event_service(service: Service, server: grpc.Server) -> list[str]:
    """Return the names of the services added."""
    return []
