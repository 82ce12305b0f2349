"""Text models through `rerank` and HTTP."""

import json
import socket
import subprocess
import sys
from urllib.request import Request, urlopen

import cohere
import pytest
import transformers

from rerank_server import Reranker, RerankError
from tests.commands import refusal, running
from tests.evaluation.in_process import run_json
from tests.text import tiny
from tests.text.samples import CROSS_ENCODER, DOCUMENTS, QUERY, STORED, TEXTS, scores_of

PORTS = ("--grpc-port", 0, "--http-port", 0)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """Exports go to a new folder, while downloads stay where they are."""
    from huggingface_hub.constants import HF_HOME

    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_coheres_client_works_unchanged_against_a_hub_name(exported, own_cache):
    expected = scores_of(Reranker(exported(CROSS_ENCODER)), QUERY, DOCUMENTS)
    best = sorted(range(len(TEXTS)), key=lambda at: -expected[at])[:3]
    with running("serve", "--model", CROSS_ENCODER, *PORTS) as server:
        old, new = (kind(api_key="any", base_url=server["http"]) for kind in (cohere.Client, cohere.ClientV2))
        asked = {"model": "rerank-v3.5", "query": QUERY, "top_n": 3}
        replies = [
            new.rerank(documents=TEXTS, **asked),
            new.rerank(documents=TEXTS, **asked | {"model": CROSS_ENCODER}),
            old.rerank(documents=[{"body": text} for text in TEXTS], rank_fields=["body"], **asked),
            old.rerank(documents=TEXTS, return_documents=True, **asked),
        ]
        with pytest.raises(cohere.BadRequestError, match='No document has the field "text"'):
            old.rerank(documents=[{"body": "a"}], **asked)
    for reply in replies:
        assert [result.index for result in reply.results] == best and best[0] == 1
        assert [result.relevance_score for result in reply.results] == pytest.approx(expected[best])
    assert replies[-1].results[0].document.text == TEXTS[1]


def test_the_stock_rerank_processors_request_gets_every_document_back_with_a_short_decimal():
    """It sends "" for an absent field, and casts each score to a Double."""
    body = {"query": QUERY, "documents": [*TEXTS, ""], "top_n": 7}
    with running("serve", "--model", STORED / "text-model-1", *PORTS) as server:
        asked = Request(
            f"{server['http']}/v1/rerank", json.dumps(body).encode(), {"content-type": "application/json"}
        )
        with urlopen(asked) as reply:
            results = json.load(reply, parse_float=str)["results"]
    assert sorted(each["index"] for each in results) == list(range(7))
    assert results[-1] == {"index": 6, "relevance_score": "-1.0"}
    assert all(len(each["relevance_score"].lstrip("-0.")) <= 10 for each in results)


def loaded_by(model):
    code = (
        "import sys, rerank_server; rerank_server.Reranker(sys.argv[1]).warm_up();"
        "print(*sorted({'torch', 'rerank_trainer', 'onnxruntime', 'tokenizers'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", code, model], capture_output=True, text=True, check=True)
    return done.stdout.split(), "Exporting" in done.stderr


def test_a_folder_is_exported_once_and_torch_never_enters_the_server(tmp_path, own_cache):
    tiny.bi_encoder(tmp_path / "in")
    assert loaded_by(tmp_path / "in") == (["onnxruntime", "tokenizers"], True)
    assert loaded_by(tmp_path / "in") == (["onnxruntime", "tokenizers"], False)
    assert loaded_by(STORED / "model-1") == ([], False)


def test_an_export_keeps_its_fields_and_settings(tmp_path):
    tiny.cross_encoder(tmp_path / "in")
    run_json(
        "text", "export", tmp_path / "in", "--out", tmp_path / "out", "--fields", "title", "--max-tokens", 8
    )
    scores = scores_of(
        Reranker(tmp_path / "out"), "a", [{"title": text} for text in ("b c d e f", "b c d e g", "z")]
    )
    assert scores[0] == scores[1] != scores[2]


def test_an_unknown_name_fails_at_the_start(own_cache):
    message = refusal("serve", "--model", "cross-encoder/no-such-model", *PORTS)
    assert 'no folder "cross-encoder/no-such-model", and the Hugging Face hub has no such model' in message


def test_an_unreachable_hub_fails_at_the_start(tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        assert "cannot be reached" in refusal("serve", "--model", CROSS_ENCODER, *PORTS)


@pytest.mark.parametrize("where", ["modules.json", "config.json"])
def test_a_models_own_code_is_never_run(tmp_path, where):
    from rerank_trainer.text.originals import load_original

    tiny.bi_encoder(folder := tmp_path / "in")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Own: pass\n")
    written = json.loads((folder / where).read_text())
    if where == "modules.json":
        written[1]["type"] = "custom.Own"
    else:
        written |= {"model_type": "own", "auto_map": {"AutoConfig": "custom.Own", "AutoModel": "custom.Own"}}
    (folder / where).write_text(json.dumps(written))
    with pytest.raises(RerankError, match=r"code of its own.*never run"):
        load_original("in", tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_classifier_with_several_labels_is_refused(tmp_path):
    from rerank_trainer.text.originals import load_original

    tiny.bare(tmp_path, head=transformers.AutoModelForSequenceClassification, num_labels=3)
    with pytest.raises(RerankError, match="gives 3 outputs"):
        load_original(str(tmp_path), tmp_path)
