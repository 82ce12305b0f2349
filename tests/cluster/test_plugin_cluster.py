"""The plugin on two nodes with replicas, and on searches that reach more than one index."""

import base64
from collections import Counter

import numpy as np
import pytest
from opensearchpy import OpenSearch

from rerank_server.api.v1 import rerank_pb2 as wire
from tests.cluster.votes import (
    FIRST_STAGE,
    INDEX,
    PARAMS,
    PIPELINE,
    VOTES,
    WINDOW,
    as_queries,
    expected_ids,
    films,
    hits,
    ids,
    matrix,
    packed,
    pipeline,
    plain,
    report,
    reranked,
    scripted,
    search,
    stats,
    votes_of,
    votes_servers,
)


@pytest.fixture(scope="module")
def clients(pair):
    with films(pair[0].url, n_replicas=1) as first:
        yield first, OpenSearch(pair[1].url, timeout=60, max_retries=0)


@pytest.fixture(scope="module")
def client(clients):
    return clients[0]


@pytest.fixture(scope="module", autouse=True)
def server(client):
    with votes_servers(client) as (server,):
        yield server


def index_films(client, index, documents, **settings):
    settings = {"number_of_replicas": 0, **settings}
    client.indices.create(index=index, body={"settings": settings}, params={"wait_for_active_shards": "all"})
    lines = [line for n, film in documents.items() for line in ({"index": {"_id": n}}, film)]
    assert not client.bulk(index=index, body=lines, refresh=True)["errors"]


def test_features_cross_between_nodes_unchanged(clients):
    here, there = (logged_from(clients[0], node) for node in ("first", "second"))
    assert here == there and len(here.ids) == WINDOW
    for client in clients:
        assert ids(reranked(client, explain=True)) == expected_ids(client)[:10]


def logged_from(client, node):
    body = {"search_pipeline": pipeline(log=True), "ext": {"grpc_rerank": PARAMS}}
    response = plain(client, {"preference": f"_only_nodes:{node}"}, **body)
    return wire.RerankRequest.FromString(base64.b64decode(report(response)["request"]))


@pytest.fixture(scope="module")
def uneven(client):
    """Return a search whose films score differently on two copies, of which one has been refreshed since."""
    index = "plugin-uneven"
    documents = {n: {"title": "red" if n < 25 else "alien", "votes": votes_of(n)} for n in range(60)}
    index_films(client, index, documents, number_of_replicas=1, refresh_interval=-1)
    newcomers = [line for n in range(100, 140) for line in ({"index": {"_id": n}}, {"title": "red"})]
    client.bulk(index=index, body=newcomers)
    client.get(index=index, id=100, params={"preference": "_primary", "refresh": "true", "realtime": "false"})
    return {"index": index, "post_filter": {"exists": {"field": "votes"}}}


def joined_pages(clients, size=7, url=lambda page: {}, **body):
    body["search_pipeline"] = pipeline({"window": WINDOW, "fields": [VOTES]})
    pages = [
        search(clients[page % 2], url(page), size=size, **{"from": page * size}, **body) for page in range(9)
    ]
    assert report(pages[0])["reranked"]
    return [hit for page in pages for hit in hits(page)]


def test_pages_join_though_the_copies_differ(clients, uneven):
    def alternating(page):
        return {"preference": ["_primary", "_replica"][page % 2]}

    # A caller's own preference is kept, and this one shows that the copies do differ.
    assert len({hit["_id"] for hit in joined_pages(clients, url=alternating, **uneven)}) < 60

    orders = set()
    for user in range(8):
        joined = joined_pages(clients, params=PARAMS | {"user_id": f"u{user}"}, **uneven)
        assert sorted(int(hit["_id"]) for hit in joined) == list(range(60))
        assert np.all(np.diff([hit["_score"] for hit in joined]) <= 0)
        orders.add(tuple(hit["_id"] for hit in joined))
    assert len(orders) == 2  # both copies still get their share of the searches


def test_a_point_in_time_keeps_its_pages_while_the_index_changes(clients):
    client, index = clients[0], "plugin-changing"
    index_films(client, index, {n: {"title": "red", "votes": n} for n in range(30)}, number_of_shards=2)
    pit = {"id": client.create_pit(index=index, params={"keep_alive": "1m"})["pit_id"]}
    before = joined_pages(clients, index=None, pit=pit)
    client.index(
        index=index, id=ids({"hits": {"hits": before}})[5], body={"title": "red", "votes": 99}, refresh=True
    )
    assert joined_pages(clients, index=None, pit=pit) == before != joined_pages(clients, index=index)
    assert len({hit["_id"] for hit in before}) == len(before) == 30
    client.delete_pit(body={"pit_id": [pit["id"]]})


def test_a_filtered_alias_bounds_the_window(client):
    few_votes = {"range": {"votes": {"lt": 45}}}
    client.indices.put_alias(index=INDEX, name="plugin-alias", body={"filter": few_votes})
    expected = expected_ids(client, query={"bool": {"must": FIRST_STAGE, "filter": few_votes}})
    assert ids(reranked(client, index="plugin-alias")) == expected[:10] != expected_ids(client)[:10]


def test_several_indexes_may_share_ids_and_differ_in_their_fields(client, server):
    index_films(
        client, "plugin-left", {n: {"title": "red", "plot": "alien", "votes": 2 * n} for n in range(4)}
    )
    index_films(client, "plugin-right", {n: {"title": "red", "votes": 2 * n + 1} for n in range(4)})
    features = {"queries": as_queries({"plot": {"match": {"plot": "{{query}}"}}}), "fields": [VOTES]}
    response = reranked(client, index="plugin-left,plugin-right", search_pipeline=pipeline(features))

    assert [(hit["_index"], hit["_id"]) for hit in hits(response)] == [
        (index, str(n)) for n in (3, 2, 1, 0) for index in ("plugin-right", "plugin-left")
    ]
    request = server.requests[-1]
    is_right = np.frombuffer(request.fields[0].numbers, "<f8") % 2 == 1
    assert np.isnan(matrix(request)[:, 0]).tolist() == is_right.tolist()


def test_dfs_passes_through(clients):
    url = {"search_type": "dfs_query_then_fetch", "preference": "one"}
    response = search(clients[1], url)
    assert (response["hits"], report(response)["reason"][:4]) == (plain(clients[1], url)["hits"], "dfs:")


def test_a_callers_rescore_picks_the_window_and_gives_the_first_stage_scores(clients, server):
    rescore = {"window_size": 50, "query": {"rescore_query": {"match": {"plot": "war"}}}}
    expected = expected_ids(clients[0], rescore=rescore)
    assert [hit["_id"] for hit in joined_pages(clients, rescore=rescore)] == expected[:63]
    assert set(expected[:WINDOW]) != set(expected_ids(clients[0])[:WINDOW])
    engine = hits(plain(clients[0], size=WINDOW, rescore=rescore))
    assert server.requests[-1].first_stage_scores == packed([hit["_score"] for hit in engine])


def test_knn_serves_as_the_first_stage_as_a_feature_and_as_a_field(client, server):
    index, vectors = "plugin-vectors", np.random.default_rng(0).random((40, 3)).round(3)
    vector = {"type": "knn_vector", "dimension": 3, "method": {"name": "hnsw", "engine": "lucene"}}
    settings = {"knn": True, "number_of_shards": 2, "number_of_replicas": 0}
    client.indices.create(index=index, body={"settings": settings, "mappings": {"properties": {"v": vector}}})
    documents = ({"v": each.tolist(), "votes": votes_of(n)} for n, each in enumerate(vectors))
    lines = [line for n, film in enumerate(documents) for line in ({"index": {"_id": n}}, film)]
    assert not client.bulk(index=index, body=lines, refresh=True)["errors"]

    def near(point):
        return {"knn": {"v": {"vector": [point] * 3, "k": 40}}}

    fields = [VOTES, {"path": "v", "kind": "number"}]
    features = {"window": WINDOW, "queries": as_queries({"near_one": near(1)}), "fields": fields}
    response = reranked(client, index=index, query=near(0), search_pipeline=pipeline(features))

    nearest, request = np.argsort((vectors**2).sum(axis=1))[:WINDOW], server.requests[-1]
    assert ids(response) == sorted(map(str, nearest), key=votes_of, reverse=True)[:10]
    assert matrix(request)[:, 0] == pytest.approx(
        1 / (1 + ((vectors[nearest] - 1) ** 2).sum(axis=1)), rel=1e-5
    )
    assert np.frombuffer(request.fields[1].numbers, "<f8") == pytest.approx(vectors[nearest].ravel())


def test_each_node_counts_the_searches_that_it_coordinated(clients, server):
    def counts():
        return Counter(
            {
                (name, outcome): count
                for name, node in stats(clients[0]).items()
                for outcome, count in {
                    "reranked": node["searches"]["reranked"],
                    **node["searches"]["passed_through"],
                    **node["searches"]["fell_back"],
                }.items()
            }
        )

    before = counts()
    for client in (*clients, clients[1]):
        reranked(client)
    search(clients[0], sort=["votes"])
    search(clients[1], search_pipeline=pipeline({"queries": as_queries({"c": scripted("1 / 0")})}))
    plain(clients[0], search_pipeline=PIPELINE)
    assert counts() - before == {
        ("first", "reranked"): 1,
        ("second", "reranked"): 2,
        ("first", "sorted"): 1,
        ("second", "feature_error"): 1,
    }
    assert list(stats(clients[1], "/_local")) == ["second"]
