"""An experiment behind the plugin, on a real node."""

import json
import threading
from contextlib import contextmanager

import pytest
from opensearchpy import OpenSearch

from rerank_server import Reranker
from rerank_server.config import load_config
from rerank_server.experiments import ubi_follower
from rerank_server.scoring.scorer import Scores
from rerank_server.transport.grpc_server import serving
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.pipeline import deploy
from tests.evaluation.in_process import run_json
from tests.experiments.world import BANDIT, DOCUMENTS, FRESH, START_MS, World, event, logged, write_config
from tests.waiting import eventually

INDEX = "experiment-films"
ARMS = {
    "plain": {"share": 0.25},
    "fresh": {"share": 0.25, "weights": FRESH},
    "learned": {"share": 0.25, "bandit": BANDIT},
    "duel": {"share": 0.25, "interleave": ["plain", "fresh"]},
}


@pytest.fixture(scope="module")
def client(opensearch):
    client = OpenSearch(opensearch.url, timeout=60)
    client.indices.create(index=INDEX, body={"mappings": {"properties": {"published": {"type": "date"}}}})
    for document in DOCUMENTS:
        client.index(index=INDEX, id=document["id"], body=document)
    client.indices.refresh(index=INDEX)
    return client


def configured(folder, opensearch, timeout_ms=9000, **sections):
    cluster = {"url": opensearch.url, "index": INDEX}
    return load_config(
        write_config(folder, ARMS, opensearch=cluster, pipeline={"timeout_ms": timeout_ms}, **sections)
    )


@contextmanager
def deployed(config, models=None):
    with Reranker(models or {}, config) as reranker, serving(reranker) as address:
        deploy(Cluster(config), config, address)
        yield reranker


def search(client, user, start=0, explain=False, **params):
    body = {
        "query": {"function_score": {"field_value_factor": {"field": "score"}}},
        "from": start,
        "size": 5,
        "explain": explain,
        "ext": {"grpc_rerank": {"query": "film", "user_id": user, "time_ms": START_MS, **params}},
    }
    reply = client.search(index=INDEX, body=body, params={"search_pipeline": f"{INDEX}-rerank"})
    return reply["ext"]["grpc_rerank"], reply["hits"]["hits"]


def test_pages_join_in_every_arm_and_the_log_holds_what_was_shown(client, opensearch, tmp_path):
    config, seen = configured(tmp_path, opensearch), {}
    with deployed(config):
        for user in range(24):
            pages = [search(client, f"u{user}", start) for start in range(0, 20, 5)]
            assert len({hit["_id"] for _, hits in pages for hit in hits}) == 20
            for start, (outcome, hits) in zip(range(0, 20, 5), pages, strict=True):
                root = pages[0][0]["query_id"] if start else ""
                seen[outcome["query_id"]] = (outcome["arm"], start, root, [hit["_id"] for hit in hits])
    assert {arm for arm, *_ in seen.values()} == set(ARMS)
    assert {
        each.query_id: (each.arm, each.offset, each.page_of, each.shown) for each in logged(config)
    } == seen


def test_a_search_can_force_an_arm_or_weights_and_see_each_hits_parts(client, opensearch, tmp_path):
    with deployed(config := configured(tmp_path, opensearch)):
        outcome, hits = search(client, "qa", arm="fresh", explain=True)
        assert search(client, "qa", weights={"freshness": 1})[1][0]["_id"] == "d19"
        assert 'bad_request: No arm is named "frsh"' in search(client, "qa", arm="frsh")[0]["reason"]
    assert (outcome["arm"], outcome["weights"], hits[0]["_id"]) == ("fresh", FRESH, "d19")
    parts = {
        each["description"].split()[0]: each["value"]
        for each in hits[0]["_explanation"]["details"][0]["details"]
    }
    assert parts == pytest.approx({"relevance": 0, "freshness": 0.9 * 0.5 ** (1 / 7)})
    assert [each.left_out for each in logged(config)] == [True, True]


class Wordy:
    version, heads, is_slow = "1", (), False

    def __init__(self):
        self.awake = threading.Event()
        self.awake.set()

    def score(self, request):
        self.awake.wait(60)
        return Scores(-request.first_stage_scores, notes=("Read in a hurry.",))

    def warm_up(self):
        pass


def test_searches_that_fall_back_are_logged_in_their_users_arms(client, opensearch, tmp_path):
    config, model, users = configured(tmp_path, opensearch, 4000), Wordy(), [f"u{n}" for n in range(12)]
    with deployed(config, {"wordy": model}):
        outcomes = [search(client, user)[0] for user in users]
        assert outcomes[0]["notes"] == ["Read in a hurry."]
        model.awake.clear()
        late, _ = search(client, users[0])
        model.awake.set()
    missed = [search(client, user)[0] for user in users]
    with deployed(config):
        assert eventually(lambda: sum(bool(each.fallback) for each in logged(config)) == 13)
    fallbacks = {each.query_id: each for each in logged(config) if each.fallback}
    assert fallbacks[late["query_id"]].fallback == "deadline_exceeded"
    for served, outcome in zip(outcomes, missed, strict=True):
        found = fallbacks[outcome["query_id"]]
        assert (found.arm, found.fallback, found.shown) == (
            served["arm"],
            "unavailable",
            ["d0", "d1", "d2", "d3", "d4"],
        )


def test_a_weight_model_learns_from_judgments_which_queries_want_fresh_results(client, opensearch, tmp_path):
    rows = [
        f"{kind} film {n},{doc},1,{START_MS}"
        for n in range(60)
        for kind, doc in (("latest", "d19"), ("classic", "d0"))
    ]
    (tmp_path / "judgments.csv").write_text("\n".join(["query,doc_id,grade,query_time", *rows]))
    first_stage = {"function_score": {"field_value_factor": {"field": "score"}}}
    config = configured(tmp_path, opensearch, first_stage=first_stage)
    given = ("--config", config.path, "--judgments", tmp_path / "judgments.csv")
    held_out = run_json("experiment", "train", *given, "--out", tmp_path / "weights")["held_out"]
    assert held_out["model"] == 1 and held_out["best_single_choice"] < 0.8
    assert run_json("experiment", "simulate", *given, "--searches", 200)["n_searches"] == 200
    world = World(tmp_path, {"a": {"share": 1, "contextual": {"model": "weights"}}})
    assert [world.search("u", query).ids[0] for query in ("the latest", "a classic")] == ["d19", "d0"]


def test_freshness_reads_years_and_seconds_from_numeric_fields(client, opensearch, tmp_path):
    for name, dates in (("year", (2023, 2025)), ("seconds", (1_672_531_200, 1_735_689_600))):
        for date in dates:
            client.index(index=f"experiment-{name}", body={name: date}, refresh=True)
        objectives = {"freshness": {"field": name, "half_life": "1y"}}
        cluster = {"url": opensearch.url, "index": f"experiment-{name}"}
        config = load_config(
            write_config(
                tmp_path,
                opensearch=cluster,
                objectives=objectives,
                weights={"freshness": 1},
                pipeline={"timeout_ms": 9000},
            )
        )
        with deployed(config):
            body = {
                "search_pipeline": config.pipeline_name,
                "ext": {"grpc_rerank": {"query": "", "time_ms": 1_735_689_600_000}},
            }
            hits = client.search(index=cluster["index"], body=body)["hits"]["hits"]
        assert [hit["_score"] for hit in hits] == pytest.approx([1, 0.25], abs=0.01)


def test_each_new_event_in_ubis_index_is_stored_once_by_two_workers(
    client, opensearch, tmp_path, monkeypatch
):
    monkeypatch.setattr(ubi_follower, "PAGE_SIZE", 4)
    client.indices.create(
        index="experiment-ubi", body={"settings": {"number_of_shards": 2, "refresh_interval": -1}}
    )
    for query_id, moment in (("long ago", "2024-06-15T00:00:00Z"), ("just now", "2025-06-15T15:00:00Z")):
        client.index(
            index="experiment-ubi", body=event(query_id, "d0") | {"timestamp": moment}, routing="one"
        )
    config, now_ms = configured(tmp_path, opensearch, events={"ubi_index": "experiment-ubi*"}), START_MS
    workers = [Reranker({}, config, clock=lambda: now_ms) for _ in range(2)]
    sent = ["just now"]
    for index in ("", "experiment-ubi", "experiment-ubi-2", ""):
        for _ in range(15 * bool(index)):
            sent.append(f"q{len(sent)}")
            # A browser's clock may be years out.
            client.index(index=index, body=event(sent[-1], "d1") | {"timestamp": "2019-01-01T00:00:00Z"})
        client.index(index="experiment-ubi", body={"not": "an event"})
        now_ms += 10_000
        for worker in workers:
            worker.experiment.catch_up()
    lines = b"".join(batch.lines for batch in config.open_store().read("events")).splitlines()
    assert sorted(json.loads(line)["query_id"] for line in lines) == sorted(sent)


def test_an_event_index_that_appears_later_is_read_from_its_start(client, opensearch, tmp_path):
    config = configured(
        tmp_path, opensearch, events={"ubi_index": "experiment-later", "ubi_poll_every": "50ms"}
    )
    with Reranker({}, config) as reranker:
        reranker.warm_up()
        store = config.open_store()
        assert eventually(lambda: store.snapshot("ubi/experiment-later").revision >= 2)
        ranking = reranker.rerank("q", DOCUMENTS, user_id="u")
        client.index(index="experiment-later", body=event(ranking.query_id, "d3"))
        assert eventually(lambda: list(store.read("events")))
    assert run_json("experiment", "report", "--config", config.path)["events"]["used"] == 1
