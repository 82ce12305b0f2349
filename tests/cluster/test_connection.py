"""Access and failures, against a small real HTTP server that answers as it is told."""

import base64
import json
import ssl
import threading
from contextlib import contextmanager, nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme

from rerank_server import RerankError
from rerank_server.config import load_config
from rerank_trainer.cluster import connection

WHOLE = {"status": 200, "_shards": {"total": 2, "successful": 2, "failed": 0}}


@pytest.fixture
def answering(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "RETRY_PAUSES_SECONDS", (0, 0))
    monkeypatch.setattr("rerank_server.core.cluster.RETRY_PAUSES_SECONDS", (0, 0))

    @contextmanager
    def answering(*replies, tls=None, **settings):
        """Yield a cluster and the requests that it made. The last reply repeats."""
        requests = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                requests.append((self.headers, self.rfile.read(int(self.headers["Content-Length"])).decode()))
                reply = replies[min(len(requests), len(replies)) - 1]
                self.send_response(reply if isinstance(reply, int) else 200)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(
                    json.dumps({"error": "no"} if isinstance(reply, int) else {"responses": reply}).encode()
                )

        with HTTPServer(("127.0.0.1", 0), Handler) as server:
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
            (tmp_path / "rerank.yaml").write_text(
                json.dumps({"opensearch": {"url": url, "index": "a", **settings}})
            )
            try:
                yield connection.Cluster(load_config(tmp_path / "rerank.yaml")), requests
            finally:
                server.shutdown()

    return answering


def search(cluster, n_searches=1):
    return cluster.search_each([{"size": n} for n in range(n_searches)], keep=[])


def test_basic_auth(answering):
    with answering([WHOLE], username="ana", password="p:ß") as (cluster, requests):
        search(cluster)
    assert base64.b64decode(requests[0][0]["Authorization"].removeprefix("Basic ")) == "ana:p:ß".encode()


def test_aws_signatures(answering, monkeypatch, tmp_path):
    variables = {
        "ACCESS_KEY_ID": "KEY",
        "SECRET_ACCESS_KEY": "secret",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": str(tmp_path / "none"),
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    with answering([WHOLE], aws={"region": "eu-west-1"}) as (cluster, requests):
        search(cluster)
    credential = (
        requests[0][0]["Authorization"].removeprefix("AWS4-HMAC-SHA256 Credential=").partition(",")[0]
    )
    assert credential == f"KEY/{requests[0][0]['X-Amz-Date'][:8]}/eu-west-1/es/aws4_request"


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"ca_cert": "ca.pem", "client_cert": "client.pem", "client_key": "client.key"}, None),
        ({"ca_cert": "ca.pem"}, "Cannot reach"),
        ({"client_cert": "client.pem", "client_key": "client.key"}, "certificate verify failed"),
        ({"ca_cert": "absent.pem"}, "no file"),
    ],
)
def test_tls_checks_both_sides(answering, tmp_path, settings, message):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.configure_trust(tls)
    tls.verify_mode, client = ssl.CERT_REQUIRED, authority.issue_cert("client.test")
    for name, pem in {
        "ca.pem": authority.cert_pem,
        "client.pem": client.cert_chain_pems[0],
        "client.key": client.private_key_pem,
    }.items():
        pem.write_to_path(tmp_path / name)
    with (
        pytest.raises(RerankError, match=message) if message else nullcontext(),
        answering([WHOLE], tls=tls, **settings) as (cluster, _),
    ):
        assert search(cluster) == [WHOLE]


def test_a_busy_cluster_is_asked_again_for_what_it_rejected_only(answering):
    busy = {"status": 429, "error": {"type": "rejected_execution_exception"}}
    with answering(429, [WHOLE | {"n": 0}, busy, WHOLE | {"n": 2}], [WHOLE | {"n": 1}]) as (
        cluster,
        requests,
    ):
        assert [reply["n"] for reply in search(cluster, 3)] == [0, 1, 2]
    assert requests[-1][1] == '{}\n{"size": 1}\n'


@pytest.mark.parametrize(
    "reply, message",
    [
        (401, "refused access"),
        (429, "answered 429"),
        ([{"status": 429, "error": {"reason": "queue is full"}}], "queue is full"),
        (
            [{"status": 400, "error": {"reason": "outer", "caused_by": {"reason": "inner"}}}],
            "failed: outer: inner",
        ),
        ([WHOLE | {"timed_out": True}], "partial"),
        ([WHOLE | {"_shards": {"total": 2, "successful": 1, "failed": 0}}], "not available"),
        ([WHOLE | {"_shards": {"failed": 1, "failures": [{"reason": {"reason": "disk"}}]}}], "partial: disk"),
    ],
)
def test_no_failure_passes_silently(answering, reply, message):
    with answering(reply) as (cluster, _), pytest.raises(RerankError, match=message):
        search(cluster)


def test_a_gateways_failure_is_tried_again_for_a_read_and_never_for_a_write(answering):
    with answering(504, 503, [WHOLE]) as (cluster, requests):
        assert search(cluster) == [WHOLE] and len(requests) == 3
    with answering(504, [WHOLE]) as (cluster, requests), pytest.raises(RerankError, match="answered 504"):
        cluster.call("POST", "/_plugins/_ml/connectors/_create", {"name": "once"})
    assert len(requests) == 1
