"""What every event store must do: each test runs on SQLite and on OpenSearch."""

import json
import shutil
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from opensearchpy import OpenSearch

from rerank_server.config import load_config
from rerank_server.core.events import Event
from rerank_server.core.settings import DAY_MS
from rerank_server.experiments.replicas import indexes, records
from rerank_server.experiments.store import Impression, Loss, Only
from tests.evaluation.in_process import run_json
from tests.experiments.world import (
    BANDIT,
    FRESH,
    START_MS,
    Clock,
    World,
    event,
    ids,
    page,
    sent,
    write_config,
)


@pytest.fixture(params=["sqlite", "opensearch"])
def events(request, monkeypatch):
    monkeypatch.setattr("rerank_server.experiments.replicas.store.LOOKUP_SECONDS", 30)
    if request.param == "sqlite":
        yield {"store": "events.db"}
        return
    url, log = request.getfixturevalue("opensearch").url, f"log-{uuid.uuid4().hex}"
    yield {"store": {"url": url, "index": log}}
    OpenSearch(url, timeout=60).indices.delete(index=f"{log}_*")


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def open_store(tmp_path, events, clock):
    config = load_config(write_config(tmp_path, events=events))
    return lambda: config.open_store(clock)


def test_records_are_read_by_when_they_were_stored(open_store, clock, monkeypatch):
    monkeypatch.setattr(records, "PAGE_SIZE", 149)
    store = open_store()
    for n in range(450):
        clock.now_ms = START_MS + n // 300 * DAY_MS + n % 300 // 250
        store.add_events([Event("click", f"{n}\n"), Event("click", "灯")])
    sent(store)
    everything = [each for n in range(450) for each in (f"{n}\n", "灯")]
    assert ids(open_store().read("events")) == everything
    assert ids(store.read("events", until_ms=START_MS)) == everything[:500]
    assert ids(store.read("events", after_ms=START_MS)) == everything[500:]
    store.expire(START_MS)
    assert ids(store.read("events")) == everything
    store.expire(START_MS + DAY_MS)
    assert ids(store.read("events")) == everything[600:]


def test_every_field_comes_back_as_it_was_written(open_store):
    texts = dict.fromkeys(("page_of", "experiment", "arm", "model", "model_version", "weights"), "é\n")
    whole = Impression(
        *("id", START_MS, 2**63 - 1, 2**62 + 1, "🔦" * 10_000, True),
        **texts | dict.fromkeys(("teams", "fallback", "design"), "-"),
        **{"left_out": True, "phase": 3, "probability": 1 / 3, "offset": 9, "ild": 0.1, "latency_us": 7},
        **{"context": {"": "", "a.b": "1", "a": "2"}, "shown": ["b", "", "b", "7"]},
    )
    pages = [whole, page(""), page("empty", shown=[])]
    clicks = [Event("click"), Event("dwell", "id", "b", -5, 1e300, 2**40), Event("a", time_ms=10**18)]
    store = open_store()
    store.add_impressions(pages)
    store.add_events(clicks)
    store.add_loss(Loss(5, 6))
    store.close()
    for kind, written in (("impressions", pages), ("events", clicks), ("losses", [Loss(5, 6)])):
        lines = b"".join(batch.lines for batch in open_store().read(kind))
        assert lines == msgspec.json.Encoder().encode_lines(written)


def test_the_latest_first_page_is_found_by_its_key(open_store):
    store = open_store()
    assert store.first_page(1) is None
    store.add_impressions([page("older"), page("anonymous", 2, anonymous=True)])
    store.add_impressions([page("old"), page("wanted"), page("next", page_of="wanted"), page("other", 11)])
    store.add_impressions([page("forced", left_out=True), page("missed", fallback="unavailable")])
    assert len(ids(sent(store).read("impressions"))) == 8
    found = [store.first_page(key) for key in (1, 2, 77, 3)]
    assert [each and each.query_id for each in found] == ["wanted", "anonymous", "anonymous", None]


def test_a_reader_gets_at_least_the_records_that_it_needs(open_store, monkeypatch):
    monkeypatch.setattr(records, "IDS_AT_ONCE", 2)
    store = open_store()
    amendments = [page("later", arm="a", page_of="first"), page("missed", arm="a", fallback="unavailable")]
    store.add_impressions([page("first", arm="a"), page("other", arm="b"), *amendments])
    store.add_events([Event("click", each) for each in "abcdab"])
    assert {*ids(sent(store).read("impressions", only=Only("a")))} >= {"first", "later", "missed"}
    assert {*ids(store.read("impressions", only=Only("a", amendments=True)))} >= {"later", "missed"}
    found = ids(store.read("events", only=Only(query_ids=iter("abdax"))))
    assert sorted(each for each in found if each != "c") == [*"aabbd"]


def test_nothing_appears_behind_the_settled_time(open_store, clock):
    writer, reader, found, read_until = sent(open_store()), open_store(), [], -1
    for n in range(9):
        writer.add_events([Event("click", str(n))])
        clock.now_ms += n % 2
        if n % 3 == 0:
            sent(writer)
        if n == 8:
            clock.now_ms += 1
            sent(writer)
        found += ids(reader.read("events", read_until, read_until := reader.settled_ms()))
    assert found == [str(n) for n in range(9)]


def test_of_writers_that_start_together_one_replaces_each_revision_and_all_get_one_key(open_store, tmp_path):
    def count_to_ten(_):
        store, n_done = open_store(), 0
        secret = store.secret()
        while n_done < 10:
            revision, content = store.snapshot("a/名 n")
            n_done += store.publish("a/名 n", content + b"\xff", revision)
        return secret

    (tmp_path / "events.db-key").unlink()
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(count_to_ten, range(4)))) == 1
    store = open_store()
    assert store.known_snapshot("other") == store.snapshot("other") == (0, b"")
    assert store.snapshot("a/名 n") == store.known_snapshot("a/名 n") == (40, b"\xff" * 40)
    assert not store.publish("a/名 n", b"", 0) and not store.publish("a/名 n", b"", 39)


@pytest.mark.parametrize("events", ["opensearch"], indirect=True)
def test_a_read_waits_for_an_index_that_another_replica_has_just_made(open_store, events, monkeypatch):
    client, name = OpenSearch(events["store"]["url"], timeout=60), f"{events['store']['index']}_state"
    held_back = "index.routing.allocation.require._name"
    body = {
        "settings": {held_back: "no node"},
        "mappings": {"_meta": {"rerank_log_format": 1}},
        "aliases": {name: {}},
    }
    client.indices.create(index=f"{name}-1", body=body, params={"wait_for_active_shards": 0})
    pauses = []

    def let_it_start(seconds):
        pauses.append(seconds)
        client.indices.put_settings(index=name, body={held_back: None})
        client.cluster.health(index=name, params={"wait_for_active_shards": 1})

    monkeypatch.setattr(indexes, "time", SimpleNamespace(monotonic=time.monotonic, sleep=let_it_start))
    assert open_store().snapshot("policy") == (0, b"") and pauses


def test_workers_share_feedback_a_policy_a_report_and_judgments(tmp_path, events):
    world = World(tmp_path, {"learned": {"share": 1, "bandit": BANDIT}}, events=events)
    other, n_fresh = world.worker(), 0
    for n in range(120):
        ranking = world.search(f"u{n}", context={"device": "mobile"})
        if ranking.weights == FRESH:
            n_fresh += 1
            other.send_events([event(ranking.query_id, "d19")] * (1 + (n_fresh == 1)))
    world.wait(11)
    world.wait(0)
    report = run_json("experiment", "report", "--config", world.config.path)
    assert (report["events"]["used"], report["events"]["duplicate"]) == (n_fresh, 1)
    assert report["n_searches"] == report["bandits"]["learned"]["n_searches"] == 120
    for worker in world.workers:
        served = [world.search(f"v{n}", on=worker, context={"device": "mobile"}) for n in range(40)]
        assert sum(each.weights == FRESH for each in served) > 33
    options = ("--config", world.config.path, "--out", tmp_path / "j.csv", "--bias-exponent", 1)
    assert run_json("judgments", "from-clicks", *options)["n_judgments"] == 10


def test_the_first_format_of_shared_log_and_spool_still_opens(opensearch, tmp_path):
    """Six searches and three clicks are in the indexes. Four and two more were left in the spool."""
    shutil.copytree(Path(__file__).parents[1] / "stored" / "shared-log-1", tmp_path, dirs_exist_ok=True)
    client = OpenSearch(opensearch.url, timeout=60)
    for name, index in json.loads((tmp_path / "indexes.json").read_text()).items():
        documents = index.pop("documents")
        client.indices.create(index=name, body=index)
        for each in documents:
            revision = {"version": each["_version"], "version_type": "external", "refresh": "true"}
            client.index(index=name, id=each["_id"], body=each["_source"], params=revision)
    store = {"url": opensearch.url, "index": "stored-log"}
    world = World(tmp_path, {"learned": {"share": 1, "bandit": BANDIT}}, events={"store": store})
    world.now_ms += 13_000
    for _ in range(4):
        world.wait(60)
    report = run_json("experiment", "report", "--config", world.config.path)
    client.indices.delete(index="stored-log_*")
    assert (len(report["phases"]), report["n_searches"], report["events"]["used"]) == (1, 10, 5)
    assert report["bandits"]["learned"]["n_searches"] == 10
