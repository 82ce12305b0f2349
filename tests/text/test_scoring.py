"""Text scorers, text features and cascades, in process."""

import json
import math
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rerank_server import Reranker, RerankError
from rerank_server.core.documents import build_request
from rerank_server.core.errors import DeadlineError, FeatureMismatchError
from rerank_server.core.features.feature_set import FeatureSet, Window
from rerank_server.core.model_store import save_model
from rerank_server.core.text.cache import ContentCache
from rerank_server.core.text.network import Network
from rerank_server.scoring.falling import strictly_falling
from rerank_server.scoring.sources import learned_paths
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.lambdamart.params import Params
from rerank_trainer.lambdamart.training import train_lambdamart
from rerank_trainer.text.embedding import write_embedded
from tests.evaluation.in_process import run_json
from tests.text.samples import CROSS_ENCODER, DOCUMENTS, E5, MINILM, QUERY, STORED, TEXTS, scores_of


@pytest.fixture(params=[MINILM, CROSS_ENCODER], ids=["bi-encoder", "cross-encoder"])
def folder(request, exported):
    return exported(request.param)


@pytest.fixture
def reads(monkeypatch):
    """Lists the texts that go through a network. Each moves the clock on by a second."""
    seen, run_sorted, start = [], Network._run_sorted, time.monotonic()

    def counting(network, chunk, n_unpooled):
        seen.extend(chunk)
        return run_sorted(network, chunk, n_unpooled)

    monkeypatch.setattr(Network, "_run_sorted", counting)
    monkeypatch.setattr(time, "monotonic", lambda: start + len(seen))
    return seen


def test_a_score_is_the_same_to_the_bit_in_any_company_and_on_any_thread(folder, configured):
    reranker = configured(models={"m": {"text_model": folder, "cache_size": 0}})
    together = scores_of(reranker, QUERY, DOCUMENTS).tolist()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda each: scores_of(reranker, QUERY, [each]).item(), DOCUMENTS)) == together
    assert scores_of(reranker, QUERY, DOCUMENTS[::-1]).tolist() == together[::-1]
    assert np.argmax(together) == 1


def test_only_an_edited_document_is_read_again(folder, configured, reads):
    reranker = configured(models={"m": {"text_model": folder, "cache_size": 77}})
    documents = [{"id": at, "text": text} for at, text in enumerate(TEXTS[:3])]
    before = scores_of(reranker, QUERY, documents)
    reads.clear()
    documents[0]["text"] = "A panda eats bamboo all day."
    after = scores_of(reranker, QUERY, documents)
    assert len(reads) == 1 and after[0] > before[0] and after[1:].tolist() == before[1:].tolist()


def test_the_cache_forgets_what_was_used_longest_ago():
    cache, asked = ContentCache(2), []
    for key in (b"a", b"b", b"a", b"c", b"a", b"b"):
        assert cache.fetch([key, key], lambda absent, key=key: [asked.append(key) or key]) == [key, key]
    assert asked == [b"a", b"b", b"c", b"b"] and len(cache) == 2


def test_fields_lists_nested_paths_and_templates_make_the_text(folder, configured):
    reranker = configured(
        models={
            "plain": folder,
            "fields": {"text_model": folder, "fields": ["title", "cast.name", "year"]},
            "template": {"text_model": folder, "template": "{{title}} {of} {{ year }}"},
        }
    )
    film = [{"title": "Panda {0}", "cast": [{"name": "Po"}, {"name": None}, {"name": "Li"}], "year": 2008}]
    for model, text in {"fields": "Panda {0} Po, Li 2008", "template": "Panda {0} {of} 2008"}.items():
        assert scores_of(reranker, QUERY, film, model=model) == scores_of(reranker, QUERY, [{"text": text}])


def test_documents_without_text_come_last_and_a_huge_one_is_cut(folder):
    documents = [{"text": " "}, {}, {"text": None}, {"text": []}, DOCUMENTS[0], {"text": TEXTS[1] * 100_000}]
    ranking = Reranker(folder).rerank(QUERY, documents)
    assert ranking.order.tolist() == [5, 4, 0, 1, 2, 3] and np.isfinite(ranking.scores).all()
    assert Reranker(folder).rerank(QUERY, []).ids == []


def test_a_field_that_no_hit_has_is_reported(folder, configured):
    reranker = configured(models={"m": {"text_model": folder, "fields": ["title", "body"]}})
    assert reranker.rerank(QUERY, [{"title": "a"}]).notes == ('No document has the field "body".',)
    assert reranker.rerank(QUERY, [{"title": "a"}, {"body": "b"}]).notes == ()
    with pytest.raises(RerankError, match='No document has the field "title" or "body"'):
        reranker.rerank(QUERY, DOCUMENTS)


def test_too_many_documents_are_refused_before_any_is_read(folder, reads):
    reranker = Reranker(folder)
    reads.clear()
    with pytest.raises(RerankError, match="at most 1,000 documents"):
        reranker.rerank("a", [{"text": f"text {at}"} for at in range(1001)])
    assert len(reads) <= 1


def test_vectors_in_a_field_stand_in_for_the_text(exported, configured):
    reranker = configured(
        models={
            "text": exported(MINILM),
            "m": {"text_model": exported(MINILM), "fields": ["text"], "vector_field": "v"},
        }
    )
    vectors = reranker.models["text"].matcher.encoder.embed_documents(TEXTS[:2])
    documents = [{"v": 3 * vectors[0], "text": "ignored"}, {"v": vectors[1].tolist()}, DOCUMENTS[2]]
    expected = scores_of(reranker, QUERY, DOCUMENTS[:3])
    assert scores_of(reranker, QUERY, documents, model="m") == pytest.approx(expected, abs=1e-6)
    with pytest.raises(RerankError, match=r"holds 2 numbers, and .* makes 384"):
        reranker.rerank(QUERY, [{"v": [1, 2]}], model="m")


def test_vectors_computed_ahead_are_used_and_belong_to_one_model(exported, configured, tmp_path, reads):
    plain, path = Reranker({"m": exported(MINILM)}), tmp_path / "v.npz"
    expected, matcher = scores_of(plain, QUERY, DOCUMENTS[:3]), plain.models["m"].matcher

    def embed(texts):
        return write_embedded(matcher, texts, path, lambda *_: nullcontext(lambda n: None))

    assert (embed(TEXTS[:1]), embed([*TEXTS[:2], ""])) == ((1, 1), (2, 1))
    reranker = configured(models={"m": {"text_model": exported(MINILM), "vectors": "v.npz", "cache_size": 0}})
    reads.clear()
    assert scores_of(reranker, QUERY, DOCUMENTS[:3]).tolist() == expected.tolist() and len(reads) == 1
    with pytest.raises(RerankError, match="another model's vectors"):
        configured(models={"m": {"text_model": exported(E5), "vectors": "v.npz"}})
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(RerankError, match="cannot read the vectors"):
        configured(models={"m": {"text_model": exported(MINILM), "vectors": "v.npz"}})


# The first stage likes them in reverse.
HITS = [{"text": text, "score": at} for at, text in enumerate(TEXTS[:5])]


@pytest.fixture
def cascades(exported, configured):
    return configured(
        models={
            "three": {"cascade": ["first_stage", "cross"], "top": 3},
            "narrowing": {"cascade": ["first_stage", "bi", "cross"], "top": [4, 2]},
            "cross": {"text_model": exported(CROSS_ENCODER), "cache_size": 0},
            "bi": exported(MINILM),
        }
    )


def test_a_cascade_reorders_the_best_and_keeps_the_rest_below(cascades, reads):
    ranking = cascades.rerank(QUERY, HITS)
    assert len(reads) == 3
    alone = scores_of(cascades, QUERY, HITS, model="cross")
    best = sorted([4, 3, 2], key=lambda at: -alone[at])
    assert ranking.order.tolist() == [*best, 1, 0] and ranking.scores[:3].tolist() == alone[best].tolist()
    assert (np.diff(ranking.scores) < 0).all() and ranking.notes == ()
    assert cascades.rerank(QUERY, HITS, model="narrowing").order[[0, -1]].tolist() == [1, 0]
    assert cascades.rerank(QUERY, HITS[:1]).ids == ["0"] and cascades.rerank(QUERY, []).ids == []


def test_under_a_deadline_a_cascade_shortens_and_says_so(cascades, reads):
    request = build_request(
        QUERY, [{"text": "pandas eat " + end, "score": -at} for at, end in enumerate("xyz")] + HITS[1:2]
    )
    request = replace(request, first_stage_scores=np.array([4, 3, 2, 1], np.float32))
    ranking = cascades.rank(replace(request, deadline=time.monotonic() + 3.3))
    assert ranking.notes == ('The deadline shortened "cross" to 2 of 3 documents.',)
    assert len(reads) == 2 and ranking.order[2:].tolist() == [2, 3]
    late = cascades.rank(replace(build_request(QUERY, HITS), deadline=time.monotonic()))
    assert late.order.tolist() == [4, 3, 2, 1, 0] and "to 0 of 3" in late.notes[0]
    alone = cascades.rank(replace(request, model="cross", deadline=time.monotonic() + 2))
    assert alone.order.tolist() == [0, 1, 2, 3] and "first 1 of 4" in alone.notes[0]


def page_of(reranker, seconds, offset, **options):
    request = build_request(QUERY, HITS, user_id="u", offset=offset, size=2, **options)
    return reranker.rank(replace(request, deadline=time.monotonic() + seconds))


@pytest.mark.parametrize("model", ["three", "cross"])
def test_later_pages_follow_a_first_that_the_deadline_cut_short(cascades, reads, model):
    first, later = page_of(cascades, 2, 0, model=model), page_of(cascades, 99, 2, model=model)
    assert "deadline" in first.notes[0] and len(reads) == 1
    assert (later.ids, later.scores.tolist(), later.notes) == (first.ids, first.scores.tolist(), first.notes)
    edited = cascades.rerank(
        QUERY, [each | {"text": "a"} for each in HITS], user_id="u", offset=2, model=model
    )
    anew = page_of(cascades, 99, 0, model=model)
    assert edited.notes == anew.notes == () and anew.ids != first.ids
    assert page_of(cascades, 99, 2, model=model).ids == anew.ids


@pytest.mark.parametrize(("first_seconds", "later_seconds"), [(2, 99), (99, 2)])
def test_an_experiments_pages_join_on_any_worker(
    exported, configured, reads, tmp_path, first_seconds, later_seconds
):
    sections = {
        "models": {
            "both": {"cascade": ["first_stage", "cross"], "top": 5},
            "cross": {"text_model": exported(CROSS_ENCODER), "cache_size": 0},
        },
        "objectives": {"diversity": {"fields": ["text"]}},
        "experiment": {"name": "e", "arms": {"a": {"share": 1, "weights": {"relevance": 3, "diversity": 1}}}},
    }
    with configured(**sections) as one, configured(**sections) as other:
        first = page_of(one, first_seconds, 0)
        one.experiment.catch_up()
        later = page_of(other, later_seconds, 2)
    assert (later.ids, later.scores.tolist()) == (first.ids, first.scores.tolist())
    report = run_json("experiment", "report", "--config", tmp_path / "rerank.yaml")
    assert report["arms"]["a"]["n_shortened"] == len(first.notes) == (first_seconds == 2)


@given(st.lists(st.floats(-1e30, 1e30, width=64), min_size=1))
def test_falling_values_become_distinct_and_barely_move(values):
    falling = -np.sort(-np.array(values, np.float32))
    found = strictly_falling(falling)
    assert (found[1:] < found[:-1]).all() and found == pytest.approx(falling, rel=1e-4, abs=1e-30)


def cosine_feature(folder, **options):
    return {"text_model": str(folder), "fields": ["text"], **options}


def test_a_feature_is_the_similarity_and_is_missing_without_text(exported):
    features = FeatureSet.from_json({"cosine": cosine_feature(exported(MINILM))}, "test")
    found = features.compute(build_request(QUERY, [*DOCUMENTS[:2], {}]))[:, 0]
    assert found[:2].tolist() == scores_of(Reranker(exported(MINILM)), QUERY, DOCUMENTS[:2]).tolist()
    assert math.isnan(found[2])
    with pytest.raises(DeadlineError, match='the feature "cosine"'):
        features.compute(replace(build_request(QUERY, [{"text": "never seen"}]), deadline=0))


def test_feedback_compares_with_the_weighted_mean_of_the_window(exported):
    features = FeatureSet.from_json({"near": cosine_feature(exported(MINILM), feedback=True)}, "test")
    encoder, window = features.matchers["near"].encoder, build_request(QUERY, DOCUMENTS[:4])
    vectors = np.array(encoder.embed_documents(TEXTS[:5]))
    cosines = vectors[:4] @ encoder.embed_query(QUERY)
    centre = np.exp(cosines / (0.4 * cosines.std())) @ vectors[:4]
    expected, matrix = vectors @ centre / np.linalg.norm(centre), features.compute(window)
    beyond = features.compute(build_request(QUERY, DOCUMENTS[4:5]), Window(window, matrix, features.names))
    assert [*matrix[:, 0], beyond.item()] == pytest.approx(expected, abs=1e-5)


def test_trees_read_a_text_feature_in_any_stage_and_notice_another_model(exported, configured, tmp_path):
    shutil.copytree(exported(MINILM), tmp_path / "encoder")
    written, cosines = {"cosine": cosine_feature("encoder")}, np.tile(np.linspace(0, 0.8, 20), 30)
    logged = FeatureSet(FeatureSet.from_json(written, "test").definitions, tmp_path).pinned().to_json()
    dataset = RankingDataset.from_rows(
        cosines[:, None],
        (5 * cosines).round(),
        np.arange(600) // 20,
        ["cosine"],
        provenance={"features": logged},
    )
    save_model(train_lambdamart(dataset, None, Params(n_estimators=20)), tmp_path / "trees")
    models = {"trees": "trees", "late": {"cascade": ["first_stage", "trees"], "top": 4}}

    reranker = configured(features={"cosine": cosine_feature("encoder", cache_size=5)}, models=models)
    assert reranker.rerank(QUERY, HITS).order[0] == 1 and reranker.models["trees"].is_slow
    assert reranker.rerank(QUERY, HITS, model="late").order[[0, -1]].tolist() == [1, 0]
    assert reranker.rerank(QUERY, [{"title": "a"}]).notes == ('No document has the field "text".',)
    hurried = replace(build_request(QUERY, [{"text": "new", "score": 1}], model="late"), deadline=0)
    assert reranker.rank(hurried).notes == ('The deadline shortened "trees" to 0 of 1 documents.',)

    shutil.rmtree(tmp_path / "encoder")
    shutil.copytree(exported(E5), tmp_path / "encoder")
    with pytest.raises(FeatureMismatchError, match=r"models\.trees: features\.cosine: encoder is version"):
        configured(features=written, models=models)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"text_model": "x", "feilds": ["a"]}, 'Did you mean "fields"'),
        ({"text_model": "x", "fields": ["a"], "template": "{{a}}"}, "either fields or a template"),
        ({"text_model": "x", "template": "{title}"}, "must name fields"),
        ({"text_model": "models/absent"}, "there is no text model here"),
        ({"text_model": STORED / "text-model-1", "max_tokens": 65}, "at most 64 tokens"),
        ({"fields": ["a"]}, "text_model or cascade"),
        ({"cascade": ["first_stage", "m"]}, "or is a cascade"),
        ({"cascade": ["first_stage", "a", "b"], "top": [5, 6]}, "none above the one before"),
    ],
)
def test_a_wrong_setting_is_named(configured, model, message):
    with pytest.raises(RerankError, match=rf"rerank\.yaml, models\.m.*{message}"):
        configured(models={"m": model})


def test_a_model_that_is_not_trained_yet_is_never_taken_for_a_hub_name(tmp_path):
    sources = {"ltr": Path("artifacts/ltr-v1"), "cross": Path(CROSS_ENCODER)}
    assert learned_paths(sources, tmp_path) == {"ltr": tmp_path / "artifacts/ltr-v1"}


def test_the_first_stored_formats_still_open(configured):
    expected = json.loads((STORED / "text-model-1.json").read_text())
    settings = {"text_model": STORED / "text-model-1", "precision": "float32"}
    reranker = configured(models={"m": settings, "ahead": settings | {"vectors": STORED / "vectors-1.npz"}})
    for model in reranker.models:
        found = scores_of(reranker, QUERY, [{"text": text} for text in expected], model=model)
        assert found == pytest.approx(list(expected.values()), abs=1e-5)


def test_int8_is_dropped_where_it_fails_the_check_on_this_machine(tmp_path, monkeypatch, caplog):
    def precision(name):
        folder = Path(shutil.copytree(STORED / "text-model-1", tmp_path / name))
        return Reranker({"m": folder}).models["m"].matcher.encoder.precision

    monkeypatch.setattr("rerank_server.core.text.encoder.INT8_TOLERANCE", 1.0)
    assert precision("lenient") == "int8"
    monkeypatch.setattr("rerank_server.core.text.encoder.INT8_TOLERANCE", 1e-4)
    assert precision("strict") == "float32" and "int8 is off by" in caplog.text


@pytest.mark.parametrize("name", ["text_model.json", "tokenizer.json", "int8.onnx", "int8.onnx.data"])
def test_a_damaged_file_is_named(tmp_path, name):
    folder = Path(shutil.copytree(STORED / "text-model-1", tmp_path / "model"))
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(RerankError, match=rf"{name} is .* export the model again"):
        Reranker(folder)
