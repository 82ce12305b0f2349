"""Films on a real three-shard index, and a small gRPC server whose model is one line."""

import base64
import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
from opensearchpy import OpenSearch, TransportError

from rerank_server.api.v1 import rerank_pb2 as wire

INDEX = "plugin-films"
PIPELINE = "plugin-rerank"
SERVER = "plugin_test"
WINDOW = 20
N_DOCS = 90
FIRST_STAGE = {"match": {"title": "red alien"}}
PARAMS = {"query": "red alien", "query_id": "q1", "time_ms": 1_700_000_000_000}
VOTES = {"path": "votes", "kind": "number"}
# What the security plugin hides from the searcher of each name.
_READER = {"index_patterns": [INDEX], "allowed_actions": ["read"]}
ROLES = {
    "guest": {"index_permissions": [_READER | {"fls": ["~plot", "~votes"], "masked_fields": ["studio"]}]},
    "tenant": {"index_permissions": [_READER | {"dls": '{"range": {"votes": {"lt": 45}}}'}]},
}


def scripted(source):
    return {"script_score": {"query": {"match_all": {}}, "script": {"source": source}}}


def templates(text):
    return {
        "match": {"match": {"title": text}},
        "all_terms": {"match": {"title": {"query": text, "operator": "and"}}},
        "phrase": {"match_phrase": {"title": {"query": text, "slop": 1}}},
        "cross": {"multi_match": {"query": text, "fields": ["title^2", "plot"], "type": "cross_fields"}},
        "fuzzy": {"match": {"plot": {"query": text, "fuzziness": 1}}},
        "nested": {"nested": {"path": "cast", "query": {"match": {"cast.name": text}}}},
        "popular": {"function_score": {"field_value_factor": {"field": "votes", "modifier": "log1p"}}},
        "range": {"range": {"votes": {"gte": 40}}},
        "unmapped": {"match": {"nowhere": text}},
    }


def as_queries(named):
    return [{"column": name, "template": template} for name, template in named.items()]


FEATURES = {"window": WINDOW, "queries": as_queries(templates("{{ query }}")), "fields": [VOTES]}


def pipeline(request=None, **response):
    return {
        "request_processors": [{"grpc_rerank": FEATURES if request is None else request}],
        "response_processors": [{"grpc_rerank": {"server": SERVER, "timeout_ms": 5000, **response}}],
    }


def packed(values, dtype="<f4"):
    return np.asarray(values, dtype).tobytes()


def matrix(request):
    return np.frombuffer(request.matrix, "<f4").reshape(len(request.ids), len(request.columns))


def model_score(votes):
    """Negative for most films, so that the offset has work to do."""
    return np.float32(votes / 7 - 10)


class VotesServer(grpc.ServerInterceptor):
    """Ranks by votes, unless `behaviour` is set. It keeps the requests. Several can share a port."""

    def __init__(self, port=0, worker=0):
        self.requests, self.behaviour, self.port, self.worker = [], None, port, worker
        self.awake = threading.Event()
        self.awake.set()
        self.start()

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def intercept_service(self, continuation, details):
        self.awake.wait()  # on the one thread that takes calls, so that nothing at all is answered
        return continuation(details)

    def start(self):
        self.grpc = grpc.server(ThreadPoolExecutor(8), interceptors=[self])
        # No serializer, so that a test can answer with any bytes.
        method = grpc.unary_unary_rpc_method_handler(self.answer, wire.RerankRequest.FromString)
        service = wire.DESCRIPTOR.services_by_name["RerankService"].full_name
        self.grpc.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service, {"Rerank": method})]
        )
        self.port = self.grpc.add_insecure_port(self.address)
        self.grpc.start()

    def stop(self):
        self.awake.set()
        self.grpc.stop(None).wait()

    def answer(self, request, context):
        self.requests.append(request)
        reply = (self.behaviour or self.rank)(request, context)
        return reply if isinstance(reply, bytes) else reply.SerializeToString()

    def rank(self, request, context=None):
        votes = np.frombuffer(request.fields[0].numbers, "<f8")
        order = np.argsort(-votes, kind="stable")
        reply = wire.RerankResponse(
            order=packed(order, "<i4"),
            scores=packed(model_score(votes)[order]),
            arm="a",
            model="votes",
            model_version="v7",
            worker=self.worker,
        )
        if request.explain:
            reply.explanation.features[:] = ["third", "absent"]
            reply.explanation.base = -10
            reply.explanation.values = packed([[each / 3, math.nan] for each in votes])
            reply.explanation.contributions = packed([[each / 7, 0] for each in votes])
        return reply


@contextmanager
def films(url, n_replicas=0):
    """Yield a client of a cluster that holds the index, and a pipeline whose server has no address yet."""
    client = OpenSearch(url, timeout=60, max_retries=0, pool_maxsize=8)
    properties = {
        "votes": {"type": "integer"},
        "studio": {"type": "keyword"},
        "cast": {"type": "nested"},
    }
    settings = {"number_of_shards": 3, "number_of_replicas": n_replicas}
    body = {"settings": settings, "mappings": {"properties": properties}}
    client.indices.create(index=INDEX, body=body, params={"wait_for_active_shards": "all"})
    rng = random.Random(0)

    def words(most):
        return " ".join(
            rng.choices(["red", "alien", "night", "ship", "aliens", "war"], k=rng.randint(1, most))
        )

    for segment in (range(N_DOCS // 2), range(N_DOCS // 2, N_DOCS)):
        lines = []
        for n in segment:
            film = {"title": words(6), "plot": words(12), "votes": votes_of(n), "studio": f"s{n % 30}"}
            lines += [{"index": {"_id": n}}, {**film, "cast": [{"name": words(2)}, {"name": words(2)}]}]
        assert not client.bulk(index=INDEX, body=lines, refresh=True)["errors"]
    with votes_servers(client):
        put_pipeline(client, PIPELINE, pipeline())
    yield client
    client.transport.perform_request("DELETE", "/_search/pipeline/plugin-*")
    client.indices.delete(index="plugin-*")
    client.close()


def votes_of(doc_id):
    return int(doc_id) * 37 % N_DOCS


def set_address(client, name, address, **others):
    settings = {f"grpc_rerank.servers.{name}.{key}": value for key, value in others.items()}
    settings[f"grpc_rerank.servers.{name}.address"] = address
    client.cluster.put_settings(body={"persistent": settings})


def stats(client, nodes=""):
    """Return each node's statistics by its name."""
    reply = client.transport.perform_request("GET", f"/_plugins/_grpc_rerank/stats{nodes}")
    return {node["name"]: node for node in reply["nodes"].values()}


def put_pipeline(client, name, body):
    client.transport.perform_request("PUT", f"/_search/pipeline/{name}", body=body)


@contextmanager
def votes_servers(client, count=1, **settings):
    """Yield servers that the pipeline calls."""
    servers = [VotesServer() for _ in range(count)]
    set_address(client, SERVER, ", ".join(server.address for server in servers), **settings)
    try:
        yield servers
    finally:
        set_address(client, SERVER, None, **dict.fromkeys(settings))
        for server in servers:
            server.stop()


def plain(client, url=None, index=INDEX, **body):
    return client.search(index=index, body={"query": FIRST_STAGE, **body}, params=dict(url or {}))


def search(client, url=None, params=PARAMS, search_pipeline=PIPELINE, **body):
    return plain(client, url, ext={"grpc_rerank": params}, search_pipeline=search_pipeline, **body)


def reranked(client, **options):
    response = search(client, **options)
    assert report(response)["reranked"] is True, report(response)
    return response


def logged(client, features=None, index=INDEX, params=PARAMS, **body):
    body = {"query": FIRST_STAGE, "ext": {"grpc_rerank": params}, **body}
    response = client.search(index=index, body={**body, "search_pipeline": pipeline(features, log=True)})
    assert hits(response) == []
    return wire.RerankRequest.FromString(base64.b64decode(report(response)["request"]))


def report(response):
    return response["ext"]["grpc_rerank"]


def hits(response):
    return response["hits"]["hits"]


def ids(response):
    return [hit["_id"] for hit in hits(response)]


def expected_ids(client, window=WINDOW, **body):
    engine = ids(plain(client, size=N_DOCS, **body))
    return sorted(engine[:window], key=votes_of, reverse=True) + engine[window:]


def refusal(call, *args, **options):
    with pytest.raises(TransportError) as caught:
        call(*args, **options)
    assert caught.value.status_code == 400
    return str(caught.value.info)


def assert_engine_page(client, code, **options):
    page = {"from": 3, "size": 5, "_source": False}
    response = search(client, **page, **options)
    assert response["hits"] == plain(client, **page)["hits"]
    assert response["_shards"]["failed"] == 0
    assert report(response) == {"reranked": False, "query_id": "q1", "reason": report(response)["reason"]}
    assert report(response)["reason"].startswith(f"{code}: ")
    assert "127.0.0.1" not in report(response)["reason"]
    return report(response)["reason"]
