"""Events through a real server."""

import http.client
import json
import signal
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from rerank_server import Client, Reranker, RerankError
from rerank_server.config import load_config
from rerank_server.core.events import Event, read_events
from rerank_server.transport.grpc_server import serving
from tests.commands import RERANK, running
from tests.experiments.world import BANDIT, DOCUMENTS, FRESH, event, logged, write_config

ARMS = {"fixed": {"share": 0.5, "weights": FRESH}, "learned": {"share": 0.5, "bandit": BANDIT}}
PORTS = ("--grpc-port", "0", "--http-port", "0")


def post(url, body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"})
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)


def stored_events(path):
    batches = load_config(path).open_store().read("events")
    return [json.loads(line) for batch in batches for line in batch.lines.splitlines()]


def test_acknowledged_events_and_their_searches_survive_kill_9(tmp_path):
    path, acknowledged = write_config(tmp_path, ARMS), []
    with subprocess.Popen(
        [RERANK, "serve", "--config", path, *PORTS, "--json"], stdout=subprocess.PIPE
    ) as server:
        try:
            url = json.loads(server.stdout.readline())["http"]
            with pytest.raises((OSError, json.JSONDecodeError, http.client.HTTPException)):
                while True:
                    reply = post(f"{url}/v1/rerank", {"query": "q", "documents": DOCUMENTS, "top_n": 3})
                    post(f"{url}/v1/events", [event(reply["id"], "d0")])
                    acknowledged.append(reply["id"])
                    if len(acknowledged) == 30:
                        threading.Timer(0.01, server.send_signal, [signal.SIGKILL]).start()
        finally:
            server.kill()
    assert len(acknowledged) >= 30
    assert {each["query_id"] for each in stored_events(path)} >= {*acknowledged}
    assert {each.query_id for each in logged(load_config(path))} >= {*acknowledged}


def test_two_workers_agree_on_arms_refuse_bad_events_and_flush_when_stopped(tmp_path):
    path = write_config(tmp_path, ARMS)
    with running("serve", "--config", path, *PORTS, "--workers", 2) as server:
        assert logged(load_config(path)) == []
        with pytest.raises(urllib.error.HTTPError) as refusal:
            post(f"{server['http']}/v1/events", [event("a", "d0"), {"query_id": "a"}])
        assert refusal.value.code == 400 and "Event 1: `action_name`" in json.load(refusal.value)["message"]
        page = {
            "query": "q",
            "documents": DOCUMENTS,
            "arm": "fixed",
            "offset": 2,
            "top_n": 3,
            "explain": True,
        }
        (third,) = (forced := post(f"{server['http']}/v1/rerank", page))["results"]
        assert sum(third["parts"].values()) == pytest.approx(third["relevance_score"])
        searches = [
            {"query": "q", "documents": DOCUMENTS, "user_id": f"u{n % 10}", "top_n": 2} for n in range(80)
        ]
        replies = [post(f"{server['http']}/v1/rerank", each) for each in searches]
    assert len({(n % 10, reply["meta"]["arm"]) for n, reply in enumerate(replies)}) == 10
    shown = {reply["id"]: [f"d{each['index']}" for each in reply["results"]] for reply in (forced, *replies)}
    assert {each.query_id: each.shown for each in logged(load_config(path))} == shown
    assert stored_events(path) == []


def test_a_client_sends_events_and_gets_weights_and_parts(tmp_path):
    path, n_threads = write_config(tmp_path, ARMS), threading.active_count()
    with Reranker.from_config(path) as reranker:
        with serving(reranker) as address, Client(address, timeout_ms=60_000) as client:
            ranking = client.rerank("q", DOCUMENTS, arm="fixed", explain=True)
            sent = event(ranking.query_id, 7, "CLICK", dwell_time=0, position={"ordinal": {"index": 2}})
            client.send_events([sent | {"timestamp": "2025-01-01T00:00:00Z"}])
        assert (ranking.weights, ranking.parts.features) == (FRESH, ("relevance", "freshness"))
    expected = {"action": "click", "doc": "7", "time_ms": 1735689600000, "dwell_s": 0, "ordinal": 2}
    assert stored_events(path) == [{"query_id": ranking.query_id, **expected}]
    assert not [each for each in threading.enumerate()[n_threads:] if each.name == "experiment"]


def test_a_server_loads_polars_only_for_a_bandit_and_before_it_is_ready(tmp_path):
    script = """
import sys
from pathlib import Path
from tests.experiments.world import BANDIT, FRESH, World, event

for at, policy in enumerate(({"weights": FRESH}, {"bandit": BANDIT})):
    world = World(Path(sys.argv[1]) / str(at), {"only": {"share": 1, **policy}})
    world.reranker.warm_up()
    print(*{"polars", "sklearn", "scipy.stats", "opensearchpy", "torch"} & sys.modules.keys())
ready = set(sys.modules)
world.reranker.send_events([event(world.search("u").query_id, "d0")])
world.wait(20)
print(*sys.modules.keys() - ready)
"""
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parents[2])
    assert printed.decode().splitlines() == ["", "polars", ""]


def test_what_a_browser_garbles_is_absent_and_the_event_still_counts():
    garbled = {"action_name": " Click ", "timestamp": "yesterday", "query_id": None, "event_attributes": None}
    odd = event("q", "d", dwell_time="NaN", position={"ordinal": -1}) | {"timestamp": 1e300}
    assert read_events([garbled, odd]) == [Event("click"), Event("click", "q", "d")]


@pytest.mark.parametrize(
    ("events", "message"),
    [
        (event("q", "d"), "Expected a list"),
        (["click"], "Event 0: expected an object"),
        ([event("q" * 513, "d")], "`query_id` must be a text of at most 512"),
        ([event("q", ["d"])], "`object_id` must be a text"),
        ([{"action_name": "click", "event_attributes": 3}], "`event_attributes` must be an object"),
        ([event("q", "d")] * 10_001, "the limit is 10,000"),
    ],
)
def test_malformed_events_are_refused(events, message):
    with pytest.raises(RerankError, match=message):
        read_events(events)
