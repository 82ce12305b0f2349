"""Feedback over gRPC."""

from collections.abc import Callable

import grpc

from rerank_server.api.v1 import rerank_pb2 as pb
from rerank_server.api.v1 import rerank_pb2_grpc
from rerank_server.core.wire import decode_events, decode_fallbacks
from rerank_server.reranker import Reranker
from rerank_server.transport.service import Service


class _Servicer(rerank_pb2_grpc.EventServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    def SendEvents(self, request: pb.SendEventsRequest, context: grpc.ServicerContext) -> pb.Receipt:
        return self._receipt(lambda reranker: reranker.add_events(decode_events(request)), context)

    def SendFallbacks(self, request: pb.SendFallbacksRequest, context: grpc.ServicerContext) -> pb.Receipt:
        return self._receipt(
            lambda reranker: reranker.add_fallbacks(decode_fallbacks(request), request.n_lost), context
        )

    def _receipt(self, store: Callable[[Reranker], int], context: grpc.ServicerContext) -> pb.Receipt:
        try:
            with self._service.reranker() as reranker:
                return pb.Receipt(n_stored=store(reranker))
        except Exception as error:
            failure = self._service.fail("grpc", error)
        context.abort(failure.grpc_status, failure.message)


def add_event_service(service: Service, server: grpc.Server) -> list[str]:
    """Return the names of the services added."""
    rerank_pb2_grpc.add_EventServiceServicer_to_server(_Servicer(service), server)
    return [pb.DESCRIPTOR.services_by_name["EventService"].full_name]
