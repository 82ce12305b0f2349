import asyncio
import socket
import subprocess
import sys
from decimal import Decimal

import grpc
import numpy as np
import pandas as pd
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from rerank_server import AsyncClient, Client, Reranker, RerankError
from rerank_server.api.v1 import rerank_pb2 as pb
from rerank_server.api.v1.rerank_pb2_grpc import RerankServiceStub
from rerank_server.core.errors import FeatureMismatchError, UnknownModelError
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.trees.forest import Forest
from rerank_server.core.trees.model import TreeModel
from rerank_server.transport.grpc_server import SERVICE, serving
from tests.serving.stumps import stump
from tests.waiting import free_port


@pytest.fixture(scope="module")
def reranker():
    """Scores 2 for a price above 10 and 1 for the query in the title, less 1."""
    forest = Forest.from_trees([stump(0, 10, 0, 2), stump(1, 0.5, 0, 1)], n_features=2, base=-1)
    features = FeatureSet.from_json(
        {"price": {"field": "offer.price"}, "named": {"overlap": "title"}}, "test"
    )
    return Reranker({"ltr": TreeModel(forest, features), "bare": TreeModel(forest, ["x", "y"])})


@pytest.fixture(scope="module")
def address(reranker):
    with serving(reranker) as address:
        yield address


@pytest.fixture(params=["in process", "over gRPC"])
def caller(request, reranker, address):
    with Client(address) as client:
        yield reranker if request.param == "in process" else client


DOCUMENTS = [
    {"id": "plain", "score": 1},
    {"id": "named", "score": 4, "title": "Lamp"},
    {"id": 7, "score": 2, "offer": {"price": 11}},
    {"id": "tied", "score": 3, "offer": {"price": 10}},
]


def test_documents_are_ordered_and_ties_keep_their_order(caller):
    ranking = caller.rerank("lamp", DOCUMENTS, query_id="q1")
    assert (ranking.ids, ranking.scores.tolist()) == (["7", "named", "plain", "tied"], [1, 0, -1, -1])
    assert (ranking.query_id, ranking.model, ranking.explanation) == ("q1", "ltr", None)


def test_the_async_client_answers_many_calls_at_once_and_raises_the_same_errors(address):
    async def calls():
        async with AsyncClient(address) as client:
            rankings = await asyncio.gather(
                *(client.rerank(query, DOCUMENTS) for query in ["lamp", "x"] * 10)
            )
            with pytest.raises(UnknownModelError, match='Did you mean "ltr"'):
                await client.rerank("lamp", DOCUMENTS, model="lrt")
            with pytest.raises(RerankError, match="keeps no event log"):
                await client.send_events([{"action_name": "click", "query_id": "q"}])
        return [ranking.ids[1] for ranking in rankings]

    assert asyncio.run(calls()) == ["named", "plain"] * 10


def test_the_first_stage_is_a_model(caller):
    assert caller.rerank("lamp", DOCUMENTS, model="first_stage").ids == ["named", "tied", "7", "plain"]


@pytest.mark.parametrize(
    "given",
    [
        {"features": [[0, 1], [11, 0]]},
        {"features": {"y": [1, 0], "x": [0, 11]}},
        {"features": {"y": ["1", "0"], "x": ["0.0", "11"], "unused": np.zeros(2, "M8[s]")}},
        {"features": {"x": [-3, Decimal(11)], "y": [1, pd.NA]}, "query_id": 5, "time_ms": 1.7e12},
        {"documents": [{"x": 0, "y": 1}, {"x": 11, "y": None}]},
    ],
)
def test_ready_made_features_by_position_or_name(caller, given):
    ranking = caller.rerank("", model="bare", **given)
    assert (ranking.order.tolist(), ranking.scores.tolist()) == ([1, 0], [1, 0])


def test_an_explanation_gives_values_and_contributions(caller):
    explanation = caller.rerank("lamp", DOCUMENTS, explain=True).explanation
    assert (explanation.features, explanation.base) == (("price", "named"), 0.5)
    assert explanation.values[2].tolist() == pytest.approx([11, np.nan], nan_ok=True)
    assert explanation.contributions[2].tolist() == [1, -0.5]


@pytest.mark.parametrize("model", ["ltr", "bare", "first_stage"])
def test_an_empty_list_works(caller, model):
    assert caller.rerank("lamp", [], model=model, explain=True).ids == []


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"documents": DOCUMENTS, "model": "lrt"}, UnknownModelError, 'Did you mean "ltr"'),
        ({"documents": DOCUMENTS, "model": "bare"}, FeatureMismatchError, 'needs the feature "x"'),
        ({"features": [[1, 2, 3]], "model": "bare"}, RerankError, "row of 2 features"),
        ({"features": {"x": ["many"], "y": [1]}, "model": "bare"}, RerankError, '"x" is "many"'),
        ({"documents": ["text"]}, RerankError, "must be a dict"),
        ({"documents": [{}], "model": "first_stage"}, RerankError, "finite `score`"),
    ],
)
def test_a_bad_call_says_why(caller, options, error, message):
    with pytest.raises(error, match=message):
        caller.rerank("lamp", **options)


def ints(*values):
    return np.array(values, "<i4").tobytes()


@pytest.mark.parametrize(
    "parts",
    [
        {"columns": ["x", "y"], "matrix": bytes(12)},
        {"columns": ["x", "x"], "matrix": bytes(16)},
        {"matrix": bytes(17)},
        {"first_stage_scores": bytes(4)},
        {"fields": [pb.Field(path="a", counts=ints(0, 0))]},
        {"fields": [pb.Field(path="a", kind=pb.Field.KIND_NUMBER, counts=ints(1, 9), numbers=bytes(16))]},
        {"fields": [pb.Field(path="a", kind=pb.Field.KIND_NUMBER, counts=ints(-9, 10), numbers=bytes(8))]},
        {"fields": [pb.Field(path="a", kind=pb.Field.KIND_TEXT, counts=ints(1, 1), texts=["x"])]},
        {"ids": ["1"] * 10_001},
    ],
)
def test_a_malformed_message_is_refused(address, parts):
    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as refusal:
        RerankServiceStub(channel).Rerank(pb.RerankRequest(**{"ids": ["1", "2"], **parts}))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_health_and_reflection(address):
    with grpc.insecure_channel(address) as channel:
        for service in ("", SERVICE):
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert reply.status == health_pb2.HealthCheckResponse.SERVING
        assert SERVICE in ProtoReflectionDescriptorDatabase(channel).get_services()


def test_a_port_in_use_is_an_error(reranker, address):
    with (
        pytest.raises(RerankError, match="already in use"),
        serving(reranker, port=int(address.split(":")[1])),
    ):
        pass


def test_a_stopped_server_is_named():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    with Client(address) as client, pytest.raises(RerankError, match=f"{address} gave UNAVAILABLE"):
        client.rerank("lamp", DOCUMENTS)


def test_nothing_compiles_once_the_server_is_ready():
    program = """
import numpy as np
from numba.core import event
from rerank_server import Client, Reranker
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.trees.model import TreeModel
from rerank_server.transport.grpc_server import serving
from tests.forests import random_forest
kinds = {"a": {"field": "a"}, "b": {"overlap": "t"}, "c": {"age": "d"}}
kinds |= {"d": {"field": "t", "categorical": True}}
forest = random_forest(np.random.default_rng(0), n_trees=4, n_leaves=400, n_features=4)
reranker = Reranker(TreeModel(forest, FeatureSet.from_json(kinds, "")))
with serving(reranker) as address, Client(address) as client:
    with event.install_recorder("numba:compiler_lock") as recorder:  # also taken to load from the cache
        for n in (0, 1, 200):
            client.rerank("a b", [{"a": 1, "t": "b", "d": "2020-01-01"}] * n, explain=True)
            client.rerank("", [{}] * n)
            client.rerank("", features=np.ones((n, 4)), explain=True)
    print(len(recorder.buffer))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "0\n"


def test_a_client_ignores_the_webs_proxy(address, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{free_port()}")
    with Client(address) as client:
        assert client.rerank("lamp", DOCUMENTS).ids[0] == "7"
