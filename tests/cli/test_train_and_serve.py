import os
import re
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

from rerank_server import Client, load_model
from tests.commands import RERANK, refusal, rerank, running
from tests.rankings import learnable, write_letor


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    write_letor(folder / "train.txt", *learnable())
    rerank(
        "train",
        "--data",
        "train.txt",
        "--out",
        "ltr",
        "--n-estimators",
        30,
        "--monotone",
        "f1=1, f2=-1",
        cwd=folder,
    )
    return folder


def test_a_trained_model_is_served(folder):
    X = learnable(seed=1)[0][:20]
    with (
        running("serve", "--model", "ltr", "--grpc-port", 0, cwd=folder) as server,
        Client(server["grpc"], timeout_ms=60_000) as client,
    ):
        ranking = client.rerank("", features=X)
    model = load_model(folder / "ltr")
    assert np.array_equal(ranking.scores, model.score(X)[ranking.order]) and ranking.model == "ltr"
    assert (model.forest.n_trees, model.facts["params"]["monotone"]) == (30, {"f1": 1, "f2": -1})


def test_a_port_in_use_gives_one_message(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal(
            "serve", "--model", "ltr", "--grpc-port", taken.getsockname()[1], cwd=folder
        )


@pytest.mark.parametrize(
    "args, message",
    [
        (["serve", "--model", "train.txt"], "train.txt: cannot use this model"),
        (["serve"], "rerank.yaml: cannot read the config"),
        (["train", "--data", "train.txt"], "--out"),
        (["train", "--data", "train.txt", "--out", "train.txt/new"], "no writable folder"),
        (
            ["train", "--data", "train.txt", "--valid", "train.txt", "--out", "new"],
            "only queries to be trained",
        ),
        (["train", "--out", "new"], "--judgments"),
        (["train", "--data", "absent.txt", "--out", "new"], "absent.txt"),
        (["train", "--data", "train.txt", "--out", "."], "something other than a model"),
        (["train", "--data", "train.txt", "--out", "new", "--max-leaves", 1], "max_leaves"),
    ],
)
def test_a_mistake_gives_one_message_and_writes_nothing(folder, args, message):
    assert message in refusal(*args, cwd=folder)
    assert sorted(path.name for path in folder.iterdir()) == ["ltr", "train.txt"]


def test_ctrl_c_leaves_a_checkpoint_and_no_model(folder, tmp_path):
    command = [RERANK, "train", "--data", folder / "train.txt", "--out", "ltr", "--n-estimators", "100000"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        env=os.environ | {"TTY_COMPATIBLE": "1", "TERM": "xterm"},
    ) as process:
        shown = b""
        while not re.search(rb"[1-9]\d*/100000", re.sub(rb"\x1b\[[\d;]*m", b"", shown)):
            shown += (more := process.stderr.read1())
            assert more, shown
        process.send_signal(signal.SIGINT)
        assert b"resumes" in process.stderr.read() and process.wait() == 130
    assert [path.name for path in tmp_path.iterdir()] == ["ltr.checkpoint"]
    assert load_model(next((tmp_path / "ltr.checkpoint").iterdir())).forest.n_trees > 0


@pytest.mark.parametrize(
    "args, unwanted",
    [
        (["--help"], "cyclopts numba numpy polars"),
        (["train", "--help"], "numba numpy polars torch"),
        (["train", "--data", "train.txt", "--out", "ltr"], "sklearn polars scipy.stats"),
    ],
)
def test_commands_load_only_what_they_need(folder, tmp_path, args, unwanted):
    (tmp_path / "train.txt").write_bytes((folder / "train.txt").read_bytes())
    done = subprocess.run(
        [sys.executable, "-X", "importtime", RERANK, *args],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "rerank_cli" in loaded and not loaded & set(unwanted.split())


@pytest.mark.parametrize("n_features", [5, 7])
def test_a_file_with_other_features_is_refused(folder, tmp_path, n_features):
    other = write_letor(tmp_path / "other.txt", *learnable(n_features=n_features))
    assert f"has {n_features} features and the model 6" in refusal(
        "evaluate", "--data", other, "--model", folder / "ltr"
    )


def test_train_and_evaluate_agree_when_the_largest_label_is_in_training(tmp_path):
    X, y, qid = learnable()
    write_letor(tmp_path / "all.txt", X, np.r_[50, y[1:]], qid)
    (tmp_path / "split.csv").write_text("query_id,split\n" + "".join(f"{n},test\n" for n in range(60, 90)))
    data = ("--data", "all.txt", "--split", "split.csv")
    trained = rerank("train", *data, "--out", "ltr", "--n-estimators", 3, cwd=tmp_path)
    evaluated = rerank("evaluate", *data, "--model", "ltr", cwd=tmp_path)
    assert trained["metrics"]["test"]["rankers"]["model"] == pytest.approx(evaluated["rankers"]["ltr"])
    assert "its own split" in refusal("train", *data, "--out", "ltr", "--test-share", 0.5, cwd=tmp_path)
