"""The route through ml-commons, against its documented requests and replies. The server is real."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from rerank_server.core.errors import RerankError
from rerank_server.core.model_store import save_model
from tests.evaluation.in_process import run, run_json
from tests.serving.calls import worker_for
from tests.serving.stumps import paying

EXAMPLES = Path(__file__).parents[2] / "plugin_config"
TOKEN, VENDOR = "a-token-of-some-length", r"^https://api\.vendor\.example/.*$"
TRUSTED = "plugins.ml_commons.trusted_connector_endpoints_regex"


def write_config(folder, url, http_url="https://rerank.example.com", **more):
    written = {"opensearch": {"url": url, "index": "products"}, "pipeline": {"http_url": http_url}, **more}
    (path := folder / "rerank.yaml").write_text(json.dumps(written))
    return path


def predict(http, connector, **parameters):
    """Fill in a connector as ml-commons does: text is escaped, and any other value is written as JSON."""
    (action,) = connector["actions"]
    values = {
        **{f"credential.{key}": value for key, value in connector["credential"].items()},
        **{
            f"parameters.{key}": json.dumps(value)[1:-1] if isinstance(value, str) else json.dumps(value)
            for key, value in parameters.items()
        },
    }

    def filled(template):
        return re.sub(r"\$\{(.+?)}", lambda found: values[found[1]], template)

    headers = {name: filled(value) for name, value in action["headers"].items()}
    path = action["url"].removeprefix("https://rerank.example.com")
    return http.request(action["method"], path, content=filled(action["request_body"]), headers=headers)


@pytest.fixture
def cluster():
    """Answers as a node with ml-commons does, and keeps what it was sent."""
    state = {"settings": {TRUSTED: [VENDOR]}, "pipelines": {}, "connectors": {}, "models": {}}
    plugins = [{"name": "opensearch-ml"}, {"name": "opensearch-neural-search"}]
    number = iter(range(100))

    def answer(method, path, body):
        match method, path.strip("/").split("/"):
            case "GET", ["_nodes", *_]:
                return {"nodes": {"n": {"name": "n", "version": "3.5.0", "plugins": plugins}}}
            case _, ["products", "_field_caps"]:
                return {"indices": ["products"], "fields": {"price": {"float": {"type": "float"}}}}
            case "GET", ["products", "_mapping"]:
                return {"products": {"mappings": {"properties": {"price": {"type": "float"}}}}}
            case "GET", ["products", "_settings", *_]:
                return {"products": {"settings": {}}}
            case "GET", ["_cluster", "settings"]:
                return {"defaults": state["settings"]}
            case "PUT", ["_cluster", "settings"]:
                state["settings"] |= body["persistent"]
            case "GET", ["_search", "pipeline"]:
                return state["pipelines"]
            case "PUT", ["_search", "pipeline", name]:
                state["pipelines"][name] = body
            case "POST", ["_plugins", "_ml", kind, "_create" | "_register"]:
                state[kind][made := f"id-{next(number)}"] = body
                return {f"{kind[:-1]}_id": made}
            case "DELETE", ["_plugins", "_ml", kind, made]:
                del state[kind][made]
            case _:
                assert path.endswith("/_undeploy"), (method, path)
        return {"acknowledged": True}

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            content = self.rfile.read(int(self.headers.get("content-length", 0)))
            reply = answer(self.command, self.path.partition("?")[0], json.loads(content or "null"))
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_PUT = do_POST = do_DELETE = respond

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", state
        server.shutdown()


def test_the_example_is_what_deploy_would_send_and_a_dry_run_shows_no_token(tmp_path):
    config = write_config(tmp_path, "http://localhost:9200", server={"token": TOKEN})
    shown = json.loads(run("deploy", "--dry-run", "--config", config)[1])
    assert shown == json.loads((EXAMPLES / "stock-pipeline.json").read_text())


@pytest.mark.parametrize("trusted", [[VENDOR], VENDOR, json.dumps([VENDOR])])
def test_deploy_sets_up_a_connector_that_gets_scores_in_the_hits_own_order(tmp_path, cluster, trusted):
    (url, state), model = cluster, paying(2)
    state["settings"][TRUSTED] = trusted
    save_model(model, tmp_path / "ltr")
    sections = {
        "features": {"price": {"field": "price"}},
        "models": {"ltr": "ltr"},
        "server": {"token": TOKEN},
    }
    for _ in range(2):
        deployed = run_json("deploy", "--config", write_config(tmp_path, url, **sections))
    ((connector_id, connector),) = state["connectors"].items()
    assert {name: each["connector_id"] for name, each in state["models"].items()} == {
        deployed["model_id"]: connector_id
    }
    inference, by_field, _ = state["pipelines"]["products-rerank"]["response_processors"]
    assert inference["ml_inference"]["model_id"] == deployed["model_id"]
    vendor, ours = state["settings"][TRUSTED]
    assert vendor == VENDOR and re.match(ours, connector["actions"][0]["url"])
    assert not re.match(ours, "https://rerank.example.com.other.example/v1/score")

    sources = [{"price": 1}, {"price": 99}, {}, {"price": 50, "note": "${credential.token}"}]
    params = {"query": '{"a": "}, \\"documents\\": []"}', "user_id": 7, "query_id": "s1"}
    with worker_for(model, tmp_path, token=TOKEN) as server:
        reply = predict(server.http, connector, params=params, documents=sources).json()
    (outputs,) = inference["ml_inference"]["output_map"]
    written = {field: reply[key] for field, key in outputs.items()}
    assert written.pop(by_field["rerank"]["by_field"]["target_field"]) == [2.0, 4.0, 1.0, 3.0]
    assert written == {"rerank_query_id": "s1", "rerank_arm": "default"}


def test_deploy_leaves_the_opening_of_private_addresses_to_the_administrator(tmp_path, cluster):
    config = write_config(tmp_path, cluster[0], "http://10.0.0.7:8080", weights={"relevance": 1})
    with pytest.raises(RerankError, match="private_ip_enabled"):
        run_json("deploy", "--config", config)
    assert cluster[1] == {"settings": {TRUSTED: [VENDOR]}, "pipelines": {}, "connectors": {}, "models": {}}


def test_coheres_connector_gets_every_document_back_with_a_decimal_score(tmp_path):
    connector = json.loads((EXAMPLES / "stock-cohere.json").read_text())["connector"]
    with worker_for(paying(1, {"field_length": "text"}), tmp_path) as server:
        reply = predict(server.http, connector, query='a "b"', documents=["", "word " * 11], top_n=2)
    assert '"results":[{"index":1,"relevance_score":1.0},{"index":0,"relevance_score":0.0}]' in reply.text
