"""Three replicas against one server, behind the plugin, while a replica, the learner and the store die.

One real OpenSearch answers the searches, and another keeps the log. Users are simulated, and each batch of
their events goes to a random replica, or to the next if that one does not answer.
"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import experiment_live as live
from benchmarks import experiment_world as world
from benchmarks.machine import cpu_name, print_table
from rerank_cli.local.home import NodeSpec
from rerank_cli.local.node import local_opensearch
from rerank_server.config import Config
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.pipeline import deploy
from tests.cluster.nodes import QUICK_START
from tests.cluster.replicas import Replica, free_port, learner_among, stored_events, tally
from tests.commands import rerank
from tests.serving.calls import eventually

LOG, LAST, N_USERS = "rerank-log", 2000, 100_000
BANDIT = live.BANDIT | {"reward_window": "2s", "update_every": "1s"}
EXPERIMENT = {"name": "live", "arms": {"learned": {"share": 1, "bandit": BANDIT}}}


class Traffic:
    """`in_doubt` are events that a replica may have stored before it died, and that were sent again."""

    def __init__(self, config: Config, servers: Sequence[Replica], seed: int) -> None:
        self._cluster, self._pipeline, self._servers = Cluster(config), config.pipeline_name, list(servers)
        self._users, self._rng = world.audience(seed, N_USERS), random.Random(seed)
        chances = world.click_chances(self._users, list(world.CHOICES.values()))
        self.values = {taste: world.expected_reward(each).mean(0) for taste, each in chances.items()}
        self.acknowledged, self.in_doubt, self.picks = Counter(), Counter(), []
        self.n_searches = self.n_fallbacks = 0
        deploy(self._cluster, config, ",".join(each.ready().grpc for each in servers))

    def play(self, goes_on: Callable[[], bool]) -> None:
        users, choices = self._users, list(world.CHOICES.values())
        while goes_on():
            visits, events = [users.visit() for _ in range(live.BATCH)], []
            searches = [live.search(users, each) | {"search_pipeline": self._pipeline} for each in visits]
            replies = self._cluster.search_each(searches, keep=("hits.hits._id", "ext"))
            for visit, reply in zip(visits, replies, strict=True):
                outcome, ids = reply["ext"]["grpc_rerank"], users.searches[visit.search].request.ids
                order = np.array([ids.index(hit["_id"]) for hit in reply["hits"]["hits"]])
                events += users.events(visit, order, outcome["query_id"])
                self.n_fallbacks += not outcome["reranked"]
                if outcome["reranked"]:
                    values = self.values[visit.taste]
                    self.picks.append(values[choices.index(outcome["weights"])] / values.max())
            self.n_searches += len(visits)
            while not self._rng.choice(self._servers).acknowledges(events):
                self.in_doubt += tally(events)
            self.acknowledged += tally(events)

    def play_until(self, n_searches: int) -> None:
        self.play(lambda: self.n_searches < n_searches)

    def play_during(self, name: str, fault: Callable[[], None]) -> None:
        started, first = time.monotonic(), self.n_searches
        with ThreadPoolExecutor(1) as pool:
            done = pool.submit(fault)
            self.play(lambda: not done.done())
            done.result()
        print(
            f"{name}: {time.monotonic() - started:.0f} s, searches {first:,} to {self.n_searches:,}",
            flush=True,
        )


def start(stack: ExitStack, folder: Path, url: str, **sections: Any) -> tuple[Config, Replica]:
    folder.mkdir()
    sections |= {"opensearch": {"url": url, "index": live.INDEX}, "pipeline": {"timeout_ms": 5000}}
    config = live.write_config(folder / "rerank.yaml", experiment=EXPERIMENT, **sections)
    stack.callback((server := Replica(folder)).stop)
    return config, server


def settled_report(config: Config) -> dict[str, Any]:
    time.sleep(8)  # for the last searches' reward window, and the learner's next step
    return rerank("experiment", "report", "--config", config.path)


def replicated(folder: Path, url: str, n_searches: int, seed: int) -> tuple[Traffic, dict[str, Any]]:
    (data := folder / "store").mkdir()
    data.chmod(0o777)  # under root, the node runs as another user
    spec = NodeSpec(
        settings={"path.data": str(data), "http.port": free_port()},
        has_our_plugin=False,
        jvm_options=QUICK_START,
    )
    with ExitStack() as nodes, ExitStack() as servers:
        store = nodes.enter_context(local_opensearch(spec))
        events = {"store": {"url": store.url, "index": LOG, "dead_after": "10s"}}
        configs, replicas = zip(
            *(start(servers, folder / name, url, events=events) for name in "abc"), strict=True
        )
        traffic = Traffic(configs[0], replicas, seed)

        def learner() -> Replica | None:
            return learner_among(replicas, store.url, LOG)

        def restart_a_replica() -> None:
            (other := next(each for each in replicas if each is not learner())).kill()
            other.start().ready()

        def restart_the_learner() -> None:
            victim.kill()
            killed_at = time.monotonic()
            eventually(lambda: time.sleep(0.2) or learner() not in (None, victim))
            print(f"Another replica learned after {time.monotonic() - killed_at:.0f} s, with dead_after: 10s")
            victim.start().ready()

        def restart_the_store() -> None:
            os.kill(store.pid, signal.SIGKILL)
            time.sleep(3)
            replicas[0].kill()  # with events in its spool
            replicas[0].start().ready()
            nodes.enter_context(local_opensearch(spec))

        traffic.play_until(n_searches // 20)
        traffic.play_during("A replica's restart", restart_a_replica)
        victim = eventually(learner)
        traffic.play_during("The learner's restart", restart_the_learner)
        traffic.play_during("The store's restart, and a replica's meanwhile", restart_the_store)
        traffic.play_until(max(n_searches, traffic.n_searches + 2 * LAST))
        report, stored = settled_report(configs[0]), stored_events(store.url, LOG)
    n_lost, extra = (traffic.acknowledged - stored).total(), stored - traffic.acknowledged
    n_doubled = (extra - traffic.in_doubt).total()
    print(
        f"Events acknowledged: {traffic.acknowledged.total():,}. Lost: {n_lost}. "
        f"Stored twice: {extra.total()}, of which the sender had not repeated {n_doubled}."
    )
    assert n_lost == n_doubled == 0
    return traffic, report


def alone(folder: Path, url: str, n_searches: int, seed: int) -> tuple[Traffic, dict[str, Any]]:
    with ExitStack() as stack:
        config, server = start(stack, folder / "alone", url)
        (traffic := Traffic(config, [server], seed)).play_until(n_searches)
        return traffic, settled_report(config)


def describe(traffic: Traffic, report: dict[str, Any]) -> dict[str, str]:
    bandit, picks = report["bandits"]["learned"], traffic.picks[-LAST:]
    cells = sorted(bandit["contexts"], key=lambda cell: cell["context"]["device"])
    return {
        "Searches": f"{traffic.n_searches:,}",
        "Fallbacks": f"{traffic.n_fallbacks:,}",
        "Searches in the report": f"{report['n_searches']:,}",
        "Read by the learner": f"{bandit['n_searches'] + bandit['n_capped']:,}",
        "Events used": f"{report['events']['used']:,} of {traffic.acknowledged.total():,}",
        **{
            f"Best for {cell['context']['device']}": (
                f"{cell['best']}: served {cell['probability'][cell['best']]:.0%}, "
                f"reward {cell['reward'][cell['best']]:.3f}"
            )
            for cell in cells
        },
        f"The last {LAST:,} searches, of the best reward": f"{np.mean(picks):.1%}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=10_000, help="At least this many.")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print(f"{cpu_name()}, {os.cpu_count()} cores")
    with (
        tempfile.TemporaryDirectory() as scratch,
        local_opensearch(NodeSpec(jvm_options=QUICK_START)) as node,
    ):
        (folder := Path(scratch)).chmod(0o755)
        config = live.write_config(folder / "index.yaml", opensearch={"url": node.url, "index": live.INDEX})
        live.index(Cluster(config), world.audience(options.seed, N_USERS))
        three = replicated(folder, node.url, options.searches, options.seed)
        one = alone(folder, node.url, three[0].n_searches, options.seed)
    columns = [describe(*each) for each in (three, one)]
    print_table(
        ("", "Three replicas", "One server"), ((key, *(each[key] for each in columns)) for key in columns[0])
    )
    best = [
        {cell["context"]["device"]: cell["best"] for cell in report["bandits"]["learned"]["contexts"]}
        for _, report in (three, one)
    ]
    names, values = list(world.CHOICES), one[0].values.values()
    truth = {device: names[each.argmax()] for device, each in zip(world.DEVICES, values, strict=True)}
    print(f"The simulated users' true best: {truth}")
    assert best[0] == best[1], "the policies differ"


if __name__ == "__main__":
    main()
