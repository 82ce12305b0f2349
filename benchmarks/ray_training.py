"""LambdaMART on a Ray cluster of two local nodes, with one thread each. It needs Linux.

memory: Runs `rerank train` on one machine and on the cluster. A process's memory for data is its peak
    resident size, less its peak in the same run on 10,000 rows.
kill: Sends SIGKILL to a worker in mid-run, of LambdaMART and of a network. A version is a model's hash.
speed: Times trees of 64 leaves beside xgboost's distributed training on the same nodes and shards. Bytes are
    all that cross the loopback interface, with headers and Ray's own messages, so run nothing else.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.generated import mslr_shaped
from benchmarks.generated_files import mslr_shaped_file
from benchmarks.learners import ndcg_at_10
from benchmarks.machine import cache_folder, cpu_name, print_table
from benchmarks.ray_nodes import killing, processes_of, two_nodes
from rerank_server import load_model
from rerank_trainer.datasets.dataset import RankingDataset, even_cuts
from rerank_trainer.distributed.connecting import ray_workers
from rerank_trainer.fitting import RunOptions
from rerank_trainer.lambdamart.params import Params
from rerank_trainer.learners import train_model
from rerank_trainer.neural.params import NeuralParams

ROWS = {"memory": 4_000_000, "kill": 50_000, "speed": 1_000_000}
UNSAMPLED = {"subsample": 1, "max_features": 1, "n_thresholds": 255}
LEAFWISE, DEPTHWISE = {"grow_policy": "lossguide", "max_leaves": 64, "max_depth": 0}, {"max_depth": 6}

# The trees so far, the seconds and the bytes.
Marks = list[tuple[int, float, int]]


def train(data: Path, n_trees: int, cluster: Any = None) -> tuple[str, float, list[float]]:
    """Return the model's version, and the peak megabytes of the command and of each worker."""
    nodes, peaks = cluster.list_all_nodes() if cluster else [], {}
    with tempfile.TemporaryDirectory() as folder:
        words = [
            "train",
            "--data",
            data,
            "--stream",
            "--n-estimators",
            n_trees,
            "--out",
            f"{folder}/m",
            "--json",
        ]
        words += ["--ray-address", cluster.address] if cluster else ["--threads", 1]
        command = [Path(sys.executable).with_name("rerank"), *map(str, words)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            while process.poll() is None:
                workers = [each for node in nodes for each in processes_of(node, "BoostingWorker")]
                for pid in (process.pid, *(each.pid for each in workers)):
                    with suppress(OSError, TypeError):  # it has just ended
                        peaks[pid] = int(
                            re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
                        )
                time.sleep(0.5)
            printed, notes = process.communicate()
        assert process.returncode == 0 and printed.startswith("{"), printed + notes
        own = peaks.pop(process.pid)
        return (
            load_model(f"{folder}/m").version,
            own * 1024 / 1e6,
            [each * 1024 / 1e6 for each in peaks.values()],
        )


def memory_rows(cluster: Any, data: Path, small: Path, n_trees: int) -> Iterator[list[str]]:
    train_model(mslr_shaped(1000), None, Params(n_estimators=1))  # so that no measured run compiles
    (_, idle, _), (version, peak, _) = train(small, 2), train(data, n_trees)
    yield ["One machine", version, f"{peak:.0f}", f"{(whole := peak - idle):.0f}", "100%"]
    (_, idle, idles), (version, peak, peaks) = train(small, 2, cluster), train(data, n_trees, cluster)
    for name, own, empty in zip(
        ("Caller", "Worker 1", "Worker 2"), [peak, *peaks], [idle, *idles], strict=True
    ):
        yield [name, version, f"{own:.0f}", f"{own - empty:.0f}", f"{(own - empty) / whole:.0%}"]


def kill_rows(cluster: Any, data: RankingDataset, n_trees: int, methods: list[str]) -> Iterator[list[str]]:
    runs = {
        "lambdamart": (Params(n_estimators=n_trees), "BoostingWorker", n_trees // 4),
        "neural": (NeuralParams(epochs=10, device="cpu"), "RayTrainWorker", 2),
    }
    test = mslr_shaped(50_000, seed=1)
    for params, title, after in map(runs.get, methods):
        progress, killed = killing(cluster, title, after)
        with ray_workers() as workers:
            shared = train_model(data, None, params, RunOptions(workers=workers, progress=progress))
        models = {
            "one machine": train_model(data, None, params),
            f"killed after {killed[0]} {params.unit}": shared,
        }
        for name, model in models.items():
            yield [f"{params.title}, {name}", model.version, f"{ndcg_at_10(test, model.score):.4f}"]


def mark(marks: Marks, n_new: int) -> None:
    n_bytes = int(re.search(r"\blo:\s*(\d+)", Path("/proc/net/dev").read_text())[1])
    marks.append((n_new + (marks[-1][0] if marks else 0), time.perf_counter(), n_bytes))


def ours(
    data: RankingDataset, n_trees: int, workers: Any, n_jobs: int, **settings: Any
) -> tuple[Marks, Callable]:
    marks: Marks = []
    params = Params(n_estimators=n_trees, max_leaves=64, learning_rate=0.1, **settings)
    options = RunOptions(workers=workers, n_jobs=n_jobs, progress=lambda n_new: mark(marks, n_new))
    return marks, train_model(data, None, params, options).score


def xgboost_shard(shard: RankingDataset, n_trees: int, settings: dict, peers: dict) -> tuple[Marks, Any]:
    import xgboost

    marks: Marks = []

    class Marking(xgboost.callback.TrainingCallback):
        def after_iteration(self, *_: object) -> bool:
            mark(marks, 1)
            return False

    with xgboost.collective.CommunicatorContext(**peers):
        assert xgboost.collective.get_world_size() == 2
        qid = np.repeat(np.arange(shard.n_queries), shard.sizes)
        matrix = xgboost.QuantileDMatrix(shard.features, shard.labels, qid=qid, nthread=1)
        params = {"objective": "rank:ndcg", "eta": 0.1, "nthread": 1, **settings}
        return marks, xgboost.train(params, matrix, n_trees, callbacks=[Marking()])


def theirs(data: RankingDataset, n_trees: int, workers: Any, settings: dict) -> tuple[Marks, Callable]:
    from xgboost.tracker import RabitTracker

    (tracker := RabitTracker(2, "127.0.0.1")).start()
    first, middle, stop = even_cuts(data.offsets, 2)
    shards = (data.between(first, middle), data.between(middle, stop))
    jobs = [(shard, n_trees, settings, tracker.worker_args()) for shard in shards]
    (marks, booster), _ = workers.starmap(xgboost_shard, jobs)
    tracker.wait_for()
    return marks, booster.inplace_predict


def speed_rows(n_rows: int, n_trees: int, chosen: list[str]) -> Iterator[list[str]]:
    data, test = mslr_shaped(n_rows), mslr_shaped(100_000, seed=1)
    with ray_workers() as workers:
        runs = {
            "Ours, one machine, 1 thread": lambda: ours(data, n_trees, None, 1),
            "Ours, one machine, 2 threads": lambda: ours(data, n_trees, None, 2),
            "Ours, 2 workers": lambda: ours(data, n_trees, workers, 2),
            "Ours, 2 workers, nothing sampled": lambda: ours(data, n_trees, workers, 2, **UNSAMPLED),
            "xgboost, 2 workers, best leaf first": lambda: theirs(data, n_trees, workers, LEAFWISE),
            "xgboost, 2 workers, depth 6": lambda: theirs(data, n_trees, workers, DEPTHWISE),
        }
        for name, run in runs.items():
            if not any(part in name for part in chosen):
                continue
            marks, score = run()
            n_timed, seconds, n_bytes = np.subtract(marks[-1], marks[0])  # so without loading and binning
            yield [
                name,
                f"{seconds / n_timed * 1e3:.0f}",
                f"{n_bytes / n_timed / 1e6:.1f}",
                f"{ndcg_at_10(test, score):.4f}",
            ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["memory", "kill", "speed"])
    parser.add_argument("--rows", type=int, help=f"by default {ROWS}")
    parser.add_argument("--trees", type=int, default=20)
    parser.add_argument("--methods", nargs="+", default=["lambdamart", "neural"], help="for kill")
    parser.add_argument("--learners", nargs="+", default=[""], help="for speed: parts of the rows' names")
    parser.add_argument("--folder", type=Path, default=cache_folder(), help="for the generated files")
    args = parser.parse_args()
    n_rows = args.rows or ROWS[args.part]
    print(f"{cpu_name()}; {n_rows:,} rows of 136 features, {args.trees} trees")
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])  # so that workers find this module
    with two_nodes(200 + (0 if args.part == "memory" else n_rows // 1000)) as cluster:
        if args.part == "memory":
            data, small = (mslr_shaped_file(args.folder, each) for each in (n_rows, 10_000))
            header, rows = (
                ["Process", "Version", "Peak MB", "MB for data", "Share"],
                memory_rows(cluster, data, small, args.trees),
            )
        elif args.part == "kill":
            header, rows = (
                ["Run", "Version", "NDCG@10"],
                kill_rows(cluster, mslr_shaped(n_rows), args.trees, args.methods),
            )
        else:
            header, rows = (
                ["Learner", "ms a tree", "MB a tree", "NDCG@10"],
                speed_rows(n_rows, args.trees, args.learners),
            )
        print_table(header, rows)


if __name__ == "__main__":
    main()
