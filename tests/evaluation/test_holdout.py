from dataclasses import replace

import numpy as np
import pytest

from rerank_server import RerankError
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.groups import group_keys, groups_by_best_document
from rerank_trainer.datasets.split_file import with_split
from rerank_trainer.datasets.splits import hold_out, query_keys
from rerank_trainer.evaluation.held_out import cross_validate
from rerank_trainer.holdout import Parts, divide, folds, seen_in_training
from rerank_trainer.lambdamart.params import Params
from rerank_trainer.lambdamart.training import RunOptions, train_lambdamart
from tests.rankings import learnable


def queries(texts, **provenance):
    X, y, qid = learnable(len(texts))
    return RankingDataset.from_rows(
        X, y, qid.astype(str), list("abcdef"), queries=np.array(texts)[qid], provenance=provenance
    )


def numbered(n):
    return [f"query {at}" for at in range(n)]


def fit(dataset, **settings):
    return train_lambdamart(dataset, None, Params(n_estimators=30, **settings), RunOptions(n_jobs=1))


def test_a_query_is_known_again_under_another_id_and_row_order():
    X, y, qid = learnable(20)
    one, other = (
        RankingDataset.from_rows(X[::step], y[::step], qid[::step] + step, list("abcdef")) for step in (1, -1)
    )
    assert query_keys(one).tolist() == query_keys(other)[::-1].tolist()
    assert len(set(query_keys(one))) == 20
    keys = query_keys(queries(["Desk  lamp", "desk lamp", *numbered(18)]))
    assert all(hold_out(keys, 0.5, seed)[0] == hold_out(keys, 0.5, seed)[1] for seed in range(20))


def test_a_model_fitted_without_texts_knows_its_queries_in_a_file_with_texts():
    dataset = queries(numbered(20))
    model = fit(replace(dataset, queries=None).take(np.arange(20) < 12))
    assert seen_in_training(dataset, model).tolist() == [True] * 12 + [False] * 8


@pytest.mark.parametrize("seed", range(5))
def test_groups_stay_whole(seed):
    dataset = queries(numbered(60), groups={str(at): at // 6 for at in range(60)})
    train, _, test = divide(dataset, None, seed)
    assert (train.n_queries, test.n_queries) == (48, 12)
    assert not {int(i) // 6 for i in train.query_ids} & {int(i) // 6 for i in test.query_ids}
    masks = list(folds(dataset, 5, seed))
    assert sum(measured.astype(int) for _, measured in masks).tolist() == [1] * 60
    for trained, measured in masks:
        assert not set(np.flatnonzero(trained) // 6) & set(np.flatnonzero(measured) // 6)


def test_a_repeated_query_joins_its_groups():
    groups = dict(zip("012345", "AABBCD", strict=True))
    keys = group_keys(queries(["x", "lamp", "LAMP", "desk", "desk", "y", "z"], groups=groups))
    assert len(set(keys[:5])) == 1
    assert len(set(keys)) == 3


def test_queries_are_grouped_by_the_best_document_that_they_share():
    labels, docs = np.array([2, 1, 1, 1, 1, 0, 0, 0]), np.array(list("abzacaac"))
    dataset = RankingDataset.from_rows(
        np.zeros((8, 1)), labels, np.repeat(list("pqrs"), 2), ["f"], doc_ids=docs
    )
    assert groups_by_best_document(dataset) == {"p": "a", "q": "a", "r": "c"}


def test_a_split_by_time_tests_on_the_latest_queries_that_are_new():
    times = {str(at): 1000 - at for at in range(20)}
    dataset = queries(["query 19", *numbered(20)[1:]], split_by="time", times_ms=times)
    train, _, test = divide(dataset, 0.2, 0)
    assert test.query_ids.tolist() == ["1", "2", "3"]
    assert train.query_ids.tolist() == list(map(str, range(4, 20)))
    masks = list(folds(dataset, 3, 0))
    assert [np.flatnonzero(measured).tolist() for _, measured in masks] == [
        [10, 11, 12, 13, 14],
        [5, 6, 7, 8, 9],
        [1, 2, 3, 4],
    ]
    assert all(np.flatnonzero(trained).min() > np.flatnonzero(measured).max() for trained, measured in masks)


@pytest.mark.parametrize("times, message", [({"0": 5}, "query_time"), ({"0": 5, "1": 5}, "same time")])
def test_a_split_by_time_needs_times(times, message):
    with pytest.raises(RerankError, match=message):
        divide(queries(numbered(2), split_by="time", times_ms=times), 0.5, 0)


def test_a_given_split_cannot_put_a_query_in_two_parts(tmp_path):
    (path := tmp_path / "split.csv").write_text("query_id,split\n0,train\n1,valid\n2,valid\n3,test\n4,test\n")
    parts = divide(with_split(queries(["a", "A", "b", "B", "c"]), path), None, 0)
    assert [part.queries.tolist() for part in parts] == [["a"], ["b"], ["c"]]


def test_a_table_gives_groups_and_types_by_text(tmp_path):
    (path := tmp_path / "facts.csv").write_text("query,Group,intent\na,g,buy\nb,g,\n")
    assert with_split(queries(["a", "b", "c"]), path, "intent").provenance == {
        "groups": {"0": "g", "1": "g"},
        "types": {"0": "buy"},
    }
    with pytest.raises(RerankError, match='Did you mean "intent"'):
        with_split(queries(["a"]), path, "intnet")
    path.write_text("query,group\na,g\na,h\n")
    with pytest.raises(RerankError, match=r"line 3: .* another value above"):
        with_split(queries(["a"]), path)


def test_cross_validation_finds_a_signal_and_none_in_noise():
    def score(dataset):
        params = Params(n_estimators=30, min_samples_leaf=1)
        found = cross_validate(Parts(dataset, None, None), params, 4, RunOptions(n_jobs=1), lambda n: None)
        assert found.dataset.n_queries == 120
        return found.to_json()["rankers"]["model"]["ndcg@10"]

    dataset = queries(numbered(120))
    assert score(dataset) > 0.9
    # A shuffled list scores about 0.5, and trees that saw these labels would score far more.
    assert score(replace(dataset, labels=np.random.default_rng(0).permutation(dataset.labels))) < 0.57
