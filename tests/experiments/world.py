"""A config, some documents and a clock that tests move by hand."""

import json

import msgspec

from rerank_server import Reranker
from rerank_server.config import load_config
from rerank_server.experiments.store import Impression

START_MS = 1_750_000_000_000
RELEVANT, FRESH = {"relevance": 1.0}, {"relevance": 0.1, "freshness": 0.9}
# The more relevant, the older.
DOCUMENTS = [
    {"id": f"d{n}", "score": 20 - n, "published": START_MS - (20 - n) * 86_400_000, "genre": "ab"[n // 10]}
    for n in range(20)
]
OBJECTIVES = {"freshness": {"field": "published", "half_life": "7d"}, "diversity": {"fields": ["genre"]}}
BANDIT = {
    "context": ["device"],
    "choices": {"relevant": RELEVANT, "fresh": FRESH},
    "reward_window": "10s",
    "update_every": "5s",
}


def write_config(folder, arms=None, name="trial", **sections):
    experiment = (
        {"experiment": {"name": name, "arms": arms, **sections.pop("experiment", {})}} if arms else {}
    )
    folder.mkdir(exist_ok=True)
    (folder / "events.db-key").write_text("0" * 32)  # a bandit's draws depend on it
    (folder / "rerank.yaml").write_text(json.dumps({"objectives": OBJECTIVES, **experiment, **sections}))
    return folder / "rerank.yaml"


def event(query_id, doc, action="click", **attributes):
    return {
        "action_name": action,
        "query_id": query_id,
        "event_attributes": {"object": {"object_id": doc}, **attributes},
    }


class Clock:
    now_ms = START_MS

    def __call__(self):
        return self.now_ms


def page(query_id, key=1, **fields):
    return Impression(query_id, 0, 77, key, "q", **fields)


def ids(batches):
    return [json.loads(line)["query_id"] for batch in batches for line in batch.lines.splitlines()]


def logged(config):
    store = config.open_store()
    lines = b"".join(batch.lines for batch in store.read("impressions"))
    store.close()
    return msgspec.json.Decoder(Impression).decode_lines(lines)


class World:
    """Each call of `worker` stands for another process on the same store."""

    def __init__(self, folder, arms=None, **sections):
        self.config, self.now_ms = load_config(write_config(folder, arms, **sections)), START_MS
        self.workers = []
        self.reranker = self.worker()

    def worker(self):
        self.workers.append(Reranker({}, self.config, clock=lambda: self.now_ms))
        return self.workers[-1]

    def search(self, user="", query="q", on=None, size=5, **options):
        return (on or self.reranker).rerank(
            query, DOCUMENTS, user_id=user, time_ms=self.now_ms, size=size, **options
        )

    def wait(self, seconds):
        for worker in self.workers:
            worker.experiment.catch_up()
        self.now_ms += int(seconds * 1000)
        for worker in self.workers:
            worker.experiment.catch_up()

    def logged(self):
        self.wait(0)
        return logged(self.config)


def sent(store):
    """Do a writer's chores, heartbeat first and last, as its threads would."""
    chores = store.chores(dict)
    for chore in [*chores[1:], *chores]:
        while chore.step():
            pass
    return store
