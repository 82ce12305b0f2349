"""Training on a real Ray cluster of two nodes, against one machine."""

import json
import os
import socket
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks.ray_nodes import killing, two_nodes
from rerank_server import RerankError, load_model
from rerank_trainer import extras, tuning
from rerank_trainer.datasets.feature_files import write_feature_file
from rerank_trainer.distributed.connecting import _check_reachable, ray_workers
from rerank_trainer.fitting import RunOptions
from rerank_trainer.lambdamart.params import Params
from rerank_trainer.learners import train_model
from rerank_trainer.neural.params import NeuralParams
from tests.distributed.samples import awkward
from tests.evaluation.in_process import run, run_json

TRAIN, VALID = awkward(), awkward(900, seed=1)
DATA = ("--data", "train.parquet")


@pytest.fixture(scope="module")
def cluster():
    with two_nodes() as found:
        yield found


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_feature_file(TRAIN, Path("train.parquet"))
    write_feature_file(VALID, Path("valid.parquet"))


def test_trials_and_folds_give_what_they_give_on_one_machine(cluster):
    for verb, words in {"tune": ("--trials", 3), "train": ("--stream",)}.items():
        common = (verb, *DATA, *words, "--folds", 2, "--method", "rankboost", "--n-estimators", 5)
        alone, shared = (
            run_json(*common, "--out", verb),
            run_json(*common, "--out", "ray", "--ray-workers", 2),
        )
        assert shared["metrics"] == alone["metrics"] != {}
    assert json.loads(Path("ray.trials.json").read_text()) == json.loads(Path("tune.trials.json").read_text())


def test_a_search_in_waves_resumes_in_mid_wave(cluster):
    def trials(name, n_trials):
        fixed = Params(n_estimators=3)
        return list(tuning.search(TRAIN, [(TRAIN, VALID)], fixed, n_trials, Path(name), None, workers))[
            -1
        ].trials

    with ray_workers() as workers:
        trials("broken", 13)  # past Optuna's random start
        assert trials("broken", 15) == trials("whole", 15)


def test_tasks_run_side_by_side_and_a_lost_one_runs_again(cluster, tmp_path):
    def meet(own, other):
        if own == "a" and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        (tmp_path / own).touch()
        deadline = time.monotonic() + 60
        while not (tmp_path / other).exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return own, (tmp_path / other).exists()

    def refuse():
        raise RerankError("Just these words.")

    with ray_workers() as workers:
        assert list(workers.starmap(meet, ["ab", "ba"])) == [("a", True), ("b", True)]
        with pytest.raises(RerankError, match=r"^Just these words\.$"):
            list(workers.starmap(refuse, [()]))
        with pytest.raises(RerankError, match="no room"):
            list(replace(workers, n_threads=3, timeout_s=1).starmap(refuse, [()]))


def test_trees_are_those_of_one_machine_though_a_worker_is_killed(cluster):
    params = Params(n_estimators=12, tradeoff="mix:relevance=2,click=1")
    start = train_model(TRAIN, None, Params(n_estimators=2))
    options, notes = RunOptions(init_model=start), []
    alone = train_model(TRAIN, VALID, params, options)
    progress, killed = killing(cluster, "BoostingWorker", after=5)
    with ray_workers(note=notes.append) as workers:
        shared = train_model(TRAIN, VALID, params, replace(options, workers=workers, progress=progress))
    assert killed == [5] and "worker was lost" in notes[0]
    assert shared.version == alone.version and shared.facts == alone.facts


def test_ray_train_gives_the_network_of_one_machine(cluster):
    params, counts = NeuralParams(epochs=3, hidden=[8], device="cpu"), []
    with ray_workers() as workers:
        shared = train_model(TRAIN, VALID, params, RunOptions(workers=workers, progress=counts.append))
    alone = train_model(TRAIN, VALID, params).score(VALID.features)
    assert sum(counts) == 3 and np.std(shared.score(VALID.features) - alone) < 0.01 * np.std(alone)


def test_losing_a_node_for_good_keeps_a_checkpoint_that_one_machine_finishes(cluster, monkeypatch):
    from rerank_trainer.distributed.workers import Workers
    from rerank_trainer.lambdamart.lesson import Lesson

    common = ("train", *DATA, "--valid", "valid.parquet", "--stream", "--n-estimators", 30)
    trees_of, n_grown = Lesson.trees_of, []

    def watched(lesson, grown, categories):
        n_grown.append(len(grown.n_nodes))
        if sum(n_grown) > 1 and cluster.worker_nodes:
            cluster.remove_node(next(iter(cluster.worker_nodes)))
            # Only from now on, since on a busy machine finding room at the start takes longer than this.
            hurried = property(lambda workers: vars(workers)["timeout_s"] / 100)
            monkeypatch.setattr(Workers, "timeout_s", hurried, raising=False)
        return trees_of(lesson, grown, categories)

    monkeypatch.setattr(Lesson, "trees_of", watched)
    with pytest.raises(
        RerankError, match=r"After 1 s,.* no room for 2 workers.* resumes from .*m\.checkpoint"
    ):
        run(*common, "--out", "m", "--ray-workers", 2, "--ray-timeout", 100)
    assert 0 < sum(n_grown) < 30
    run_json(*common, "--out", "m")
    assert sum(n_grown) == 30
    run_json(*common, "--out", "unbroken")
    assert load_model("m").version == load_model("unbroken").version


def test_a_wrong_address_or_an_absent_extra_is_named(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(RerankError, match=r"No Ray cluster answers at 127\.0\.0\.1"):
            _check_reachable(f"127.0.0.1:{closed.getsockname()[1]}")
    for address in ("ray://127.0.0.1:1", "127.0.0.1", "127.0.0.1:port"):
        with pytest.raises(RerankError, match="expected auto, or the HOST:PORT"):
            _check_reachable(address)
    monkeypatch.setitem(extras._MODULES, "ray", ("no_such_module",))
    with pytest.raises(RerankError, match=r'pip install "\.\[ray\]"'):
        run("train", *DATA, "--out", "m", "--ray-workers", 2)
