"""A scorer that waits for the test stands in for a busy machine."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rerank_server import Client, Reranker
from rerank_server.api.v1 import rerank_pb2 as pb
from rerank_server.api.v1.rerank_pb2_grpc import RerankServiceStub
from rerank_server.core.cpus import usable_cpus
from rerank_server.scoring.scorer import Scores
from rerank_server.transport.admission import SLOW_QUEUE
from rerank_server.transport.grpc_server import serving
from tests.serving.stumps import DOCUMENTS, paying
from tests.waiting import eventually

OK, REFUSED = grpc.StatusCode.OK, grpc.StatusCode.RESOURCE_EXHAUSTED


class Held:
    version, heads = "held", ()

    def __init__(self, is_slow=False):
        self.is_slow, self.release, self.begun = is_slow, threading.Event(), []

    def score(self, request):
        self.begun.append(request.query)
        assert self.release.wait(60)
        return Scores(np.zeros(len(request.ids), np.float32))

    def warm_up(self):
        pass


def burst(channel, n, **options):
    return [
        RerankServiceStub(channel).Rerank.future(pb.RerankRequest(query=str(at)), **options)
        for at in range(n)
    ]


def test_every_burst_is_cut_to_the_queue_and_health_checks_still_answer():
    with (
        serving(Reranker(held := Held()), threads=2, queue=30) as address,
        grpc.insecure_channel(address) as channel,
    ):
        for _ in range(3):
            calls = burst(channel, 60)
            eventually(lambda calls=calls: sum(call.done() for call in calls) >= 28)
            check = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
            assert check.status == health_pb2.HealthCheckResponse.SERVING
            held.release.set()
            codes = [call.code() for call in calls]
            assert set(codes) == {OK, REFUSED} and 2 <= codes.count(OK) <= 32
            held.release.clear()


def test_a_request_that_expired_in_the_queue_is_never_scored(caplog):
    with (
        serving(Reranker(held := Held(is_slow=True)), threads=1) as address,
        grpc.insecure_channel(address) as channel,
    ):
        (first,) = burst(channel, 1)
        eventually(lambda: held.begun)
        assert {call.code() for call in burst(channel, 1, timeout=3)} == {grpc.StatusCode.DEADLINE_EXCEEDED}
        eventually(lambda: "deadline passed" in caplog.text)
        held.release.set()
        assert first.code() == OK
    assert held.begun == ["0"]


def test_slow_requests_cannot_block_fast_ones():
    reranker = Reranker({"text": (held := Held(is_slow=True)), "trees": paying(1)})
    n_admitted = min(2, usable_cpus()) + SLOW_QUEUE
    with (
        serving(reranker, threads=2) as address,
        grpc.insecure_channel(address) as channel,
        Client(address) as client,
    ):
        calls = burst(channel, 40)
        eventually(lambda: sum(call.done() for call in calls) == 40 - n_admitted)
        assert client.rerank("", DOCUMENTS, model="trees").ids == ["dear", "cheap"]
        held.release.set()
        assert [call.code() for call in calls].count(OK) == n_admitted


def test_stopping_lets_running_requests_end():
    held = Held()
    with ThreadPoolExecutor(1) as caller:
        with serving(Reranker(held)) as address:
            call = caller.submit(Client(address).rerank, "", DOCUMENTS)
            eventually(lambda: held.begun)
            threading.Timer(0.3, held.release.set).start()
        assert call.result().ids == ["cheap", "dear"]


def test_an_unforeseen_error_stays_on_the_server_and_is_logged_with_the_query_id(caplog):
    held = Held()
    held.score = lambda request: {}["a secret"]
    with serving(Reranker(held)) as address, Client(address) as client, pytest.raises(ValueError) as refusal:
        client.rerank("", DOCUMENTS, query_id="q-77")
    assert "INTERNAL" in str(refusal.value) and "secret" not in str(refusal.value)
    assert caplog.records[-1].facts["query_id"] == "q-77" and "a secret" in caplog.text
