import ssl

import grpc
import httpx
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rerank_server import Client, Reranker, RerankError
from rerank_server.transport.grpc_server import serving
from tests.commands import refusal
from tests.serving.calls import worker_for
from tests.serving.stumps import DOCUMENTS, paying

TOKEN, BODY = "sixteen-characters-or-more", {"query": "", "documents": DOCUMENTS}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "rerank.invalid"])
def test_only_loopback_is_open_to_anyone(host):
    with pytest.raises(RerankError, match=r"Set server\.token"), serving(Reranker(paying(1)), host=host):
        pass


def test_a_token_guards_all_but_the_health_checks(tmp_path, caplog):
    with worker_for(paying(1), tmp_path, token=TOKEN) as server:
        for token in (None, TOKEN[:-1], TOKEN + "x"):
            headers = {"authorization": f"Bearer {token}"} if token else {}
            with Client(server.grpc, token=token) as client:
                for call in (
                    lambda: client.rerank("", DOCUMENTS),
                    client.reload,
                    lambda: client.send_events([]),
                ):
                    with pytest.raises(RerankError, match="UNAUTHENTICATED"):
                        call()
            for method, path in (("POST", "/v1/rerank"), ("POST", "/v1/events"), ("GET", "/metrics")):
                assert server.http.request(method, path, json=BODY, headers=headers).status_code == 401
        with Client(server.grpc, token=TOKEN) as client:
            assert client.rerank("", DOCUMENTS).ids == ["dear", "cheap"]
        assert server.http.post(
            "/v1/rerank", json=BODY, headers={"authorization": f"bearer {TOKEN}"}
        ).is_success
        assert server.http.get("/ready").is_success
        with grpc.insecure_channel(server.grpc) as channel:
            assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
    assert "needs its token" in caplog.text and TOKEN[:-1] not in caplog.text


def test_a_page_of_another_site_cannot_call_a_loopback_server(tmp_path):
    with worker_for(paying(1), tmp_path) as server:
        for headers in ({"origin": "https://shop.invalid"}, {"host": "rebound.invalid"}, {"host": "[broken"}):
            assert server.http.post("/v1/rerank", json=BODY, headers=headers).status_code == 401
        assert server.http.post("/v1/rerank", json=BODY, headers={"origin": server.url}).is_success


def test_mutual_tls_admits_only_its_authoritys_callers(tmp_path):
    def written(name, authority, identity):
        issued = authority.issue_cert(identity)
        issued.cert_chain_pems[0].write_to_path(tmp_path / f"{name}.crt")
        issued.private_key_pem.write_to_path(tmp_path / f"{name}.key")
        return tmp_path / f"{name}.crt", tmp_path / f"{name}.key"

    (authority := trustme.CA()).cert_pem.write_to_path(ca := tmp_path / "ca.crt")
    cert, key = written("server", authority, "127.0.0.1")
    known, stranger = (
        written("known", authority, "node.invalid"),
        written("stranger", trustme.CA(), "node.invalid"),
    )

    def over_https(url, pair):
        context = ssl.create_default_context(cafile=ca)
        if pair:
            context.load_cert_chain(*pair)
        return httpx.post(f"{url}/v1/rerank", json=BODY, verify=context, trust_env=False)

    with worker_for(paying(1), tmp_path, tls={"cert": cert, "key": key, "client_ca": ca}) as server:
        with Client(server.grpc, tls=ca, client_cert=known) as client:
            assert client.rerank("", DOCUMENTS).ids == ["dear", "cheap"]
        assert over_https(server.url, known).json()["results"][0]["index"] == 1
        for options in ({}, {"tls": ca}, {"tls": ca, "client_cert": stranger}):
            with Client(server.grpc, **options) as client, pytest.raises(RerankError, match="UNAVAILABLE"):
                client.rerank("", DOCUMENTS)
        for pair in (None, stranger):
            with pytest.raises(httpx.TransportError):
                over_https(server.url, pair)
    with (
        pytest.raises(RerankError, match=r"server\.tls: cannot use"),
        serving(Reranker(paying(1)), tls={"cert": cert, "key": known[1]}),
    ):
        pass


@pytest.mark.parametrize("token", ["hunter2", "hunter2 has a space in it"])
def test_a_weak_token_is_refused_without_being_shown(token, tmp_path):
    (tmp_path / "rerank.yaml").write_text(f'server: {{token: "{token}"}}')
    message = refusal("serve", cwd=tmp_path)
    assert "server.token: use at least 16" in message and "hunter2" not in message
