"""How the plugin chooses among workers and servers, gives up on them and returns to them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.cluster.votes import (
    SERVER,
    VotesServer,
    assert_engine_page,
    expected_ids,
    films,
    ids,
    pipeline,
    report,
    reranked,
    search,
    set_address,
    stats,
    votes_servers,
)
from tests.waiting import eventually


@pytest.fixture(scope="module")
def client(opensearch):
    with films(opensearch.url) as client:
        yield client


def server_stats(client):
    return stats(client)["local"]["servers"][SERVER]


def states(client):
    return sorted(connection["state"] for connection in server_stats(client)["connections"])


def counts_after(client, servers, n_searches):
    for server in servers:
        server.requests.clear()
    for _ in range(n_searches):
        reranked(client)
    return [len(server.requests) for server in servers]


def test_connections_that_met_one_worker_spread_over_those_that_start_later(client):
    with votes_servers(client, connections=3) as (first,):
        first.worker = 1
        eventually(lambda: states(client) == ["ready"] * 3)
        later = [VotesServer(first.port, worker) for worker in (2, 3)]
        try:
            eventually(lambda: counts_after(client, [first, *later], 6) == [2, 2, 2])
        finally:
            for server in later:
                server.stop()


def test_servers_share_the_calls_and_stand_in_for_each_other(client):
    with votes_servers(client, 2) as servers:
        eventually(lambda: counts_after(client, servers, 4) == [2, 2])
        servers[0].stop()
        assert counts_after(client, servers, 6) == [0, 6]
        servers[0].start()
        eventually(lambda: counts_after(client, servers, 4) == [2, 2])


def test_a_call_whose_server_dies_is_made_again_elsewhere(client):
    with votes_servers(client, 2) as (dying, other), ThreadPoolExecutor(1) as background:
        dead = threading.Event()
        dying.behaviour = lambda request, context: dead.wait(30) and b""

        def search_until_held():
            while not dying.requests:
                response = reranked(client)
            return response

        held = background.submit(search_until_held)
        eventually(lambda: dying.requests)
        dying.grpc.stop(None)
        dead.set()
        assert ids(held.result()) == expected_ids(client)[:10]
        assert (other.requests[-1], server_stats(client)["retries"]) == (dying.requests[0], 1)


def test_a_call_is_made_twice_at_most(client):
    with votes_servers(client, 3) as servers:
        for server in servers:
            server.behaviour = lambda request, context: context.abort(grpc.StatusCode.UNAVAILABLE, "draining")
        eventually(lambda: states(client) == ["ready"] * 3)
        assert_engine_page(client, "unavailable")
        assert sorted(len(server.requests) for server in servers) == [0, 1, 1]


def test_searches_stop_waiting_on_a_frozen_server_and_return_to_it(client):
    with votes_servers(client) as (server,):
        reranked(client)
        server.awake.clear()
        assert_engine_page(client, "deadline_exceeded", search_pipeline=pipeline(timeout_ms=50))
        eventually(lambda: states(client) == ["silent"])
        assert "stopped answering" in assert_engine_page(client, "unavailable")
        server.awake.set()
        eventually(lambda: states(client) == ["ready"])
        reranked(client)


def test_one_frozen_server_of_two_costs_one_search(client):
    with votes_servers(client, 2) as servers:
        eventually(lambda: counts_after(client, servers, 4) == [2, 2])
        servers[0].awake.clear()
        outcomes = [report(search(client, search_pipeline=pipeline(timeout_ms=3000))) for _ in range(10)]
        assert [outcome["reranked"] for outcome in outcomes].count(False) == 1


def test_a_searchers_short_deadline_takes_no_sound_server_out_of_use(client):
    with votes_servers(client) as (server,):
        reranked(client)
        release, hurried = threading.Event(), pipeline(timeout_ms=100)
        server.behaviour = lambda request, context: release.wait(2) and server.rank(request)

        def codes():
            return {report(search(client, search_pipeline=hurried))["reason"].split(":")[0] for _ in range(5)}

        # A stall of this very process would rightly count as silence, so one clean round is enough.
        eventually(lambda: codes() == {"deadline_exceeded"})
        release.set()
        eventually(lambda: report(search(client))["reranked"])


def test_calls_past_the_bound_are_refused_and_those_within_it_hold_no_search_thread(client):
    with votes_servers(client, max_in_flight=6) as (server,), ThreadPoolExecutor(6) as background:
        release = threading.Event()
        server.behaviour = lambda request, context: release.wait(30) and server.rank(request)
        held = [
            background.submit(reranked, client, search_pipeline=pipeline(timeout_ms=30_000)) for _ in range(6)
        ]
        try:
            eventually(lambda: len(server.requests) == 6)
            assert "waits for 6 calls" in assert_engine_page(client, "overloaded")
            assert server_stats(client)["in_flight"] == 6
            eventually(
                lambda: client.cat.thread_pool(thread_pool_patterns="search", h="active").strip() == "0"
            )
        finally:
            release.set()
        assert [ids(each.result()) for each in held] == [expected_ids(client)[:10]] * 6
        assert (len(server.requests), server_stats(client)["in_flight"]) == (6, 0)


def test_a_change_of_settings_under_load_costs_no_search(client):
    with votes_servers(client, connections=1) as (server,), ThreadPoolExecutor(3) as background:
        searches = [background.submit(reranked, client) for _ in range(60)]
        for connections in (2, 3, 1, 4):
            set_address(client, SERVER, server.address, connections=connections)
        assert [ids(each.result()) for each in searches] == [expected_ids(client)[:10]] * 60
        assert len(server_stats(client)["connections"]) == 4
