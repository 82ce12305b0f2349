"""Damages good input at random. A parser may accept it or raise RerankError, and nothing else.

RERANK_FUZZ_ROUNDS lengthens a run. NUMBA_BOUNDSCHECK=1 with a new NUMBA_CACHE_DIR checks the kernels too.
"""

import hashlib
import json
import os
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from rerank_server import Reranker, RerankError, load_model
from rerank_server.api.v1 import rerank_pb2 as pb
from rerank_server.config import Config
from rerank_server.core.documents import build_request
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.server_settings import ServerConfig
from rerank_server.core.trees.model import TreeModel
from rerank_server.core.wire import encode_ranking, encode_request
from rerank_server.transport import http_rerank, screening
from rerank_server.transport.failures import Failure
from rerank_server.transport.http_json import json_response
from rerank_server.transport.service import Service
from rerank_trainer.datasets.arrays import dataset_from_arrays
from rerank_trainer.datasets.feature_files import read_feature_file, write_feature_file
from tests.forests import random_forest
from tests.rankings import learnable, write_letor

N_ROUNDS = int(os.environ.get("RERANK_FUZZ_ROUNDS", 300))
STORED = Path(__file__).parents[1] / "stored"
TOKENS = [
    b"-1",
    b"0",
    b"1e999",
    b"nan",
    b"2147483648",
    b"9" * 25,
    b"\xff",
    b"\0",
    b"\n",
    b" ",
    b":",
    b"#",
    b'"',
    b"[",
    b"}",
]
VALUES = [
    None,
    True,
    -1,
    0,
    2**31,
    2**70,
    10**400,
    1e308,
    0.5,
    "",
    "x",
    "\ud800",
    "²",
    "9" * 5000,
    [],
    [[]],
    [None, 1],
    {},
    {"": {}},
]


def damaged_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randrange(len(content) + 1), rng.randrange(len(content) + 1)
        new = rng.choice(
            [b"", rng.randbytes(1), rng.choice(TOKENS), content[other : other + rng.randint(1, 40)]]
        )
        content[at : at + rng.choice([0, 1, 1, 1, len(new), 8])] = new
    return bytes(content)


def damaged_json(value, rng):
    if not (isinstance(value, list | dict) and value and rng.random() < 0.9):
        return rng.choice(VALUES)
    value, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = damaged_json(value[key], rng)
    return value


def fuzz(attempt):
    outcomes = Counter()
    for seed in range(N_ROUNDS):
        try:
            attempt(random.Random(seed))
            outcomes["accepted"] += 1
        except RerankError:
            outcomes["refused"] += 1
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            raise
    assert len(outcomes) == 2, "the damage is too heavy or too light to tell anything"


DOCUMENTS = [
    {
        "id": "a",
        "score": 2,
        "title": "Brass lamp",
        "offer": {"price": [3, 4.5]},
        "tags": ["x", "y"],
        "added": "2024-01-02",
    },
    {"id": 7, "score": 1.5, "title": "台灯", "offer": {"price": 9}, "tags": "x", "added": 1_700_000_000_000},
]
OPTIONS = {
    "context": {"hour": 3},
    "user_id": "u",
    "time_ms": 5,
    "weights": {"relevance": 1, "freshness": 1, "diversity": 1},
}
OPTIONS |= {"features": {"bm25": [1.0, None]}, "explain": True}


@pytest.fixture(scope="module")
def service():
    features = {
        "bm25": {"query": {"match_all": {}}}, "price": {"field": "offer.price"}, "age": {"age": "added"},
        "tag": {"field": "tags", "categorical": True}, "named": {"overlap": "title"},
        "hour": {"context": "hour"},
        "engine": {"first_stage": "score"}, "rank": {"relative": "price", "form": "z_score"},
    }  # fmt: skip
    forest = random_forest(np.random.default_rng(0), n_trees=5, n_leaves=9, n_features=8)
    objectives = {"freshness": {"field": "added", "half_life": "30d"}, "diversity": {"fields": ["tags"]}}
    model = TreeModel(forest, FeatureSet.from_json(features, "test"), {"missing_shares": [0] * 8})
    service = Service(Reranker(model, Config(objectives=objectives)), ServerConfig())
    service.fail = lambda transport, error, query_id="": throw(error)
    return service


def throw(error):
    raise error


def check_order(ranking):
    assert sorted(ranking.order.tolist()) == list(range(len(ranking.candidate_ids)))
    assert np.isfinite(ranking.scores).all() and (np.diff(ranking.scores) <= 0).all()
    return encode_ranking(ranking)


def test_grpc_requests(service):
    good = encode_request(build_request("lamp", DOCUMENTS, **OPTIONS)).SerializeToString(deterministic=True)

    def attempt(rng):
        content = damaged_bytes(good, rng)
        screening._count_entries(screening._bytes(content), screening._nesting(pb.RerankRequest.DESCRIPTOR))
        service.answer("grpc", lambda: screening.parse_request(content), check_order)

    fuzz(attempt)


def test_http_requests(service):
    good = {
        "query": "lamp",
        "documents": DOCUMENTS,
        "top_n": 2,
        "return_documents": True,
        "rank_fields": ["title"],
        **OPTIONS,
    }

    def attempt(rng):
        body = (
            json.dumps(damaged_json(good, rng)).encode()
            if rng.random() < 0.8
            else damaged_bytes(json.dumps(good).encode(), rng)
        )
        reply = http_rerank._rerank(service, body)
        assert not isinstance(reply, Failure)
        assert all(
            type(each["relevance_score"]) is float
            for each in json.loads(json_response(reply).body)["results"]
        )

    fuzz(attempt)


def check_model(path):
    model = load_model(path)
    rows = np.random.default_rng(0).normal(size=(20, len(model.feature_names))) * 9
    assert np.isfinite(model.score(rows)).all()
    model.explain(rows[:2]), model.importance(), Reranker(model).warm_up()


@pytest.mark.parametrize("name", ["model-1", "network-1", "blend-1"])
def test_model_folders(name, tmp_path):
    written = (STORED / name / "model.json").read_text()

    def attempt(rng):
        shutil.copytree(STORED / name, tmp_path, dirs_exist_ok=True)
        if (path := rng.choice(sorted(tmp_path.iterdir()))).suffix == ".json":
            path.write_text(json.dumps(damaged_json(json.loads(written), rng)))
            return check_model(tmp_path)
        before = path.read_bytes()
        if path.suffix == ".npz" and rng.random() < 0.8:
            arrays = dict(np.load(path))
            chosen = (
                arrays[rng.choice([key for key, array in arrays.items() if array.size])]
                .reshape(-1)
                .view(np.uint8)
            )
            chosen[rng.randrange(len(chosen))] = rng.choice([0, 1, 127, 128, 255])
            np.savez(path, **arrays)
        else:
            path.write_bytes(damaged_bytes(before, rng))
        checksums = (hashlib.sha256(each).hexdigest() for each in (before, path.read_bytes()))
        (tmp_path / "model.json").write_text(written.replace(*checksums))
        check_model(tmp_path)

    fuzz(attempt)


@pytest.mark.parametrize("ours", [False, True])
def test_letor_files(ours, tmp_path):
    X, y, qid = learnable(2, 3, 3)
    path = write_letor(tmp_path / "rows.txt", X, y, qid)
    if ours:
        write_feature_file(
            dataset_from_arrays(X, {"relevance": y, "click": y}, qid, y + 1, label_names=["click"]), path
        )
    good = path.read_bytes()

    def attempt(rng):
        path.write_bytes(damaged_bytes(good, rng))
        read = read_feature_file(path)
        assert (
            read.features.shape == (read.offsets[-1], len(read.feature_names))
            and np.isfinite(read.labels).all()
        )

    fuzz(attempt)


@pytest.mark.parametrize("date", ["²", "1700000000"])
def test_a_date_of_odd_digits_is_named(service, date):
    with service.reranker() as reranker, pytest.raises(RerankError, match=f'"added" is "{date}"'):
        reranker.rerank("", [DOCUMENTS[0], DOCUMENTS[1] | {"added": date}], **OPTIONS)


def test_damaged_facts_and_archives_are_named(tmp_path):
    shutil.copytree(STORED / "blend-1", tmp_path, dirs_exist_ok=True)
    written = json.loads((manifest := tmp_path / "model.json").read_text())
    manifest.write_text(json.dumps(written | {"facts": {"effects": [1, {}]}}))
    with pytest.raises(RerankError, match=r"facts, effects\.1"):
        load_model(tmp_path)
    content = bytearray((tmp_path / "forest.npz").read_bytes())
    content[content.index(b"PK\1\2") + 10] = 77  # the method of compression
    (tmp_path / "forest.npz").write_bytes(content)
    written["forest"][1]["arrays_sha256"] = hashlib.sha256(content).hexdigest()
    manifest.write_text(json.dumps(written))
    with pytest.raises(RerankError, match=r"forest\.npz is damaged"):
        load_model(tmp_path)
