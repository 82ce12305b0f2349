"""Fine-tuning, mining and distilling, on a language small enough to learn in seconds."""

from pathlib import Path

import numpy as np
import pytest

from rerank_server import RerankError
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.text.manifest import read_manifest
from rerank_server.core.text.settings import TextSettings
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.gains import Gain
from rerank_trainer.datasets.splits import text_key
from rerank_trainer.evaluation.offline import mean_metrics, rank_rows, score_rows
from rerank_trainer.holdout import Parts, seen_in_training
from rerank_trainer.text.distilling import distil_trees, teacher_logits
from rerank_trainer.text.leakage import UnseenFeatures, trained_keys
from rerank_trainer.text.lessons import Judged, Taught
from rerank_trainer.text.originals import load_original
from rerank_trainer.text.recipe import Recipe
from rerank_trainer.text.served import plain_matcher, served_scores
from rerank_trainer.text.training import text_parts, train_text_model
from tests.text import tiny

# A query with a letter of the first string wants the documents with its partner, so no overlap can help.
ASKED, WANTED = "abc", "xyz"
TEXTS = {str(at): f"{WANTED[at % 3]} {at // 3 % 10}" for at in range(30)}


def judged(n_queries, first=0):
    random = np.random.default_rng(first)
    queries = np.repeat(np.arange(first, first + n_queries), 9)
    documents = np.concatenate([random.permutation(30)[:9] for _ in range(n_queries)])
    labels = (documents % 3 == queries % 3).astype(float)
    return RankingDataset.from_rows(
        np.c_[labels + random.normal(0, 0.2, len(labels)), random.random(len(labels))],
        labels,
        queries.astype(str),
        ["hint", "noise"],
        queries=np.array([f"{ASKED[at % 3]} {at}" for at in queries]),
        doc_ids=documents.astype(str),
        first_stage_scores=random.random(len(labels)).astype(np.float32),
    )


PARTS = Parts(judged(160), judged(30, 200), judged(40, 300))
QUICK = {"epochs": 6, "learning_rate": 3e-3, "batch_queries": 8, "n_negatives": 4}


def ndcg(scores):
    return mean_metrics(rank_rows(PARTS.test, scores, Gain("linear")))["ndcg@10"]


def served(folder, dataset=PARTS.test):
    return served_scores(
        plain_matcher(TextSettings(text_model=str(folder)), Path()), dataset, TEXTS, n_jobs=1
    )


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return str(tiny.bare(tmp_path_factory.mktemp("bare")))


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        ("cross-encoder", "pointwise"),
        ("cross-encoder", "pairwise"),
        ("cross-encoder", "listwise"),
        ("bi-encoder", "pairwise"),
    ],
)
def test_each_loss_teaches_what_the_exported_model_then_knows(encoder, tmp_path, kind, loss):
    model = load_original(encoder, Path(), kind)
    history = train_text_model(model, PARTS, TEXTS, Recipe(loss=loss, **QUICK), tmp_path).facts["history"]
    assert history[0] < 0.85 and ndcg(served(tmp_path)) > 0.97


def test_dssm_learns_and_a_second_stage_starts_where_the_first_ended(tmp_path):
    first = train_text_model(load_original("dssm", Path()), PARTS, TEXTS, Recipe(), tmp_path / "clicks")
    assert first.facts["history"][0] < 0.85 and ndcg(served(tmp_path / "clicks")) > 0.97
    later = PARTS._replace(train=judged(20, 400))
    second = train_text_model(load_original("clicks", tmp_path), later, TEXTS, Recipe(), tmp_path / "judged")
    assert second.facts["history"][0] == pytest.approx(max(first.facts["history"]))
    assert len(second.facts["stages"]) == 2 and len(trained_keys(second.facts)) == 180
    assert seen_in_training(PARTS.train, second).all() and not seen_in_training(PARTS.test, second).any()


def test_training_that_harms_keeps_the_starting_weights(encoder, tmp_path):
    model = load_original(encoder, Path())
    train_text_model(model, PARTS, TEXTS, Recipe(**QUICK), tmp_path / "good")
    wrong = PARTS._replace(train=RankingDataset(**vars(PARTS.train) | {"labels": 1 - PARTS.train.labels}))
    manifest = train_text_model(
        model, wrong, TEXTS, Recipe(**QUICK | {"epochs": 1, "learning_rate": 0.01}), tmp_path / "bad"
    )
    assert manifest.facts["history"][1] < 0.9 and manifest.version == read_manifest(tmp_path / "good").version


def test_negatives_are_seven_hard_to_three_random_and_follow_the_model():
    ids = np.arange(60).astype(str)
    dataset = RankingDataset.from_rows(
        np.zeros((60, 1)), ids == "5", np.arange(60) // 20, ["f"], queries=np.repeat(list("pqr"), 20),
        doc_ids=ids, first_stage_scores=-np.arange(60.0),
    )  # fmt: skip
    lessons, random = Judged(dataset, {each: each for each in ids}, Recipe()), np.random.default_rng(0)

    def drawn():
        lesson = lessons.draw(0, random)
        assert lesson.targets.tolist() == [1] + [0] * 10
        return [int(text) for _, text in lesson.pairs]

    assert lessons.queries.tolist() == [0] and drawn()[:8] == [5, 0, 1, 2, 3, 4, 6, 7]
    assert {each for _ in range(300) for each in drawn()[8:]} == set(range(8, 60))
    lessons.refresh(lessons.queries, lambda pairs: np.array([float(text) for _, text in pairs]))
    assert drawn()[:8] == [5, 19, 18, 17, 16, 15, 14, 13]


def test_even_one_epoch_mines_with_the_model_in_training(encoder, tmp_path, monkeypatch):
    mined = []
    monkeypatch.setattr(Judged, "refresh", lambda self, queries, predict: mined.append(len(queries)))
    parts = PARTS._replace(train=PARTS.train.take(np.arange(160) < 40))
    train_text_model(load_original(encoder, Path()), parts, TEXTS, Recipe(refresh_every=16), tmp_path)
    assert mined[0] == 16 and len(mined) == 2


@pytest.fixture(scope="module")
def teacher(encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    train_text_model(load_original(encoder, Path(), "cross-encoder"), PARTS, TEXTS, Recipe(**QUICK), folder)
    return folder


@pytest.mark.parametrize("student", ["bi-encoder", "thinner", "trees"])
def test_a_student_learns_from_the_teacher_and_not_from_the_labels(encoder, teacher, tmp_path, student):
    unlabelled = RankingDataset(**vars(PARTS.train) | {"labels": np.zeros(PARTS.train.n_rows)})
    scores = served(teacher, unlabelled)
    if student == "trees":
        found = score_rows(PARTS.test, distil_trees(unlabelled, scores))
    else:
        model = load_original(encoder if student == "bi-encoder" else str(teacher), Path())
        model.keep_layers(1)
        lessons = Taught(unlabelled, TEXTS, teacher_logits(unlabelled, scores))
        train_text_model(
            model, Parts(unlabelled, None, None), TEXTS, Recipe(**QUICK), tmp_path, lessons=lessons
        )
        assert len(load_original(str(tmp_path), Path()).layers()) == 1
        found = served(tmp_path)
    assert ndcg(found) >= 0.97 * ndcg(served(teacher))


def test_no_query_gets_its_feature_from_a_model_that_trained_on_it(encoder, tmp_path):
    def unseen(name, parts, **options):
        train_text_model(load_original(encoder, Path()), parts, TEXTS, Recipe(), tmp_path / name, **options)
        return UnseenFeatures(
            FeatureSet.from_json({"f": {"text_model": str(tmp_path / name), "fields": ["t"]}}, "")
        )

    reserved = unseen("reserved", text_parts(PARTS, 0.4, seed=0))
    assert sum(reserved.of(query) is not None for query in PARTS.train.queries) == 64
    folded, versions = unseen("folded", PARTS._replace(valid=None), n_folds=2), set()
    for query in PARTS.train.queries:
        manifest = folded.of(query.upper()).matchers["f"].encoder.manifest
        assert text_key(query) not in trained_keys(manifest.facts) and len(trained_keys(manifest.facts)) == 80
        versions.add(manifest.version)
    assert len(versions) == 2 and folded.of(PARTS.test.queries[0]) is folded.features


def test_training_refuses_a_folder_of_other_files_and_texts_that_are_all_empty(encoder, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(RerankError, match="something other than a text model"):
        train_text_model(load_original(encoder, Path()), PARTS, TEXTS, Recipe(), tmp_path)
    with pytest.raises(RerankError, match="relevant document with text"):
        train_text_model(load_original(encoder, Path()), PARTS, {}, Recipe(), tmp_path / "new")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
