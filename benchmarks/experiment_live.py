"""Three arms behind a real OpenSearch and two server workers, with generated documents and simulated users.

The contextual arm's weight model comes from a rehearsal on other simulated users. Midway the server is
restarted, and then every kind of user changes taste.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import urllib3
from opensearchpy import helpers

from benchmarks import experiment_world as world
from benchmarks.machine import print_table
from rerank_cli.local.node import local_opensearch
from rerank_server.config import Config, load_config
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.pipeline import deploy
from rerank_trainer.experiments.audience import Audience, Visit
from rerank_trainer.experiments.rehearsal import rehearse
from tests.commands import rerank, running

INDEX, N_USERS, BATCH, N_PIPELINES, LAST = "generated", 25_000, 25, 8, 500
BANDIT = {"context": ["device"], "choices": world.CHOICES, "reward_window": "500ms", "update_every": "250ms"}
ARMS = {
    "fixed": {"share": 0.34, "weights": world.FIXED},
    "contextual": {"share": 0.33, "contextual": {"model": "weights"}},
    "learned": {"share": 0.33, "bandit": BANDIT},
}


def write_config(path: Path, **sections) -> Config:
    path.write_text(json.dumps({"objectives": world.OBJECTIVES, **sections}))
    return load_config(path)


def train_weight_model(folder: Path, seed: int) -> None:
    pilot = {"name": "pilot", "arms": {"learned": {"share": 1, "bandit": BANDIT | {"floor": 0.3}}}}
    config = write_config(folder / "pilot.yaml", experiment=pilot, events={"store": "pilot.db"})
    rehearse(config, {}, world.audience(seed + 1, N_USERS), n_searches=5000, days=1, end_ms=world.NOW_MS)
    rerank("experiment", "train", "--config", config.path, "--out", folder / "weights")


def index(cluster: Cluster, users: Audience) -> None:
    types = {"topic": "keyword", "genre": "keyword", "published": "date", "score": "float"}
    cluster.call(
        "PUT",
        f"/{INDEX}",
        {"mappings": {"properties": {name: {"type": kind} for name, kind in types.items()}}},
    )
    documents = (
        {
            "_id": doc,
            "topic": request.query,
            "score": float(score),
            "published": int(published),
            "genre": genre,
        }
        for request, _ in users.searches
        for doc, score, published, genre in zip(
            request.ids,
            request.first_stage_scores,
            request.fields["published", "date"].values,
            request.fields["genre", "text"].values,
            strict=True,
        )
    )
    helpers.bulk(cluster.client, documents, index=INDEX, refresh=True)


@contextmanager
def served(config: Config) -> Iterator[str]:
    """Each pipeline has a connection of its own, so that the searches reach both workers."""
    with running(
        "serve", "--config", config.path, "--workers", 2, "--grpc-port", 0, "--http-port", 0
    ) as server:
        for n in range(N_PIPELINES):
            named = config.model_copy(
                update={"pipeline": config.pipeline.model_copy(update={"name": f"p{n}"})}
            )
            deploy(Cluster(config), named, server["grpc"])
        yield server["http"]


def search(users: Audience, visit: Visit) -> dict:
    request = users.request(visit)
    query = {
        "query": {"term": {"topic": request.query}},
        "field_value_factor": {"field": "score"},
        "boost_mode": "replace",
    }
    params = {
        "query": request.query,
        "user_id": request.user_id,
        "context": visit.context,
        "time_ms": request.time_ms,
    }
    return {
        "query": {"function_score": query},
        "_source": False,
        "search_pipeline": f"p{visit.search % N_PIPELINES}",
        "ext": {"grpc_rerank": params},
    }


def play(cluster: Cluster, url: str, users: Audience, n_searches: int) -> list[float]:
    """Return, for each of the bandit's searches, its expected reward as a share of the best choice's."""
    choices = list(world.CHOICES.values())
    values = {
        taste: world.expected_reward(each).mean(0)
        for taste, each in world.click_chances(users, choices).items()
    }
    picks = []
    for _ in range(n_searches // BATCH):
        visits, events = [users.visit() for _ in range(BATCH)], []
        replies = cluster.search_each([search(users, each) for each in visits], keep=("hits.hits._id", "ext"))
        for visit, reply in zip(visits, replies, strict=True):
            outcome, ids = reply["ext"]["grpc_rerank"], users.searches[visit.search].request.ids
            order = np.array([ids.index(hit["_id"]) for hit in reply["hits"]["hits"]])
            events += users.events(visit, order, outcome["query_id"])
            if outcome.get("arm") == "learned":
                picks.append(
                    values[visit.taste][choices.index(outcome["weights"])] / values[visit.taste].max()
                )
        # A new connection each time, so that either worker may take the events.
        stored = urllib3.request("POST", f"{url}/v1/events", json=events, headers={"connection": "close"})
        assert stored.json() == {"n_stored": len(events)}
    return picks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    users, started = world.audience(seed, N_USERS), time.monotonic()
    with tempfile.TemporaryDirectory() as scratch, local_opensearch() as node:
        train_weight_model(folder := Path(scratch), seed)
        sections = {"opensearch": {"url": node.url, "index": INDEX}, "pipeline": {"timeout_ms": 2000}}
        config = write_config(folder / "rerank.yaml", experiment={"name": "live", "arms": ARMS}, **sections)
        index(cluster := Cluster(config), users)
        with served(config) as url:
            first = play(cluster, url, users, 30_000)
        report = rerank("experiment", "report", "--config", config.path)
        with served(config) as url:
            resumed = play(cluster, url, users, 1000)
            users.change_tastes()
            changed = play(cluster, url, users, 16_000)

    print(f"{report['n_searches']:,} searches. {report['verdict']['text']}")
    print(
        "Fallbacks:",
        sum(sum(arm["fallbacks"].values()) for arm in report["arms"].values()),
        "Events:",
        report["events"],
    )
    stretches = {
        **{
            f"Its searches {end - LAST + 1:,} to {end:,}": first[end - LAST : end]
            for end in (500, 1500, 5000)
        },
        f"Its first {len(resumed)} after a restart": resumed,
        **{
            f"{end - LAST + 1:,} to {end:,} after the change": changed[end - LAST : end]
            for end in (500, 1500, 5000)
        },
    }
    print_table(
        ("The bandit", "Best weights", "Of the best reward"),
        (
            (name, f"{np.equal(picks, 1).mean():.1%}", f"{np.mean(picks):.1%}")
            for name, picks in stretches.items()
        ),
    )
    print(f"The run took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
