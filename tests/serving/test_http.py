import json

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rerank_server import Client
from rerank_server.api.v1 import rerank_pb2 as pb
from rerank_server.api.v1.rerank_pb2_grpc import EventServiceStub
from rerank_server.transport import screening
from rerank_server.transport.grpc_server import SERVICE
from tests.serving.calls import samples, worker_for
from tests.serving.stumps import DOCUMENTS, paying


@pytest.fixture
def server(tmp_path):
    with worker_for(paying(2, missing_shares=[0.01]), tmp_path) as server:
        yield server


def test_a_reply_has_coheres_shape(server):
    body = {
        "query": "q",
        "documents": DOCUMENTS,
        "top_n": 1,
        "return_documents": True,
        "model": "rerank-v3.5",
    }
    reply = server.http.post("/v1/rerank", json=body | {"query_id": "q1"}).json()
    assert (reply["id"], reply["meta"]["arm"], reply["meta"]["model"]) == ("q1", "default", "ltr")
    assert [(each["index"], each["document"]) for each in reply["results"]] == [(1, DOCUMENTS[1])]


def test_an_explained_result_adds_up_to_its_score(server):
    reply = server.http.post("/v1/rerank", json={"query": "", "documents": DOCUMENTS, "explain": True}).json()
    assert [reply["meta"]["base"] + each["explanation"]["price"] for each in reply["results"]] == [2, 0]


def body(documents="", more=""):
    return f'{{"query": "q", {more} "documents": [{documents}]}}'.encode()


@pytest.mark.parametrize(
    "content, status, message",
    [
        (b"", 400, "Cannot read the body"),
        (b'{"query": "\xff", "documents": []}', 400, "Cannot read the body"),
        (b'{"documents": []}', 400, "`query`"),
        (body("7"), 400, "documents[0]"),
        (body('{"price": "many"}'), 400, '"price" is "many"'),
        (body(f'{{"score": 1{"0" * 400}}}'), 400, ""),
        (body(more='"model": "lrt",'), 404, 'Did you mean "ltr"'),
        (body(",".join(["{}"] * 10_001)), 400, "10000"),
        (body('{"a": ' + "[" * 62 + "]" * 62 + "}"), 413, "nested more than 64"),
        (body('{"a": [' + "0," * 10**6 + "0]}"), 413, "over 1,000,000 values"),
        (body(more=f'"user_id": "{"u" * 1001}",'), 413, "limit is 1,000"),
        (body().replace(b'"q"', b'"%s"' % (b"q" * 100_001)), 413, "limit is 100,000"),
        (bytes(2**24 + 1), 413, "16 MiB"),
        (iter([bytes(2**23)] * 3), 413, "16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_gets_a_reason(server, content, status, message):
    reply = server.http.post("/v1/rerank", content=content)
    assert reply.status_code == status and message in reply.json()["message"]


def test_brackets_and_commas_in_text_count_for_nothing(server):
    documents = [{"text": '\\"[{,' * 400_000, "price": 11}]
    assert server.http.post("/v1/rerank", json={"query": "[" * 99, "documents": documents}).is_success


JSON = st.recursive(
    st.text() | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)
)


@given(JSON)
def test_the_screen_finds_the_depth_of_any_json(value):
    def depth(value):
        inner = value.values() if isinstance(value, dict) else value
        return 1 + max(map(depth, inner), default=0) if isinstance(value, list | dict) else 0

    assert screening._measure_json(screening._bytes(json.dumps(value).encode()))[1] == depth(value)


@given(st.lists(st.lists(st.text(), max_size=200), max_size=4), st.integers(0, 5))
def test_the_screen_counts_the_values_inside_fields(texts, n_ids):
    fields = [pb.Field(texts=each) for each in texts]
    content = pb.RerankRequest(
        ids=["1"] * n_ids, fields=fields, weights={"": 1.5}, time_ms=-1
    ).SerializeToString()
    found = screening._count_entries(
        screening._bytes(content), screening._nesting(pb.RerankRequest.DESCRIPTOR)
    )
    assert found == n_ids + len(texts) + sum(map(len, texts)) + 3 + 1


@pytest.mark.parametrize(
    "content, message",
    [
        (b"\xff\xff", "not a valid RerankRequest"),
        (pb.RerankRequest(columns=["a"] * 10_001).SerializeToString(), "10,001 columns"),
        (
            pb.RerankRequest(ids=["1"], columns=["a" * 1001], matrix=bytes(4)).SerializeToString(),
            "column's name",
        ),
        (pb.RerankRequest(fields=[pb.Field()]).SerializeToString() * 10_001, "10,001 fields"),
        (pb.RerankRequest(fields=[pb.Field(texts=[""] * 2000)]).SerializeToString() * 600, "over 1,000,000"),
        (
            pb.RerankRequest(context=dict.fromkeys(map(str, range(1001)), "")).SerializeToString(),
            "1,001 keys",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_message_past_a_limit_is_refused(server, content, message):
    with grpc.insecure_channel(server.grpc) as channel:
        call = channel.unary_unary(f"/{SERVICE}/Rerank").future(content)
        assert call.code() == grpc.StatusCode.INVALID_ARGUMENT and message in call.details()


def test_metrics_count_requests_stages_failures_and_fallbacks(server):
    with Client(server.grpc, timeout_ms=60_000) as client, grpc.insecure_channel(server.grpc) as channel:
        for _ in range(70):
            client.rerank("", DOCUMENTS)
        fallbacks = [pb.Fallback(reason="deadline_exceeded")] * 2 + [
            pb.Fallback(reason=f'"{n}\n') for n in range(99)
        ]
        EventServiceStub(channel).SendFallbacks(pb.SendFallbacksRequest(fallbacks=fallbacks))
    server.http.post("/v1/rerank", content=b"{")

    def value(name, **labels):
        return sum(sample.value for sample in samples(server.http, name, **labels))

    assert value("rerank_requests_total", transport="grpc", arm="default", model="ltr") == 70
    assert value("rerank_stage_seconds_bucket", stage="rank", le="+Inf") == 70
    assert value("rerank_failures_total", transport="http", reason="bad_request") == 1
    assert value("rerank_fallbacks_total", reason="deadline_exceeded") == 2
    assert (
        value("rerank_fallbacks_total") == 101 and len(samples(server.http, "rerank_fallbacks_total")) == 33
    )


@pytest.mark.parametrize("n_missing, counted", [(300, []), (4000, [4000])])
def test_values_missing_far_more_often_than_in_training_are_counted(server, n_missing, counted, caplog):
    with Client(server.grpc, timeout_ms=60_000) as client:
        client.rerank("", features=np.where(np.arange(10_000) < n_missing, np.nan, 1)[:, None])
    found = samples(server.http, "rerank_unusually_missing_values_total", model="ltr", feature="price")
    assert [sample.value for sample in found] == counted
    assert ('"price" is missing in 40% of hits' in caplog.text) == bool(counted)
