"""The plugin on one node of each major version, the older of which has the security plugin."""

import base64
import math
import threading
import time
from datetime import UTC, datetime

import grpc
import numpy as np
import pytest
from opensearchpy import TransportError

from rerank_server import Reranker
from rerank_server.api.v1 import rerank_pb2 as wire
from rerank_server.core.errors import FeatureMismatchError
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.wire import decode_request
from rerank_server.transport.grpc_server import serving
from rerank_trainer import LambdaMARTRanker
from tests.cluster.votes import (
    FEATURES,
    FIRST_STAGE,
    INDEX,
    N_DOCS,
    PARAMS,
    PIPELINE,
    SERVER,
    WINDOW,
    VotesServer,
    as_queries,
    assert_engine_page,
    expected_ids,
    films,
    hits,
    ids,
    logged,
    matrix,
    model_score,
    packed,
    pipeline,
    plain,
    put_pipeline,
    refusal,
    report,
    reranked,
    scripted,
    search,
    set_address,
    templates,
    votes_of,
    votes_servers,
)
from tests.waiting import eventually


@pytest.fixture(scope="module", params=["opensearch", "secured"], ids=["3.5", "2.19"])
def node(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def client(node):
    with films(node.url) as client:
        yield client


@pytest.fixture(scope="module")
def running_server(client):
    with votes_servers(client) as (server,):
        yield server


@pytest.fixture(autouse=True)
def server(running_server):
    running_server.requests, running_server.behaviour = [], None
    return running_server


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


def test_a_wrapped_query_and_one_that_reads_the_clock_are_features_too(client):
    wrapped = {"wrapper": {"query": base64.b64encode(b'{"match": {"title": "red"}}').decode()}}
    clock = {"bool": {"must_not": {"range": {"seen": {"gte": "now-1d"}}}}}
    named = {"wrapped": wrapped, "bare": {"match": {"title": "red"}}, "clock": clock}
    columns = matrix(logged(client, {"queries": as_queries(named)})).T
    np.testing.assert_array_equal(columns[0], columns[1])
    assert np.isfinite(columns[0]).any() and np.isfinite(columns[2]).all()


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


def test_a_model_ranks_only_on_the_major_version_that_it_learned_from(client):
    version = client.info()["version"]["number"]
    X = np.arange(200.0)[:, None]
    trained = LambdaMARTRanker(5).fit(X, X[:, 0] // 50, qid=np.arange(200) % 5).model_
    models = {}
    for trained_on in ("2.19.1", "3.0.0", None):
        models[str(trained_on)] = model = trained.with_features(
            FeatureSet.from_json({"bm25": {"first_stage": "score"}}, "test")
        )
        model.facts = {"opensearch_version": trained_on} if trained_on else {}
    same, other = sorted(["2.19.1", "3.0.0"], key=lambda name: name[0] != version[0])

    with Reranker(models) as reranker, serving(reranker) as address:
        set_address(client, "plugin_real", address)
        real = pipeline(server="plugin_real")
        for name in (same, "None"):
            reranked(client, search_pipeline=real, params=PARAMS | {"model": name})
        reason = assert_engine_page(
            client, "feature_mismatch", search_pipeline=real, params=PARAMS | {"model": other}
        )
        set_address(client, "plugin_real", None)

        assert f"trained on OpenSearch {other[0]}" in reason
        during_an_upgrade = logged(client)
        during_an_upgrade.model, during_an_upgrade.opensearch_majors[:] = same, [2, 3]
        with pytest.raises(FeatureMismatchError):
            reranker.rank(decode_request(during_an_upgrade))


def test_bm25_has_the_scale_of_its_major_version(client):
    client.index(index="plugin-scale", body={"title": "red"}, refresh=True)
    request = logged(client, {"queries": as_queries({"bm25": FIRST_STAGE})}, "plugin-scale")
    (major,), k1 = request.opensearch_majors, 1.2
    assert matrix(request)[0, 0] == pytest.approx(math.log(1 + 0.5 / 1.5) / {2: 1, 3: 1 + k1}[major])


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
        {"rescore": {"window_size": 50, "query": {"rescore_query": {"match": {"plot": "war"}}}}},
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


def test_a_default_pipeline_touches_only_the_searches_that_ask(client, server):
    collapse = {"collapse": {"field": "studio", "inner_hits": {"name": "rest"}}, "size": 3}
    engine, expected = plain(client, **collapse)["hits"], hits(reranked(client, **collapse))
    client.indices.put_settings(index=INDEX, body={"search.default_pipeline": PIPELINE})
    try:
        assert client.count(index=INDEX)["count"] == N_DOCS
        assert plain(client, **collapse)["hits"] == engine
        # Each group's inner hits are a search of their own, which runs the default pipeline too.
        assert hits(plain(client, ext={"grpc_rerank": PARAMS}, **collapse)) == expected
        assert len(server.requests) == 2
    finally:
        client.indices.put_settings(index=INDEX, body={"search.default_pipeline": None})


def test_a_failed_shard_is_reported_and_the_other_hits_are_reranked(client):
    one_shard_fails = scripted("100 / doc['votes'].value")
    response = reranked(client, query=one_shard_fails)
    assert response["_shards"]["failed"] == 1
    assert ids(response) == expected_ids(client, query=one_shard_fails)[:10]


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


def test_a_stopped_server_gives_the_engines_page_and_is_used_again_on_its_return(client, server, node):
    server.stop()
    try:
        for _ in range(3):
            assert_engine_page(client, "unavailable")
    finally:
        server.start()
    eventually(lambda: report(search(client))["reranked"])
    assert ids(reranked(client)) == expected_ids(client)[:10]
    assert "unavailable: cannot reach the rerank server" in node.log.read_text()


def test_a_slow_server_gives_the_engines_page_in_time(client, server):
    release = threading.Event()
    server.behaviour = lambda request, context: release.wait(30) and server.rank(request)
    start = time.monotonic()
    try:
        assert_engine_page(client, "deadline_exceeded", search_pipeline=pipeline(timeout_ms=100))
        assert time.monotonic() - start < 5
    finally:
        release.set()
    eventually(lambda: report(search(client))["reranked"])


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
        (grpc.StatusCode.RESOURCE_EXHAUSTED, "overloaded", "queue is full"),
        (grpc.StatusCode.UNAUTHENTICATED, "unauthenticated", f"[grpc_rerank.servers.{SERVER}.token]"),
        (grpc.StatusCode.INVALID_ARGUMENT, "bad_request", "the server's words"),
        (grpc.StatusCode.INTERNAL, "server_error", "INTERNAL"),
    ],
)
def test_a_refusal_gives_the_engines_page(client, server, status, code, detail):
    server.behaviour = lambda request, context: context.abort(status, "the server's words")
    assert detail in assert_engine_page(client, code)
    assert len(server.requests) == 1


def test_a_message_past_the_servers_limit_is_not_taken_for_overload(client):
    reason = assert_engine_page(client, "server_error", params=PARAMS | {"context": {"big": "x" * 2**22}})
    assert "too large" in reason


def test_took_includes_the_call(client, server):
    server.behaviour = lambda request, context: time.sleep(0.2) or server.rank(request)
    assert reranked(client)["took"] >= 200


def test_a_stored_pipeline_follows_its_servers_setting(client, server):
    other = VotesServer()
    try:
        set_address(client, SERVER, f"localhost:{other.port}")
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


@pytest.mark.parametrize(
    "address", ["localhost", "localhost:0", "localhost:70000", "http://localhost:1", "localhost:1,"]
)
def test_a_malformed_address_is_refused(client, address):
    assert "expected host:port" in refusal(set_address, client, "plugin_wrong", address)
