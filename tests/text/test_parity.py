"""Exported models against sentence-transformers itself."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from sentence_transformers import CrossEncoder, SentenceTransformer

from rerank_server import Reranker
from rerank_trainer.text.export import export
from rerank_trainer.text.originals import load_original
from tests.text import tiny
from tests.text.samples import CROSS_ENCODER, DOCUMENTS, E5, MINILM, MULTILINGUAL, QUERY, TEXTS, scores_of


def similarities(model, query, texts):
    return model.similarity(model.encode_query([query]), model.encode_document(texts))[0].numpy()


@pytest.mark.parametrize(
    ("name", "prompts"), [(MINILM, None), (E5, {"query": "query: ", "document": "passage: "})]
)
def test_a_bi_encoder_gives_its_own_cosines_with_its_prefixes_and_length_limit(
    exported, configured, name, prompts
):
    expected = similarities(SentenceTransformer(name, prompts=prompts), QUERY, TEXTS)
    exact = configured(models={"m": {"text_model": exported(name), "precision": "float32"}})
    assert scores_of(exact, QUERY, DOCUMENTS) == pytest.approx(expected, abs=1e-5)
    assert scores_of(Reranker(exported(name)), QUERY, DOCUMENTS) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("query", [QUERY, "", "why " * 700])
def test_the_cross_encoder_gives_its_own_logits(exported, configured, query):
    exact = configured(models={"m": {"text_model": exported(CROSS_ENCODER), "precision": "float32"}})
    expected = CrossEncoder(CROSS_ENCODER).predict([(query, text) for text in TEXTS], batch_size=1)
    assert scores_of(exact, query, DOCUMENTS) == pytest.approx(expected, abs=1e-3)


def test_the_default_precision_keeps_the_cross_encoders_order_on_films(exported, public_data):
    with gzip.open(public_data / "msrd" / "movies-corpus.jsonl.gz", "rt") as lines:
        films = [json.loads(next(lines)) for _ in range(40)]
    texts, query = [f"{film['title']} {film['overview']}" for film in films], "a family flees from a killer"
    expected = CrossEncoder(CROSS_ENCODER).predict([(query, text) for text in texts], batch_size=4)
    found = scores_of(Reranker(exported(CROSS_ENCODER)), query, [{"text": text} for text in texts])
    assert spearmanr(found, expected).statistic >= 0.98


def test_a_multilingual_model_finds_the_paragraphs_of_chinese_questions(exported, public_data):
    articles = json.loads((public_data / "cmrc2018" / "cmrc2018_dev.json").read_bytes())["data"][:30]
    paragraphs = [article["paragraphs"][0] for article in articles]
    texts, questions = (
        [each["context"] for each in paragraphs],
        [each["qas"][0]["question"] for each in paragraphs],
    )
    reranker, original = Reranker(exported(MULTILINGUAL)), SentenceTransformer(MULTILINGUAL)
    found = np.array([scores_of(reranker, each, [{"text": text} for text in texts]) for each in questions])
    expected = original.similarity(original.encode(questions), original.encode(texts)).numpy()
    assert found == pytest.approx(expected, abs=0.04)
    ours, theirs = ((scores.argmax(axis=1) == np.arange(30)).sum() for scores in (found, expected))
    assert ours >= theirs - 1 and theirs >= 15  # chance would find one


def served(folder, configured):
    export(load_original(str(folder), Path()), folder.with_name("out"))
    reranker = configured(models={"m": {"text_model": "out", "precision": "float32"}})
    alone = scores_of(reranker, QUERY, DOCUMENTS)
    # As on a GPU: in padded batches.
    encoder = reranker.models["m"].matcher.encoder
    run = (
        encoder.embed_documents
        if encoder.manifest.kind == "bi-encoder"
        else lambda t: encoder.score_pairs(QUERY, t)
    )
    unpadded, encoder.network.batch_size = np.array(run(TEXTS)), 4
    assert np.array(run(TEXTS)) == pytest.approx(unpadded, abs=1e-4)
    return alone


PROMPTS = {"prompts": {"query": "q ", "document": "the doc "}}


@pytest.mark.parametrize(
    "options",
    [
        {"pooling": "cls", "similarity_fn_name": "dot"},
        {"architecture": "roberta", "include_prompt": False, "similarity_fn_name": "euclidean", **PROMPTS},
        {"architecture": "mpnet", "similarity_fn_name": "manhattan", **PROMPTS},
        {"architecture": "distilbert", "pooling": "max", "dense": True, "include_prompt": False, **PROMPTS},
    ],
    ids=lambda options: options.get("architecture", "bert"),
)
def test_each_architecture_pooling_prompt_and_similarity_is_honoured(tmp_path, configured, options):
    original = tiny.bi_encoder(tmp_path / "in", **options)
    assert served(tmp_path / "in", configured) == pytest.approx(
        similarities(original, QUERY, TEXTS), abs=1e-3
    )


@pytest.mark.parametrize("architecture", ["bert", "xlm-roberta", "electra"])
def test_a_cross_encoder_that_states_no_activation_gets_one_sigmoid(tmp_path, configured, architecture):
    original = tiny.cross_encoder(tmp_path / "in", architecture)
    logits = original.predict([(QUERY, text) for text in TEXTS], activation_fn=torch.nn.Identity())
    assert served(tmp_path / "in", configured) == pytest.approx(1 / (1 + np.exp(-logits)), abs=1e-5)


def test_logits_keep_their_order_where_the_sigmoid_rounds_to_one(tmp_path, configured):
    original = tiny.cross_encoder(tmp_path / "in")
    original.model.classifier.bias.data += 30
    original.save(str(tmp_path / "in"), create_model_card=False)
    pairs = [(QUERY, text) for text in TEXTS]
    assert set(original.predict(pairs)) == {1}
    found, logits = (
        served(tmp_path / "in", configured),
        original.predict(pairs, activation_fn=torch.nn.Identity()),
    )
    assert found == pytest.approx(1) and np.argsort(found).tolist() == np.argsort(logits).tolist()
