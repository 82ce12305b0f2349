"""What an experiment adds to a request, beside an empty gRPC round trip, and a large report's time."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import grpc
import msgspec
import numpy as np

from benchmarks import experiment_world as world
from benchmarks.machine import cache_folder, cpu_name, print_table
from rerank_server import Reranker
from rerank_server.config import load_config
from rerank_server.core.events import Event
from rerank_server.core.request import FieldValues
from rerank_server.core.wire import decode_request, encode_request
from rerank_server.experiments.store import Impression
from rerank_server.experiments.weight_model import VERSION, WeightModel
from rerank_trainer.experiments.candidates import generate_searches

N_HITS, N_REQUESTS, N_ROUNDS = 100, 2000, 7
ALL_FOUR = {"relevance": 0.6, "diversity": 0.2, "freshness": 0.1, "fairness": 0.1}
BANDIT = {"context": ["device"], "choices": world.CHOICES}
ARMS = {
    "Fixed 0.7 / 0.2 / 0.1": {"weights": world.FIXED},
    "Fixed, all four objectives": {"weights": ALL_FOUR},
    "Weight model": {"contextual": {"model": "weights"}},
    "Bandit, default grid": {"bandit": {"context": ["device", "query.type", "time.of_day"]}},
}
REPORTED = {
    "fixed": {"share": 0.34, "weights": world.FIXED},
    "other": {"share": 0.33, "weights": ALL_FOUR},
    "learned": {"share": 0.33, "bandit": BANDIT},
}
ECHO = """
import grpc, sys
from concurrent.futures import ThreadPoolExecutor
echo = grpc.method_handlers_generic_handler("e", {"e": grpc.unary_unary_rpc_method_handler(lambda m, _: m)})
server = grpc.server(ThreadPoolExecutor(4), [echo])
print(server.add_insecure_port("127.0.0.1:0"), flush=True)
server.start()
sys.stdin.read()
"""


def write_config(folder: Path, arms: dict) -> Path:
    objectives = world.OBJECTIVES | {"fairness": {"field": "studio"}}
    written = {
        "objectives": objectives,
        "query_types": {"news": ["latest"]},
        "experiment": {"name": "e", "arms": arms},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "rerank.yaml").write_bytes(msgspec.json.encode(written))
    return folder / "rerank.yaml"


def timed(call, inputs) -> tuple[float, float]:
    """Return the median time, and the CPU time of all this process's threads per call, in microseconds."""
    times, cpu = [], time.process_time()
    for each in inputs:
        started = time.perf_counter()
        call(each)
        times.append(time.perf_counter() - started)
    time.sleep(0.1)  # so that the log's last write is counted
    return 1e6 * np.median(times), 1e6 * (time.process_time() - cpu) / len(inputs)


def overhead(folder: Path) -> None:
    rng = np.random.default_rng(0)
    rerankers = {"plain": Reranker({})}
    for at, (name, arm) in enumerate(ARMS.items()):
        tokens = {
            token: rng.random(4).tolist() for token in ("device=mobile", *(f"topic{n}" for n in range(40)))
        }
        WeightModel(VERSION, [*world.CHOICES.values()], ["device"], [0.0] * 4, tokens).save(
            folder / str(at) / "weights"
        )
        config = load_config(write_config(folder / str(at), {"arm": {"share": 1, **arm}}))
        rerankers[name] = Reranker.from_config(config)
        rerankers[name].warm_up()
    messages = []
    for search, _ in generate_searches(config, rng, world.NOW_MS, n_candidates=N_HITS):
        counts = rng.integers(1, 4, N_HITS).astype(np.int32)
        genres = FieldValues(counts, [f"genre {n}" for n in rng.integers(20, size=counts.sum())])
        studios = FieldValues(
            np.ones(N_HITS, np.int32), [f"studio {n}" for n in rng.integers(15, size=N_HITS)]
        )
        fields = {**search.fields, ("genre", "text"): genres, ("studio", "text"): studios}
        messages.append(encode_request(replace(search, fields=fields, context={"device": "mobile"}, size=10)))

    with subprocess.Popen(
        [sys.executable, "-c", ECHO], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as server:
        echo = grpc.insecure_channel(f"127.0.0.1:{int(server.stdout.readline())}").unary_unary("/e/e")
        rounds = []
        for turn in range(N_ROUNDS):
            requests = [
                replace(
                    decode_request(messages[n % len(messages)]),
                    user_id=f"u{turn}-{n}",
                    query_id=f"{turn:018}{n:018}",
                )
                for n in range(N_REQUESTS)
            ]
            rounds.append(
                [
                    timed(echo, [b""] * N_REQUESTS),
                    *(timed(each.rank, requests) for each in rerankers.values()),
                ]
            )
    (trip, _), plain, *found = np.median(rounds, 0)
    for each in rerankers.values():
        each.close()
    print(
        f"{cpu_name()}. {N_HITS} hits. Empty gRPC round trip: {trip:.0f} µs. Plain rank: {plain[0]:.0f} µs."
    )
    print_table(
        ("Arm", "Added, µs", "Of a round trip", "Added CPU with the log's thread, µs", "Of a round trip"),
        (
            [name, *(text for added in each - plain for text in (f"{added:.0f}", f"{added / trip:.2f}"))]
            for name, each in zip(ARMS, found, strict=True)
        ),
    )


def write_log(path: Path, n_impressions: int) -> None:
    """A million users over 30 days, in writes of 100 impressions, with clicks on 40% of them."""
    config, now_ms, rng = load_config(path), world.NOW_MS, np.random.default_rng(0)
    with Reranker({}, config, clock=lambda: now_ms) as reranker:
        reranker.warm_up()
        arms = [reranker.experiment.arm_of(f"u{n}") for n in range(n_impressions // 5)]
    users, pages = (
        rng.integers(2**63, size=len(arms)).tolist(),
        rng.integers(10**7, size=(5000, 10)).astype(str).tolist(),
    )
    with closing(config.open_store(lambda: now_ms)) as store:
        for first in range(0, n_impressions, 100):
            now_ms = world.NOW_MS + 30 * 86_400_000 * first // n_impressions
            impressions, events = [], []
            for at, (user, page, rank) in enumerate(
                rng.integers([len(arms), len(pages), 25], size=(100, 3)).tolist(), first
            ):
                choices, query_id = arms[user].policy.choices, f"{at:036}"
                impressions.append(
                    Impression(
                        query_id,
                        now_ms,
                        users[user],
                        users[user] ^ page,
                        f"some query {page}",
                        experiment="e",
                        phase=1,
                        arm=arms[user].name,
                        model="ltr",
                        model_version="0123456789ab",
                        weights=choices[at % len(choices)].spelling,
                        probability=1 / len(choices),
                        context={"device": world.DEVICES[user % 3]},
                        shown=pages[page],
                        ild=page / 5001,
                        latency_us=300 + rank,
                    )
                )
                if rank < 10:
                    events.append(Event("click", query_id, pages[page][rank], now_ms + 5000))
            store.add_impressions(impressions)
            store.add_events(events)
            if first % 100_000 == 0:
                store.expire(0)


def report_time(n_impressions: int, prepare_only: bool) -> None:
    path = write_config(cache_folder() / f"experiment-{n_impressions}", REPORTED)
    if not (done := path.with_name("done")).exists():
        path.with_name("events.db").unlink(missing_ok=True)
        write_log(path, n_impressions)
        done.touch()
    if prepare_only:
        return
    command = [Path(sys.executable).with_name("rerank"), "experiment", "report", "--config", path, "--json"]
    started = time.perf_counter()
    report = msgspec.json.decode(
        subprocess.check_output([*command, "--report", path.with_name("report.html")])
    )
    size = path.with_name("events.db").stat().st_size
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(
        f"{cpu_name()}. {report['n_searches']:,} generated impressions and {report['events']['used']:,} "
        f"clicks fill {size / 1e9:.1f} GB. The report took {seconds:.1f} s and {peak / 2**20:.1f} GiB."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("request", "report"))
    parser.add_argument("--impressions", type=int, default=5_000_000)
    parser.add_argument(
        "--prepare", action="store_true", help="only write the log, which is kept for later runs"
    )
    arguments = parser.parse_args()
    if arguments.what == "report":
        report_time(arguments.impressions, arguments.prepare)
        return
    with tempfile.TemporaryDirectory() as folder:
        overhead(Path(folder))


if __name__ == "__main__":
    main()
