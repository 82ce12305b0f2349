"""TLS and the token against the real server, and what a restricted searcher can learn through the plugin."""

import base64
import json
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from opensearchpy import AuthorizationException, OpenSearch

from rerank_server import Reranker
from rerank_server.api.v1 import rerank_pb2 as wire
from rerank_server.transport.grpc_server import serving
from tests.cluster import nodes
from tests.cluster.votes import (
    INDEX,
    N_DOCS,
    SERVER,
    VOTES,
    WINDOW,
    as_queries,
    assert_engine_page,
    expected_ids,
    films,
    hits,
    ids,
    logged,
    matrix,
    packed,
    pipeline,
    plain,
    put_pipeline,
    refusal,
    reranked,
    scripted,
    search,
    set_address,
    stats,
    votes_of,
    votes_servers,
)

NAMES = list(nodes.secrets())


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    folder, (cert, key) = tmp_path_factory.mktemp("tls"), nodes.identity("127.0.0.1")
    files = {"cert": cert, "key": key, "client_ca": nodes.AUTHORITY.cert_pem.bytes()}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return {name: folder / name for name in files}


@pytest.fixture(scope="module")
def old(secured):
    with films(secured.url) as client:
        yield client


@pytest.fixture(scope="module")
def new(pair):
    with films(pair[0].url) as client:
        yield client


@pytest.fixture(params=["new", "old"], ids=["3.5", "2.19"])
def client(request):
    return request.getfixturevalue(request.param)


@contextmanager
def real_server(client, names, host="127.0.0.1", **settings):
    with serving(Reranker({}), **settings) as address:
        for name in names:
            set_address(client, name, address.replace("127.0.0.1", host))
        try:
            yield
        finally:
            for name in names:
                set_address(client, name, None)


def through(name):
    return {"search_pipeline": pipeline(server=name, timeout_ms=20_000)}


# The connection


def test_only_the_right_token_and_certificates_get_through_and_none_is_ever_shown(client, tls, pair, secured):
    with real_server(client, [*NAMES, "bare"], token=nodes.TOKEN, tls=tls):
        reranked(client, **through("whole"))
        shown = [
            *(assert_engine_page(client, "unauthenticated", **through(name)) for name in NAMES[1:3]),
            *(assert_engine_page(client, "unavailable", **through(name)) for name in [*NAMES[3:], "bare"]),
        ]
        assert "TLS" in shown[3] and "keystore" in shown[4]
        for path in ("/_cluster/settings?include_defaults", "/_nodes", "/_plugins/_grpc_rerank/stats"):
            shown.append(json.dumps(client.transport.perform_request("GET", path)))
    logs = [node.log.read_text() for node in (*pair, secured)]
    assert all("[grpc_rerank.servers.broken_key.tls_key] must hold" in log for log in logs)
    assert not any(secret in text for text in shown + logs for secret in (nodes.TOKEN, "PRIVATE KEY"))


def test_tls_needs_no_client_certificate_and_checks_the_servers_name(new, tls):
    one_way = {name: tls[name] for name in ("cert", "key")}
    with real_server(new, ["no_cert"], token=nodes.TOKEN, tls=one_way):
        reranked(new, **through("no_cert"))
    with real_server(new, ["no_cert"], host="localhost", token=nodes.TOKEN, tls=one_way):
        assert "TLS" in assert_engine_page(new, "unavailable", **through("no_cert"))


def test_tls_never_gives_way_to_plain_text(client):
    with votes_servers(client, tls=True) as (server,):
        assert_engine_page(client, "unavailable")
        for name in ("whole", "broken_key"):
            set_address(client, name, server.address, tls=False)
            assert_engine_page(client, "unavailable", **through(name))
            set_address(client, name, None, tls=None)
        assert server.requests == []


def test_a_token_cannot_be_a_cluster_setting(new):
    assert nodes.TOKEN not in refusal(set_address, new, "whole", None, token=nodes.TOKEN)


def test_a_reload_takes_a_new_token_and_a_bad_keystore_changes_nothing(new, pair, keystore, tls, tmp_path):
    def reload(source):
        shutil.copyfile(source, pair[0].home / "config" / keystore.name)
        reply = new.transport.perform_request("POST", "/_nodes/first/reload_secure_settings")
        return json.dumps(reply)

    rotated = nodes.secrets() | {"rotated": {"token": b"a-new-token-for-plain-text"}}
    del rotated["broken_key"]
    with real_server(new, ["rotated"], token="a-new-token-for-plain-text"):
        assert_engine_page(new, "unauthenticated", **through("rotated"))
        assert "reload_exception" not in reload(nodes.write_keystore(tmp_path, rotated))
        reranked(new, **through("rotated"))
        refused = reload(keystore)
        assert "broken_key.tls_key] must hold" in refused and nodes.TOKEN not in refused
        reranked(new, **through("rotated"))


# Field-level and document-level security


HIDDEN = {
    "window": WINDOW,
    "queries": as_queries(
        {
            "title": {"match": {"title": "{{query}}"}},
            "match": {"match": {"plot": "{{query}}"}},
            "fuzzy": {"match": {"plot": {"query": "{{query}}", "fuzziness": 1}}},
            "exists": {"exists": {"field": "plot"}},
            "range": {"range": {"votes": {"gte": 0}}},
            "masked": {"prefix": {"studio": "s"}},
            "script": scripted("doc['votes'].size() == 0 ? 0 : 1 + doc['votes'].value"),
        }
    ),
    "fields": [
        VOTES,
        {"path": "popularity", "kind": "number"},
        *({"path": path, "kind": "text"} for path in ("plot", "plot.keyword", "studio", "title")),
    ],
}


@pytest.fixture(scope="module")
def guest(old, secured):
    old.indices.put_mapping(
        index=INDEX, body={"properties": {"popularity": {"type": "alias", "path": "votes"}}}
    )
    return OpenSearch(secured.url, http_auth=("guest", "any"), timeout=60)


@pytest.fixture
def server(old):
    with votes_servers(old) as (server,):
        yield server


def n_values(request):
    return {field.path: int(np.frombuffer(field.counts, "<i4").sum()) for field in request.fields}


def test_logged_features_hold_nothing_that_the_searcher_cannot_see(old, guest):
    # Before and after, so that neither is answered from what was remembered for the other.
    whole, restricted, again = (logged(client, HIDDEN) for client in (old, guest, old))
    assert whole == again
    assert set(n_values(whole).values()) == {WINDOW} and (matrix(whole) > 0).any(axis=0).all()

    assert [path for path, count in n_values(restricted).items() if count] == ["studio", "title"]
    np.testing.assert_array_equal(matrix(restricted)[:, 0], matrix(whole)[:, 0])
    assert np.isnan(matrix(restricted)[:, 1:-1]).all() and not matrix(restricted)[:, -1].any()
    masks = [hit["_source"]["studio"] for hit in hits(plain(guest, size=WINDOW))]
    assert list(restricted.fields[4].texts) == masks != list(whole.fields[4].texts)


def test_the_server_and_so_its_explanations_and_order_get_no_hidden_value(old, guest, server):
    server.behaviour = lambda request, context: wire.RerankResponse(
        order=packed(range(WINDOW), "<i4"), scores=packed([0] * WINDOW)
    )
    reranked(guest, search_pipeline=pipeline(HIDDEN), explain=True)
    put_pipeline(old, "plugin-hidden", pipeline(HIDDEN))
    reranked(guest, search_pipeline="plugin-hidden", explain=True)
    inline, stored = server.requests
    assert stored.matrix == inline.matrix == logged(guest, HIDDEN).matrix
    assert n_values(inline)["plot"] == n_values(inline)["votes"] == n_values(stored)["votes"] == 0


def test_verbose_pipeline_shows_no_hidden_value(old, guest, server):
    def rows(client):
        features = {"window": WINDOW, "fields": [VOTES, {"path": "plot", "kind": "text"}]}
        response = search(client, search_pipeline=pipeline(features), verbose_pipeline=True)
        shown = response["processor_results"][-1]["input_data"]
        return {base64.b64decode(hit["fields"]["_grpc_rerank_features"][0]) for hit in shown}

    assert any(b"alien" in row for row in rows(old))
    assert rows(guest) == {packed([0, 0], "<i4")}


def test_hidden_documents_stay_hidden(old, secured, server):
    tenant = OpenSearch(secured.url, http_auth=("tenant", "any"), timeout=60)
    assert ids(reranked(tenant)) == expected_ids(tenant)[:10] != expected_ids(old)[:10]
    seen = [*server.requests[0].ids, *logged(tenant, {"window": N_DOCS}, query={"match_all": {}}).ids]
    assert {votes_of(doc_id) for doc_id in seen} == set(range(45))


def test_a_searcher_can_neither_set_an_address_nor_read_one(guest):
    with pytest.raises(AuthorizationException):
        set_address(guest, SERVER, None)
    with pytest.raises(AuthorizationException, match="cluster:monitor/grpc_rerank/stats"):
        stats(guest)
