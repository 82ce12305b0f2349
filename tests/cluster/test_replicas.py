"""Replicas that share one experiment through a real OpenSearch."""

import json
import random
import shutil
import time
import uuid
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from opensearchpy import OpenSearch

from rerank_server import Reranker, RerankError
from rerank_server.config import load_config
from rerank_server.core.clock import now_ms
from rerank_server.core.events import Event
from rerank_server.experiments.replicas import store as replicas_store
from rerank_server.experiments.store import StoreError
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.pipeline import deploy
from tests.cluster.replicas import Line, Replica, learner_among, stored_events, tally
from tests.evaluation.in_process import run, run_json
from tests.experiments.world import (
    BANDIT,
    DOCUMENTS,
    FRESH,
    RELEVANT,
    START_MS,
    Clock,
    World,
    event,
    ids,
    sent,
    write_config,
)
from tests.waiting import eventually

LEARNED = {"learned": {"share": 1, "bandit": BANDIT}}
TWO_ARMS = {"plain": {"share": 0.5}, "fresh": {"share": 0.5, "weights": FRESH}}
MOBILE = {"device": "mobile"}


@pytest.fixture
def site(opensearch, tmp_path):
    """Each name stands for a machine, with a spool of its own. All reach the log through one line."""
    clock, log = Clock(), f"log-{uuid.uuid4().hex}"

    def config(name, arms=None, url=None, events=(), **store):
        store = {"url": url or line.url, "index": log, **store}
        return load_config(write_config(tmp_path / name, arms, events={"store": store, **dict(events)}))

    def server(name, arms, **settings):
        (reranker := Reranker({}, config(name, arms, **settings), clock=clock)).warm_up()
        return reranker

    with closing(Line(opensearch.url)) as line:
        yield SimpleNamespace(
            **{"clock": clock, "log": log, "line": line, "config": config, "server": server},
            url=opensearch.url,
            client=OpenSearch(opensearch.url, timeout=60),
            store=lambda name, **settings: config(name, **settings).open_store(clock),
            report=lambda name: run_json("experiment", "report", "--config", tmp_path / name / "rerank.yaml"),
        )
    OpenSearch(opensearch.url, timeout=60).indices.delete(index=f"{log}_*")


def search(server, user, **options):
    return server.rerank("q", DOCUMENTS, user_id=user, time_ms=START_MS, size=5, context=MOBILE, **options)


def catch_up(*servers):
    """The first round after an outage may end at the heartbeat's news."""
    for server in servers:
        sent(server.experiment._store)
    for server in servers:
        server.experiment.catch_up()


def teach(server, clicked_on, users):
    """These users click when they get fresh results. Return how many did."""
    liked = [each for user in users if (each := search(server, f"u{user}")).weights == FRESH]
    clicked_on.send_events([event(each.query_id, "d19") for each in liked])
    return len(liked)


def test_a_write_whose_reply_is_lost_is_sent_again_and_stored_once(site):
    store = site.store("a")
    store.add_events([Event("click", "first", "d")])
    sent(store).add_events([Event("click", "twice", "d")] * 2)
    site.line.state = "deaf"
    with pytest.raises(StoreError, match=r"does not answer.*wait in"):
        store.chores(dict)[0].step()
    expected = {("first", "click", "d"): 1, ("twice", "click", "d"): 2}
    assert eventually(lambda: stored_events(site.url, site.log) == expected)
    assert store.sent_until_ms() < site.clock() and store._spool.n_waiting() == 1
    site.line.state = "up"
    assert sent(store)._spool.n_waiting() == 0
    assert stored_events(site.url, site.log) == expected


def test_the_spool_is_bounded_private_and_keeps_what_it_acknowledged(site, tmp_path):
    site.line.state, n_taken = "cut", 0
    store = site.store("a", max_spool_mb=0.2)
    with pytest.raises(StoreError, match="is full"):
        for _ in range(1000):
            store.add_events([Event("click", f"{n_taken}", "d" * 500)] * 10)
            n_taken += 1
    store.close()
    (spool,) = (tmp_path / "a").glob("*.spool*")
    assert n_taken > 20 and spool.stat().st_size < 0.21e6 and spool.stat().st_mode & 0o077 == 0
    with pytest.raises(StoreError, match="is the spool of the log"):
        site.store("a", index="another", spool=spool.name).secret()
    site.line.state = "up"
    sent(store := site.store("a", max_spool_mb=0.2)).add_events(
        [Event("click", "room again", "d" * 500)] * 10
    )
    assert len(ids(sent(store).read("events"))) == 10 * (n_taken + 1)


def test_the_learner_waits_for_a_replicas_backlog_but_not_for_the_dead(site, tmp_path):
    alone = World(tmp_path / "alone", LEARNED)
    teach(alone.reranker, alone.reranker, range(80))
    alone.wait(3600)
    a, b = (site.server(name, LEARNED, key="0" * 32) for name in "ab")
    catch_up(a, b)
    site.line.state = "cut"
    n_clicks = teach(a, b, range(80))
    for server in (a, b):
        with pytest.raises(StoreError):
            server.experiment.catch_up()
    with pytest.raises(StoreError):
        sent(a.experiment._store)
    site.clock.now_ms += 3_600_000
    assert b.experiment.unsent_ms() == 3_600_000
    site.line.state = "up"
    catch_up(a)  # b has the clicks, and was silent no longer than the store was
    assert site.report("a")["bandits"]["learned"]["n_searches"] == 0
    catch_up(b, a)
    report = site.report("a")
    assert report["events"]["used"] == n_clicks and report["bandits"]["learned"]["n_searches"] == 80
    assert report["bandits"] == site.report("alone")["bandits"]

    # The leader dies. The other takes over only after `dead_after`.
    survivor = b if a.experiment._store.leads(next(iter(leaderships(site)))) else a
    teach(survivor, survivor, range(100, 120))
    for seconds, n_learned in ((0, 80), (20, 80), (11, 100)):
        site.clock.now_ms += seconds * 1000
        catch_up(survivor)
        assert site.report("a")["bandits"]["learned"]["n_searches"] == n_learned


def leaderships(site):
    site.client.indices.refresh(index=f"{site.log}_state")
    hits = site.client.search(index=f"{site.log}_state", body={"query": {"prefix": {"name": "leader/"}}})
    return [hit["_source"]["name"].removeprefix("leader/") for hit in hits["hits"]["hits"]]


def test_one_worker_leads_at_a_time_and_hands_over_when_it_stops(site):
    a, b = (sent(site.store(name)) for name in "ab")
    assert [each.leads("task") for each in (a, b, a, b)] == [True, False, True, False]
    a.close()
    assert b.leads("task")


def test_a_replica_starts_during_an_outage_with_its_last_policy(site, monkeypatch):
    with site.server("a", LEARNED) as server:
        teach(server, server, range(80))
        site.clock.now_ms += 11_000
        catch_up(server)
    site.line.state = "cut"
    server = site.server("a", LEARNED)
    site.line.state = "hung"  # from here on, any wait for the store would last seconds
    monkeypatch.setattr(replicas_store, "LOOKUP_SECONDS", 3600)
    n_clicks = teach(server, server, range(100, 150))
    assert n_clicks > 42 and search(server, "u100", offset=5).weights == search(server, "u100").weights
    site.line.state = "up"
    catch_up(server)
    report = site.report("a")
    assert (len(report["phases"]), report["n_searches"], report["other_configs"]) == (1, 131, [])


@pytest.mark.parametrize("key", [None, "k" * 32])
def test_a_replica_that_never_reached_the_store_serves_and_is_counted_if_its_key_is_right(site, key):
    site.line.state = "cut"
    for name in "ab":
        with site.server(name, TWO_ARMS, key=key) as server:
            arms = [search(server, f"u{n}").arm for n in range(20)]
    site.clock.now_ms += 60_000
    site.line.state = "up"
    catch_up(a := site.server("a", TWO_ARMS, key=key), b := site.server("b", TWO_ARMS, key=key))
    assert [search(each, f"u{n}").arm for n, each in enumerate([a, b] * 10)] == arms
    catch_up(a, b)
    a.close()
    b.close()
    report = site.report("a")
    assert sum(arm["n_users"] for arm in report["arms"].values()) == 20 and len(report["phases"]) == 1
    left = [] if key else [{"phase": 0, "n_searches": 20, "differs_in": []}]
    assert (report["n_searches"], report["other_configs"]) == (60 if key else 40, left)
    assert site.client.indices.exists(index=f"{site.log}_key") == (not key)


@pytest.mark.parametrize("error_ms", [400 * 86_400_000, -3_600_000])
def test_a_wrong_clock_is_corrected_by_the_clusters(site, monkeypatch, error_ms):
    sent(right := site.config("right").open_store()).add_events([Event("click", "kept")])
    before_ms = sent(right).settled_ms()
    monkeypatch.setattr(replicas_store, "now_ms", lambda: now_ms() + error_ms)
    with Reranker({}, site.config("wrong", TWO_ARMS)) as server:
        server.warm_up()
        search(server, "u")
    (batch,) = right.read("impressions")
    for time_ms in (json.loads(batch.lines)["time_ms"], batch.stored_ms):
        assert abs(time_ms - before_ms) < 600_000
    assert ids(right.read("events")) == ["kept"]  # a clock that is ahead expires nothing


def test_a_clock_that_goes_back_writes_nothing_behind_the_settled_time(site):
    settled_ms = sent(store := site.store("a")).settled_ms()
    site.clock.now_ms -= 5000
    store.add_events([Event("click", "q")])
    assert ids(sent(store).read("events", settled_ms)) == ["q"]


def test_replicas_with_different_configs_are_noticed_and_block_the_verdict(
    site, tmp_path, monkeypatch, caplog
):
    site.clock.now_ms = now_ms()
    changed = TWO_ARMS | {"fresh": {"share": 0.5, "weights": RELEVANT}}
    servers = [site.server(name, TWO_ARMS, dead_after="10m") for name in "ab"]
    servers.append(site.server("c", changed, dead_after="10m", events={"reward": {"cart": 1}}))
    for n in range(60):
        site.clock.now_ms += 1
        search(servers[2 - n % 3], f"u{n}")
    for _ in range(2):
        for server in servers:
            server.experiment.catch_up()
    report, differing = site.report("a"), ["experiment.arms.fresh"]
    assert report["other_configs"] == [{"phase": 1, "n_searches": 40, "differs_in": differing}]
    assert sorted(each["differs_in"] for each in report["replicas"]) == [
        [],
        [],
        [*differing, "events.reward"],
    ]
    assert report["verdict"]["status"] == "blocked" and "different configs" in report["verdict"]["text"]
    assert "has begun phase 2, with other experiment.arms.fresh" in caplog.text
    run("experiment", "report", "--config", tmp_path / "a" / "rerank.yaml", "--report", tmp_path / "r.html")
    assert "Replicas have different configs" in (tmp_path / "r.html").read_text()

    # Once the odd one is mended, the others follow it into the next phase without a restart.
    servers.pop().close()
    servers.append(site.server("c", TWO_ARMS))
    for server in servers[::-1]:
        site.clock.now_ms += 1
        server.experiment.catch_up()
        search(server, "u")
        server.experiment.catch_up()
    report = site.report("a")
    assert (report["phase"], report["n_searches"], report["other_configs"]) == (3, 3, [])
    assert report["verdict"]["status"] == "undecided"


def test_a_later_page_keeps_its_weights_on_another_replica_and_ubi_tools_read_the_log(site, monkeypatch):
    monkeypatch.setattr(replicas_store, "LOOKUP_SECONDS", 30)
    a, b = site.server("a", LEARNED), site.server("b", LEARNED)
    firsts = [search(a, f"ana{n}@example.org") for n in range(12)]
    catch_up(a)
    site.client.indices.refresh(index=f"{site.log}_queries")
    site.clock.now_ms += 600_000  # by when a new draw would differ
    seconds = [search(b, f"ana{n}@example.org", offset=5) for n in range(12)]
    assert [each.weights for each in seconds] == [each.weights for each in firsts]
    b.send_events([event(firsts[0].query_id, firsts[0].ids[1], position={"ordinal": 2}, dwell_time=4)])
    catch_up(b)
    assert site.report("a")["n_searches"] == 12

    def found(part, field, value):
        hits = site.client.search(index=f"{site.log}_{part}", body={"query": {"term": {field: value}}})
        return [hit["_source"] for hit in hits["hits"]["hits"]]

    (query,) = found("queries", "query_id", firsts[0].query_id)
    assert (query["user_query"], query["timestamp"]) == ("q", "2025-06-15T15:06:40.000Z")
    assert query["query_response_hit_ids"] == list(firsts[0].ids[:5]) and "ana" not in json.dumps(query)
    assert len(found("queries", "query_attributes.arm", "learned")) == 10
    (click,) = found("events", "event_attributes.position.ordinal", 2)
    assert (click["action_name"], click["query_id"]) == ("click", firsts[0].query_id)


def test_what_is_wrong_with_a_store_is_said_without_its_secrets(site, tmp_path):
    site.config("a", TWO_ARMS)
    with pytest.raises(RerankError, match="there is no log"):
        site.report("a")
    site.line.state = "cut"
    site.config("a", TWO_ARMS, url=site.line.url.replace("//", "//ana:hunter2@"))
    with pytest.raises(RerankError, match="does not answer") as failure:
        site.report("a")
    assert "hunter2" not in str(failure.value) and not [*tmp_path.glob("a/*.spool")]
    site.line.state = "up"
    site.client.indices.create(index=f"{site.log}_events")
    with pytest.raises(StoreError, match="some other index"):
        site.server("a", TWO_ARMS)
    site.client.indices.delete(index=f"{site.log}_events")
    site.client.indices.create(
        index=f"{site.log}_state-1", body={"mappings": {"_meta": {"rerank_log_format": 2}}}
    )
    with pytest.raises(StoreError, match="later release"):
        site.server("a", TWO_ARMS)


def test_a_migrated_log_gives_the_same_report_and_goes_on(site, tmp_path):
    world = World(tmp_path / "old", LEARNED)
    (tmp_path / "old" / "events.db-key").write_text("1" * 32)
    world.reranker.warm_up()
    teach(world.reranker, world.reranker, range(60))
    world.wait(11)
    migrate = (
        "experiment",
        "migrate",
        tmp_path / "old" / "events.db",
        "--config",
        site.config("a", LEARNED).path,
    )
    assert run_json(*migrate)["copied"]["impressions"] == {"n_read": 60, "n_new": 60}
    teach(world.reranker, world.reranker, range(60, 70))
    world.wait(11)
    assert run_json(*migrate)["copied"]["impressions"] == {"n_read": 70, "n_new": 10}
    assert site.report("a") == site.report("old")

    site.clock.now_ms = world.now_ms
    server = site.server("a", LEARNED)
    assert teach(server, server, range(20)) > 15
    site.clock.now_ms += 11_000
    catch_up(server)
    assert not any(each["n_new"] for each in run_json(*migrate)["copied"].values())
    report = site.report("a")
    assert (len(report["phases"]), report["arms"]["learned"]["n_users"]) == (1, 70)
    assert report["bandits"]["learned"]["n_searches"] == 90

    # The first format has no key. Its phases are not those of this store.
    shutil.copytree(Path(__file__).parents[1] / "stored" / "events-1", first := tmp_path / "first")
    with pytest.raises(RerankError, match="other phases"):
        run_json(*migrate[:2], first / "events.db", *migrate[3:])
    (tmp_path / "old" / "events.db-key").write_text("2" * 32)
    with pytest.raises(RerankError, match="another key"):
        run_json(*migrate)


def test_three_processes_behind_the_plugin_lose_no_event_and_learn_one_policy(site, tmp_path):
    """benchmarks/replicas.py does this at full size, and restarts a real store."""
    index, bandit = "replicas-films", BANDIT | {"reward_window": "4s", "update_every": "500ms"}
    site.client.indices.create(
        index=index, body={"mappings": {"properties": {"published": {"type": "date"}}}}
    )
    site.client.bulk(
        body=[each for doc in DOCUMENTS for each in ({"index": {"_id": doc["id"]}}, doc)], index=index
    )
    site.client.indices.refresh(index=index)
    sections = {
        "opensearch": {"url": site.url, "index": index},
        "pipeline": {"timeout_ms": 9000},
        "events": {
            "store": {
                "url": site.line.url.replace("//", "//ana:hunter2@"),
                "index": site.log,
                "dead_after": "6s",
            }
        },
    }
    paths = [
        write_config(tmp_path / name, {"learned": {"share": 1, "bandit": bandit}}, **sections)
        for name in "abc"
    ]
    cluster, rng, acknowledged = Cluster(config := load_config(paths[0])), random.Random(0), []
    liked = {"mobile": "d19", "desktop": "d0"}

    def play(n_searches):
        """Return the share of searches that showed their user's favourite first."""
        devices = [*liked] * (n_searches // 2)
        body = {"query": {"function_score": {"field_value_factor": {"field": "score"}}}, "size": 5}
        body["search_pipeline"] = config.pipeline_name
        asked = [
            {"query": "q", "user_id": uuid.uuid4().hex, "time_ms": START_MS, "context": {"device": each}}
            for each in devices
        ]
        n_clicks = 0
        for start in range(0, n_searches, 10):
            searches = [body | {"ext": {"grpc_rerank": each}} for each in asked[start : start + 10]]
            replies = cluster.search_each(searches, keep=("hits.hits._id", "ext"))
            for device, reply in zip(devices, replies, strict=False):
                outcome = reply["ext"]["grpc_rerank"]
                assert outcome["reranked"], outcome
                if reply["hits"]["hits"][0]["_id"] == liked[device]:
                    click, n_clicks = event(outcome["query_id"], liked[device]), n_clicks + 1
                    assert any(each.acknowledges([click]) for each in rng.sample(replicas, 3))
                    acknowledged.append(click)
        return n_clicks / n_searches

    def learned():
        return site.report("a")["bandits"]["learned"]

    with ExitStack() as stack:
        replicas = [Replica(path.parent) for path in paths]
        for replica in replicas:
            stack.callback(replica.kill)
        deploy(cluster, config, ",".join(each.ready().grpc for each in replicas))
        play(100)
        eventually(lambda: time.sleep(0.3) or learned()["n_searches"] == 100)

        site.line.state = "cut"
        play(60)
        (leader := learner_among(replicas, site.url, site.log)).kill()  # with clicks in its spool
        play(20)
        assert tally(acknowledged) != stored_events(site.url, site.log)
        site.line.state = "up"
        eventually(lambda: time.sleep(0.3) or learned()["n_searches"] >= 120)
        assert learner_among(replicas, site.url, site.log) not in (None, leader)
        leader.start().ready()
        assert play(60) > 0.85
        eventually(lambda: time.sleep(0.2) or stored_events(site.url, site.log) == tally(acknowledged))
    best = {each["context"]["device"]: each["best"] for each in learned()["contexts"]}
    assert best == {"mobile": "fresh", "desktop": "relevant"}
    assert not any(text in each.log for each in replicas for text in ("hunter2", "Traceback"))
