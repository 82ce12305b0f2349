"""The plugin on a real three-shard index, against a small gRPC server whose model is one line."""

import base64
import math
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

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


class VotesServer:
    """Ranks by votes, unless `behaviour` is set. It keeps the requests."""

    def __init__(self):
        self.requests, self.behaviour, self.port = [], None, 0
        self.start()

    def start(self):
        self.grpc = grpc.server(ThreadPoolExecutor(8))
        # No serializer, so that a test can answer with any bytes.
        method = grpc.unary_unary_rpc_method_handler(self.answer, wire.RerankRequest.FromString)
        service = wire.DESCRIPTOR.services_by_name["RerankService"].full_name
        self.grpc.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service, {"Rerank": method})]
        )
        self.port = self.grpc.add_insecure_port(f"127.0.0.1:{self.port}")
        self.grpc.start()

    def stop(self):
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
        )
        if request.explain:
            reply.explanation.features[:] = ["third", "absent"]
            reply.explanation.base = -10
            reply.explanation.values = packed([[each / 3, math.nan] for each in votes])
            reply.explanation.contributions = packed([[each / 7, 0] for each in votes])
        return reply


@pytest.fixture(scope="module")
def client(opensearch):
    client = OpenSearch(opensearch.url, timeout=60, max_retries=0)
    properties = {
        "votes": {"type": "integer"},
        "studio": {"type": "keyword"},
        "cast": {"type": "nested"},
    }
    settings = {"number_of_shards": 3, "number_of_replicas": 0}
    client.indices.create(index=INDEX, body={"settings": settings, "mappings": {"properties": properties}})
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
    yield client
    client.indices.delete(index="plugin-*")
    client.close()


def votes_of(doc_id):
    return int(doc_id) * 37 % N_DOCS


def set_address(client, name, address):
    client.cluster.put_settings(body={"persistent": {f"grpc_rerank.servers.{name}.address": address}})


def put_pipeline(client, name, body):
    client.transport.perform_request("PUT", f"/_search/pipeline/{name}", body=body)


@pytest.fixture(scope="module")
def running_server(client):
    server = VotesServer()
    set_address(client, SERVER, f"127.0.0.1:{server.port}")
    put_pipeline(client, PIPELINE, pipeline())
    yield server
    client.transport.perform_request("DELETE", "/_search/pipeline/plugin-*")
    set_address(client, SERVER, None)
    server.stop()


@pytest.fixture(autouse=True)
def server(running_server):
    running_server.requests, running_server.behaviour = [], None
    return running_server


def plain(client, url=None, **body):
    return client.search(index=INDEX, body={"query": FIRST_STAGE, **body}, params=dict(url or {}))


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


# Reranking and paging


def test_the_window_takes_the_servers_order_and_lifted_scores(client):
    engine = hits(plain(client, size=WINDOW))
    response = reranked(client)

    offset = np.float32(engine[-1]["_score"]) - min(model_score(votes_of(hit["_id"])) for hit in engine)
    assert ids(response) == expected_ids(client)[:10] != ids(plain(client))
    assert [np.float32(hit["_score"]) for hit in hits(response)] == [
        model_score(votes_of(doc_id)) + offset for doc_id in ids(response)
    ]
    assert response["hits"]["max_score"] == hits(response)[0]["_score"]
    assert report(response) == {
        "reranked": True,
        "query_id": "q1",
        "arm": "a",
        "model": "votes",
        "model_version": "v7",
        "score_offset": pytest.approx(offset),
    }


@pytest.mark.parametrize("size", [1, 7, WINDOW, 30, 200])
def test_pages_of_any_size_join_into_one_list(client, size):
    expected = expected_ids(client)
    assert len(expected) > 2 * WINDOW
    joined = []
    for start in range(0, len(expected) + size, size):
        response = search(client, size=size, **{"from": start})
        assert report(response)["reranked"] is (start < WINDOW)
        joined += hits(response)

    scores = [hit["_score"] for hit in joined]
    assert [hit["_id"] for hit in joined] == expected
    assert scores == sorted(scores, reverse=True)
    assert joined[WINDOW:] == hits(plain(client, size=N_DOCS))[WINDOW:]


def test_a_window_that_is_not_full_lifts_scores_to_zero(client):
    response = reranked(client, query={"ids": {"values": ["0", "1", "2"]}})
    assert ids(response) == ["2", "1", "0"]
    assert hits(response)[-1]["_score"] == 0
    assert ids(reranked(client, query={"ids": {"values": ["0"]}}, **{"from": 5})) == []


def test_an_empty_hit_list_works(client):
    nothing = {"match": {"title": "zebra"}}
    assert reranked(client, query=nothing)["hits"] == plain(client, query=nothing)["hits"]
    assert list(logged(client, query=nothing).ids) == []


def test_the_ext_reaches_the_server(client, server):
    context = {"device": "mobile", "age": 41, "ratio": 0.5, "member": True, "unknown": None}
    before_ms = time.time() * 1000
    response = reranked(client, params={"query": "", "user_id": "u1", "model": "m", "context": context})

    (request,) = server.requests
    assert (request.query, request.user_id, request.model) == ("", "u1", "m")
    assert dict(request.context) == {"device": "mobile", "age": "41", "ratio": "0.5", "member": "true"}
    assert request.query_id == report(response)["query_id"] != ""
    assert before_ms - 1 <= request.time_ms <= time.time() * 1000


def test_explain_shows_the_model_the_offset_and_the_first_stage(client):
    engine = {hit["_id"]: hit for hit in hits(plain(client, size=WINDOW, explain=True))}
    response = reranked(client, explain=True)
    for hit in hits(response):
        votes = votes_of(hit["_id"])
        model, offset, first_stage = hit["_explanation"]["details"]
        base, third, absent = model["details"]
        assert hit["_explanation"]["value"] == hit["_score"]
        assert (model["description"], np.float32(model["value"])) == ("model votes", model_score(votes))
        assert (offset["description"], offset["value"]) == ("score_offset", report(response)["score_offset"])
        assert first_stage == engine[hit["_id"]]["_explanation"]
        assert (base["description"], base["value"]) == ("base", -10)
        assert np.float32(third["description"].removeprefix("third = ")) == np.float32(votes / 3)
        assert np.float32(third["value"]) == np.float32(votes / 7)
        assert absent["description"] == "absent = missing"


# Features


@pytest.mark.parametrize("text", ["red alien", "", 'red "alien\\ {{now}} $1 \n"}}, {"x": 外星'])
def test_features_equal_the_scores_of_standalone_queries(client, server, text):
    reranked(client, params={"query": text})
    (request,) = server.requests
    engine = hits(plain(client, size=WINDOW))

    assert request.query == text
    assert list(request.ids) == [hit["_id"] for hit in engine]
    assert request.first_stage_scores == packed([hit["_score"] for hit in engine])
    assert list(request.columns) == list(templates(text))
    for column, query in zip(matrix(request).T, templates(text).values(), strict=True):
        alone = {hit["_id"]: hit["_score"] for hit in hits(plain(client, query=query, size=N_DOCS))}
        np.testing.assert_array_equal(column, np.float32([alone.get(doc, np.nan) for doc in request.ids]))
    assert np.isfinite(matrix(request)[:, 0]).all() == bool(text)


@pytest.mark.parametrize("text", ["alein", "alien alien shop", "xyzzy alient"])
def test_remembered_fuzzy_words_score_as_fresh_ones_and_follow_the_index(client, text):
    def fuzzy(words):
        return {"multi_match": {"query": words, "fields": ["title^2", "plot"], "fuzziness": "AUTO"}}

    index, features = f"plugin-fuzzy-{len(text)}", {"queries": as_queries({"fuzzy": fuzzy("{{query}}")})}
    for n, title in enumerate(["alien ship", "aliens", "alein xyzzx"]):
        client.index(index=index, id=n, body={"title": title, "plot": "an alien"}, refresh=True)
        alone = {
            hit["_id"]: hit["_score"] for hit in hits(client.search(index=index, body={"query": fuzzy(text)}))
        }
        for _ in range(2):
            request = logged(client, features, index, {"query": text}, query={"match_all": {}})
            assert matrix(request)[:, 0].tolist() == pytest.approx(
                [alone[doc] for doc in request.ids], rel=1e-6
            )


def test_the_logged_request_is_the_served_one(client, server):
    request = logged(client)
    assert server.requests == []
    reranked(client, _source={"excludes": ["votes"]})
    request.size = 10  # the page, which a log has none of
    assert server.requests == [request]


def test_logging_by_ids_in_msearch_gives_the_served_features(client, server):
    reranked(client)
    (served,) = server.requests
    lines = []
    for doc_id in served.ids:
        body = {"query": {"ids": {"values": [doc_id, "unknown"]}}, "ext": {"grpc_rerank": PARAMS}}
        lines += [{}, {**body, "search_pipeline": pipeline({**FEATURES, "window": 10_000}, log=True)}]

    responses = client.msearch(index=INDEX, body=lines, filter_path="responses.ext")["responses"]
    requests = [
        wire.RerankRequest.FromString(base64.b64decode(report(each)["request"])) for each in responses
    ]
    assert b"".join(request.matrix for request in requests) == served.matrix


def test_a_feature_is_missing_when_the_search_lacks_its_value(client):
    features = {
        "queries": as_queries(
            {
                "context": {"bool": {"must_not": {"term": {"studio": "{{context.studio}}"}}}},
                "user": {"term": {"studio": "s{{user_id}}"}},
                "now": {"range": {"votes": {"gte": "{{now}}"}}},
            }
        )
    }

    def matches(**params):
        request = logged(client, features, params={"query": "", **params}, query={"ids": {"values": ["1"]}})
        return np.isfinite(matrix(request))[0].tolist()

    assert matches(time_ms=38) == [False, False, False]
    assert matches(time_ms=37, user_id="1", context={"studio": "s2"}) == [True, True, True]


def test_fields_are_read_from_the_source_by_path_and_kind(client):
    properties = {
        "genres": {"type": "text", "fields": {"keyword": {"type": "keyword"}}},
        "kinds": {"type": "alias", "path": "genres.keyword"},
        "day": {"type": "date", "format": "dd/MM/yyyy||epoch_second", "ignore_malformed": True},
        "when": {"type": "alias", "path": "day"},
        "instant": {"type": "date_nanos"},
        "adult": {"type": "boolean"},
        "parts": {"type": "nested"},
        "attributes": {"type": "flat_object"},
    }
    client.indices.create(
        index="plugin-fields", body={"mappings": {"dynamic": False, "properties": properties}}
    )
    document = {
        "genres": ["Sci-Fi", None, ["Horror", "外星"]],
        "day": ["02/01/1970", 60, "never"],
        "instant": "1970-01-01T00:00:01.234567891Z",
        "adult": "true",
        "parts": [{"price": 32.82}, {"price": [9, "3.5", "3d", True, {"x": 1}]}, {}],
        "maker": {"name": "inside", "home.town": "Graz"},
        "maker.name": "dotted",
        "attributes": {"colour": "red"},
        "loose": ["2020-05-17T00:00:00+02:00", 1234, "soon"],
    }
    client.index(index="plugin-fields", id="full", body=document)
    client.index(index="plugin-fields", id="bare", body={"maker": None}, refresh=True)
    expected = {
        ("genres.keyword", "text"): ["Sci-Fi", "Horror", "外星"],
        ("kinds", "text"): ["Sci-Fi", "Horror", "外星"],
        ("when", "date"): [86_400_000, 60_000],
        ("instant", "date"): [1234],
        ("adult", "number"): [1],
        ("parts.price", "number"): [32.82, 9, 3.5, 1],
        ("parts.price", "text"): ["32.82", "9", "3.5", "3d", "true"],
        ("maker.name", "text"): ["inside", "dotted"],
        ("maker.home.town", "text"): ["Graz"],
        ("maker", "text"): [],
        ("attributes.colour", "text"): ["red"],
        ("loose", "date"): [datetime(2020, 5, 16, 22, tzinfo=UTC).timestamp() * 1000, 1234],
    }
    features = {"fields": [{"path": path, "kind": kind} for path, kind in expected]}

    request = logged(client, features, index="plugin-fields", query={"match_all": {}})
    assert list(request.ids) == ["full", "bare"]
    for field, ((path, kind), values) in zip(request.fields, expected.items(), strict=True):
        assert (field.path, wire.Field.Kind.Name(field.kind)) == (path, f"KIND_{kind.upper()}")
        assert list(field.texts) + np.frombuffer(field.numbers, "<f8").tolist() == values, path
        assert field.counts == packed([len(values), 0], "<i4")


@pytest.mark.parametrize(
    ("template", "detail"),
    [
        (scripted("100 / (doc['votes'].value % 5)"), "by zero"),
        ({"term": {"votes": "{{query}}"}}, "red alien"),
        ({"match": {"title": {"query": "x", "operator": "{{query}}"}}}, "RED ALIEN"),
        ({"terms": {"studio": {"index": INDEX, "id": "{{query}}", "path": "studio"}}}, "terms lookup"),
    ],
    ids=["scoring", "creating", "parsing", "lookup"],
)
def test_a_failing_feature_drops_no_hit_and_is_an_error_when_logging(client, server, template, detail):
    features = {**FEATURES, "queries": FEATURES["queries"] + as_queries({"broken@1": template})}
    reason = assert_engine_page(client, "feature_error", search_pipeline=pipeline(features))
    assert "[broken@1]" in reason
    assert detail in reason
    assert server.requests == []
    assert "[broken@1]" in refusal(logged, client, features)


def test_logging_refuses_a_skipped_search_and_a_partial_result(client):
    assert "sorted: " in refusal(logged, client, sort=["votes"])
    one_shard_fails = scripted("100 / doc['votes'].value")
    assert plain(client, query=one_shard_fails)["_shards"]["failed"] == 1
    with pytest.raises(TransportError, match="partial result"):
        logged(client, query=one_shard_fails)


# The rest of a search


@pytest.mark.parametrize(
    "body",
    [
        {"_source": False},
        {"_source": ["title"]},
        {"_source": {"excludes": ["votes"]}},
        {"_source": False, "fields": ["*"], "docvalue_fields": ["votes"]},
        {"stored_fields": [], "version": True, "seq_no_primary_term": True},
        {"script_fields": {"double": {"script": "doc['votes'].value * 2"}}},
        {"highlight": {"fields": {"title": {}, "plot": {}}}},
        {"sort": ["_score"], "track_total_hits": 5},
        {"post_filter": {"range": {"votes": {"gte": 10, "_name": "named"}}}},
        {
            "aggs": {
                "by": {"terms": {"field": "studio"}, "aggs": {"top": {"top_hits": {"fields": ["votes"]}}}}
            }
        },
        {"suggest": {"spelling": {"text": "alein", "term": {"field": "title"}}}},
        {"collapse": {"field": "studio", "inner_hits": {"name": "rest", "fields": ["votes"]}}},
        {"query": {"nested": {"path": "cast", "query": {"match": {"cast.name": "red"}}, "inner_hits": {}}}},
    ],
    ids=lambda body: "+".join(body),
)
def test_only_the_order_and_the_scores_differ_from_a_plain_search(client, body):
    engine, response = plain(client, size=WINDOW, **body), reranked(client, size=8, **body)
    by_votes = sorted(hits(engine), key=lambda hit: -votes_of(hit["_id"]))

    assert [{**hit, "_score": 0} for hit in hits(response)] == [{**hit, "_score": 0} for hit in by_votes[:8]]
    assert response["hits"]["total"] == engine["hits"]["total"]
    for key in engine.keys() - {"took", "hits"}:
        assert response[key] == engine[key]


def test_the_profile_is_kept(client):
    assert len(reranked(client, profile=True)["profile"]["shards"]) == 3


def test_a_point_in_time_pages_and_keeps_its_id(client):
    pit_id = client.create_pit(index=INDEX, params={"keep_alive": "1m"})["pit_id"]
    body = {"query": FIRST_STAGE, "pit": {"id": pit_id}, "from": 15, "ext": {"grpc_rerank": PARAMS}}
    response = client.search(body={**body, "search_pipeline": PIPELINE})
    client.delete_pit(body={"pit_id": [pit_id]})
    assert (response["pit_id"], ids(response)) == (pit_id, expected_ids(client)[15:25])


def test_msearch_reranks_only_the_searches_that_ask(client):
    body = {"query": FIRST_STAGE, "search_pipeline": PIPELINE}
    lines = [{}, {**body, "ext": {"grpc_rerank": PARAMS}}, {}, body] * 10
    responses = client.msearch(index=INDEX, body=lines)["responses"]
    assert [ids(each) for each in responses] == [expected_ids(client)[:10], ids(plain(client))] * 10
    assert ["ext" in each for each in responses] == [True, False] * 10


def test_the_ext_without_a_pipeline_changes_nothing(client):
    assert plain(client, ext={"grpc_rerank": PARAMS})["hits"] == plain(client)["hits"]


@pytest.mark.parametrize(
    ("code", "url", "body"),
    [
        ("sorted", {}, {"sort": ["votes"]}),
        ("sorted", {}, {"sort": ["_score", "votes"]}),
        ("sorted", {}, {"sort": [{"_score": "asc"}]}),
        ("search_after", {}, {"sort": ["votes"], "search_after": [30]}),
        ("scroll", {"scroll": "10s"}, {}),
        ("size_zero", {"size": 0}, {}),
        ("beyond_window", {"from": WINDOW}, {}),
        ("dfs", {"search_type": "dfs_query_then_fetch"}, {}),
        ("no_ids", {}, {"stored_fields": "_none_"}),
    ],
)
def test_some_searches_pass_through_with_a_reason(client, server, code, url, body):
    response, engine = search(client, url, **body), plain(client, url, **body)
    assert response["hits"] == engine["hits"]
    assert response.keys() == engine.keys() | {"ext"}
    assert report(response)["reranked"] is False
    assert report(response)["reason"].startswith(f"{code}: ")
    assert server.requests == []


# Faults


def test_a_stopped_server_gives_the_engines_page_and_is_used_again_on_its_return(client, server, opensearch):
    server.stop()
    try:
        for _ in range(3):
            assert_engine_page(client, "unavailable")
    finally:
        server.start()
    time.sleep(0.2)  # the plugin dials ten times a second at most
    assert ids(reranked(client)) == expected_ids(client)[:10]
    assert "unavailable: cannot reach the rerank server" in opensearch.log.read_text()


def test_a_slow_server_gives_the_engines_page_in_time(client, server):
    release = threading.Event()
    server.behaviour = lambda request, context: release.wait(30) and server.rank(request)
    start = time.monotonic()
    try:
        assert_engine_page(client, "deadline_exceeded", search_pipeline=pipeline(timeout_ms=100))
        assert time.monotonic() - start < 5
    finally:
        release.set()
    reranked(client)


@pytest.mark.parametrize(
    "reply",
    [
        b"\xff\xff\xff",
        wire.RerankResponse(),
        wire.RerankResponse(order=packed([0] * WINDOW, "<i4"), scores=packed([1] * WINDOW)),
        wire.RerankResponse(order=packed(range(WINDOW), "<i4"), scores=packed([math.nan] * WINDOW)),
    ],
    ids=["garbage", "empty", "repeats", "nan"],
)
def test_a_bad_reply_gives_the_engines_page(client, server, reply):
    server.behaviour = lambda request, context: reply
    assert_engine_page(client, "bad_reply")


@pytest.mark.parametrize(
    ("status", "code", "detail"),
    [
        (grpc.StatusCode.FAILED_PRECONDITION, "feature_mismatch", "the server's words"),
        (grpc.StatusCode.NOT_FOUND, "unknown_model", "the server's words"),
        (grpc.StatusCode.INTERNAL, "server_error", "INTERNAL"),
    ],
)
def test_a_refusal_gives_the_engines_page(client, server, status, code, detail):
    server.behaviour = lambda request, context: context.abort(status, "the server's words")
    assert detail in assert_engine_page(client, code)


def test_a_stored_pipeline_follows_its_servers_setting(client, server):
    other = VotesServer()
    try:
        set_address(client, SERVER, f"127.0.0.1:{other.port}")
        reranked(client)
        assert (len(other.requests), len(server.requests)) == (1, 0)
        set_address(client, SERVER, None)
        assert_engine_page(client, "unavailable")
    finally:
        set_address(client, SERVER, f"127.0.0.1:{server.port}")
        other.stop()


# Bad input


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({}, "needs [query]"),
        ({"query": "x", "user": "u"}, "has no key [user]"),
        ({"query": ["x"]}, "query must be a string"),
        ({"query": "x", "context": {"a": {}}}, "context.a must be"),
        ({"query": "x", "time_ms": "now"}, "time_ms must be"),
        ("x", "must be an object"),
    ],
)
def test_a_wrong_ext_is_refused(client, params, message):
    assert message in refusal(search, client, params=params)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (pipeline({"window": 0}), "[window] is 0"),
        (pipeline({"window": 1001}), "expected 1 to 1000"),
        (pipeline({"window": 10_001}, log=True), "expected 1 to 10000"),
        (pipeline({"ignore_failure": True}), "remove [ignore_failure]"),
        (pipeline(ignore_failure=True), "remove [ignore_failure]"),
        (pipeline(timeout_ms=0), "[timeout_ms] is 0"),
        (pipeline(server="elsewhere"), "no server is named [elsewhere]"),
        (pipeline(address="x"), "[address]"),
        (pipeline({"queries": as_queries({"c": {"match": {"title": "{{qeury}}"}}})}), "unknown placeholder"),
        (pipeline({"queries": as_queries({"c": {"mtach": {"title": "{{query}}"}}})}), "column [c]"),
        (pipeline({"queries": 2 * as_queries({"c": {"match_all": {}}})}), "defined twice"),
        (pipeline({"queries": ["c"]}), "each entry of [queries]"),
        (pipeline({"fields": [{"path": "votes", "kind": "int"}]}), "number, date, text"),
        ({"response_processors": pipeline()["response_processors"]}, "needs its own request processor"),
    ],
)
def test_a_wrong_pipeline_is_refused(client, body, message):
    assert message in refusal(put_pipeline, client, "plugin-wrong", body)


def test_the_request_processor_alone_fails_the_search_instead_of_leaking_the_window(client):
    put_pipeline(client, "plugin-half", {"request_processors": pipeline()["request_processors"]})
    assert "request processor alone" in refusal(search, client, search_pipeline="plugin-half")
    assert plain(client, search_pipeline="plugin-half")["hits"] == plain(client)["hits"]


def test_an_inline_pipeline_cannot_name_an_address(client, server):
    inline = pipeline(server=f"127.0.0.1:{server.port}")
    assert "no server is named" in refusal(search, client, search_pipeline=inline)
    assert server.requests == []


@pytest.mark.parametrize("address", ["localhost", "localhost:0", "localhost:70000", "http://localhost:1"])
def test_a_malformed_address_is_refused(client, address):
    assert "expected host:port" in refusal(set_address, client, "plugin_wrong", address)
