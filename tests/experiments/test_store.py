"""What the SQLite file must do. tests/cluster/test_stores.py has what every event store must."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from rerank_server import RerankError
from rerank_server.config import load_config
from rerank_server.experiments import log
from rerank_server.experiments.sqlite_store import SqliteStore
from rerank_server.experiments.store import StoreError
from tests.evaluation.in_process import run_json
from tests.experiments.world import FRESH, START_MS, Clock, World, ids, page, write_config


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def open_store(tmp_path, clock):
    return lambda: SqliteStore(tmp_path / "events.db", clock)


def test_impressions_wait_while_the_disk_is_full_and_the_excess_is_counted(open_store, clock, monkeypatch):
    monkeypatch.setattr(log, "MAX_WAITING_BYTES", 300 * log._size(page("")))
    store = open_store()
    impressions = log.ImpressionLog(store, clock)
    store._writer.execute("PRAGMA max_page_count = 1")
    for n in range(310):
        impressions.add(page(str(n)))
    with pytest.raises(StoreError, match="disk is full"):
        impressions.flush()
    store._writer.execute("PRAGMA max_page_count = 100000")
    impressions.flush()
    assert ids(store.read("impressions")) == [str(n) for n in range(300)]
    assert json.loads(next(store.read("losses")).lines)["n_searches"] == 10


def test_the_log_is_private_keeps_no_user_id_and_expires(tmp_path):
    world = World(tmp_path, events={"retention": "1d"})
    (tmp_path / "events.db-key").unlink()
    world.search("ana@example.org", "first")
    world.wait(3600)
    world.search("ana@example.org", "second")
    world.wait(23.5 * 3600)
    assert [each.query for each in world.logged()] == ["second"]
    world.reranker.close()
    for path in tmp_path.glob("events.db*"):
        assert path.stat().st_mode & 0o077 == 0
        assert b"ana@" not in path.read_bytes() and b'"first"' not in path.read_bytes()


def test_a_users_hash_needs_the_key_beside_the_log_and_a_new_key_starts_a_phase(tmp_path):
    key, secrets = tmp_path / "events.db-key", []
    for _ in range(2):
        world = World(tmp_path, {"only": {"share": 1}})
        key.unlink()
        for worker in (world.reranker, world.worker()):
            world.search("ana", on=worker)
        pages = world.logged()
        secrets.append(key.read_bytes().strip())
    assert [each.phase for each in pages] == [1, 1, 2, 2]
    assert pages[0].user == pages[1].user != pages[2].user and pages[0].key != pages[2].key
    for path in {*tmp_path.glob("events.db*")} - {key}:
        assert not any(secret in path.read_bytes() for secret in secrets)
    key.write_text("")
    with pytest.raises(StoreError, match="cut short"):
        world.search("ana", on=world.worker())


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 2", "later release"),
        ("PRAGMA application_id = 0", "other database"),
        ("", "not a database"),
    ],
)
def test_a_file_that_is_not_ours_is_refused(tmp_path, open_store, statement, message):
    open_store().close()
    with closing(sqlite3.connect(tmp_path / "events.db")) as database:
        database.execute(statement)
    if not statement:
        (tmp_path / "events.db").write_text("query,doc\n" * 200)
    with pytest.raises(StoreError, match=message):
        open_store()


def test_the_first_format_of_log_and_policy_still_opens(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored" / "events-1", tmp_path, dirs_exist_ok=True)
    report = run_json("experiment", "report", "--config", tmp_path / "rerank.yaml")
    assert (report["n_searches"], report["bandits"]["learned"]["n_searches"]) == (240, 240)
    written = json.loads((tmp_path / "rerank.yaml").read_text())
    world = World(tmp_path, written["experiment"]["arms"])
    world.now_ms = START_MS + 60_000
    assert sum(world.search(f"u{n}", context={"device": "mobile"}).weights == FRESH for n in range(50)) > 45
    assert {each.phase for each in world.logged()} == {1, 2}  # that log had no key


CLUSTER = {"url": "https://search:9200", "index": "films", "username": "ana", "password": "hunter2"}


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ({"store": "http://localhost:9200"}, r"events\.store: a text names a SQLite file"),
        ({"store": {"index": "Log*"}}, r"events\.store\.index: expected lower-case"),
        ({"store": {"index": "log", "spol": "s"}}, 'Did you mean "spool"'),
        ({"store": {"index": "log", "key": "hunter2"}}, "`key` needs at least 32"),
        ({"store": {"index": "log", "dead_after": "1s"}}, "at least 2s"),
        ({"store": {"index": "ubi"}, "ubi_index": "ubi_events"}, "would read the log's own indexes"),
    ],
)
def test_a_bad_shared_store_is_refused_by_key(tmp_path, events, message):
    with pytest.raises(RerankError, match=message) as failure:
        load_config(write_config(tmp_path, events=events, opensearch=CLUSTER))
    assert "hunter2" not in str(failure.value)


def test_a_shared_store_takes_the_clusters_credentials_only_to_that_cluster(tmp_path):
    def cluster(**store):
        config = load_config(write_config(tmp_path, events={"store": store}, opensearch=CLUSTER))
        found = config.log.store.cluster(config.opensearch)
        return found.url, found.index, found.username, found.password.get_secret_value()

    assert cluster(index="log") == ("https://search:9200", "log", "ana", "hunter2")
    assert cluster(index="log", url="https://logs:9200") == ("https://logs:9200", "log", None, "")
