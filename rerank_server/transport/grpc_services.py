"""The calls of rerank.proto. Each takes its message as bytes, which are screened before they are parsed."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc

from rerank_server.api.v1 import rerank_pb2 as pb
from rerank_server.core.wire import decode_fallbacks, encode_ranking
from rerank_server.transport.failures import Failure
from rerank_server.transport.screening import parse_message, parse_request
from rerank_server.transport.service import Service

Reload = Callable[[], dict[str, str]]


def add_services(server: grpc.Server, service: Service, reload: Reload | None) -> list[str]:
    """Return the services' full names."""

    def rerank(content: bytes, context: grpc.ServicerContext) -> Any:
        deadline = time.monotonic() + context.time_remaining()
        return service.answer("grpc", partial(parse_request, content, deadline), encode_ranking)

    def send_events(content: bytes, _: object) -> pb.Receipt:
        return pb.Receipt(
            n_stored=service.store_events(parse_message(content, pb.SendEventsRequest).events_json)
        )

    def send_fallbacks(content: bytes, _: object) -> pb.Receipt:
        fallbacks = decode_fallbacks(message := parse_message(content, pb.SendFallbacksRequest))
        service.telemetry.fell_back(each.reason for each in fallbacks)
        with service.reranker() as reranker:
            return pb.Receipt(n_stored=reranker.add_fallbacks(fallbacks, message.n_lost))

    services: dict[str, dict[str, Callable[..., Any]]] = {
        "RerankService": {"Rerank": rerank},
        "EventService": {"SendEvents": send_events, "SendFallbacks": send_fallbacks},
    }
    if reload:
        services["AdminService"] = {"Reload": lambda *_: pb.ReloadResponse(model_versions=reload())}
    names = [pb.DESCRIPTOR.services_by_name[name].full_name for name in services]
    for name, calls in zip(names, services.values(), strict=True):
        server.add_registered_method_handlers(
            name, {key: _handler(service, call) for key, call in calls.items()}
        )
    return names


def _handler(service: Service, call: Callable[..., Any]) -> Any:
    def handle(content: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            reply = call(content, context)
        except Exception as error:
            reply = service.fail("grpc", error)
        if isinstance(reply, Failure):
            context.abort(reply.grpc_status, reply.message)
        return reply.SerializeToString()

    return grpc.unary_unary_rpc_method_handler(handle)
