import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from rerank_server import RerankError, load_model
from rerank_server.core.model_store import save_model
from rerank_server.core.trees.model import TreeModel
from tests.forests import awkward_rows, random_forest


@pytest.fixture
def saved(tmp_path):
    rng = np.random.default_rng(0)
    forest = random_forest(rng, n_trees=5, n_leaves=8, n_features=3, categorical=(1,))
    model = TreeModel(forest, ["a", "b", "c"], {"note": "é"})
    save_model(model, tmp_path / "ltr")
    return tmp_path / "ltr", model, awkward_rows(rng, forest, 30, np.float32, (1,))


def test_a_model_comes_back_whole(saved):
    folder, model, rows = saved
    for copy in (load_model(folder), load_model(folder / "model.json"), pickle.loads(pickle.dumps(model))):
        assert np.array_equal(copy.score(rows), model.score(rows))
        assert (copy.feature_names, copy.facts) == (("a", "b", "c"), {"note": "é"})


@pytest.mark.parametrize("table", [dict, pd.DataFrame, pl.DataFrame])
def test_named_columns_may_come_in_any_order(saved, table):
    _, model, rows = saved
    columns = {"c": rows[:, 2], "unused": rows[:, 0], "a": rows[:, 0], "b": rows[:, 1]}
    assert np.array_equal(model.score(table(columns)), model.score(rows))
    del columns["a"]
    with pytest.raises(RerankError, match='no column "a"'):
        model.score(table(columns))


def test_none_and_nan_are_the_same_and_an_empty_list_scores(saved):
    _, model, _ = saved
    assert model.score([[None, 1, pd.NA]]) == model.score(np.array([[np.nan, 1, np.nan]]))
    assert model.score([]).shape == (0,)


def edit(folder, **changes):
    (folder / "model.json").write_text(json.dumps(json.loads((folder / "model.json").read_text()) | changes))


@pytest.mark.parametrize(
    "damage, message",
    [
        (
            lambda folder: (folder / "forest.npz").write_bytes((folder / "forest.npz").read_bytes()[:-9]),
            "checksum",
        ),
        (lambda folder: (folder / "forest.npz").unlink(), "cannot read forest.npz"),
        (lambda folder: (folder / "model.json").write_text('{"format'), "model.json is damaged"),
        (lambda folder: (folder / "model.json").write_text("[]"), "expected keys"),
        (lambda folder: edit(folder, format_version=2), "Upgrade"),
        (lambda folder: edit(folder, features=[]), "feature beyond"),
        (lambda folder: edit(folder, features=[{"name": "a", "definition": None}] * 3), "distinct"),
    ],
)
def test_a_damaged_model_is_named_with_the_cause(saved, damage, message):
    damage(saved[0])
    with pytest.raises(RerankError, match=f"ltr: .*{message}"):
        load_model(saved[0])


def test_a_failed_save_keeps_the_old_model(saved):
    folder, model, _ = saved
    with pytest.raises(ValueError, match="serialize"):
        save_model(TreeModel(model.forest, ["x", "y", "z"], {"bad": object()}), folder)
    assert load_model(folder).feature_names == ("a", "b", "c")
    assert list(folder.parent.iterdir()) == [folder]


def test_saving_never_replaces_other_files(saved):
    folder, model, _ = saved
    with pytest.raises(RerankError, match="something other than a model"):
        save_model(model, folder.parent)
    assert folder.is_dir()


def test_a_model_of_format_version_1_opens_whole():
    """Its one tree gives 3 for the brand "acme"; else 2 for a price above 10 or missing, and 1 otherwise."""
    model = load_model(Path(__file__).parents[1] / "stored" / "model-1")
    rows = {"brand": ["acme", "other", "other", None], "price": [1, 10, 11, None]}
    assert model.score(rows).tolist() == [3.5, 1.5, 2.5, 2.5]
    assert model.features.to_json() == {
        "brand": {"field": "brand", "categorical": True},
        "price": {"field": "price"},
    }
    assert model.facts == {"opensearch_version": "3.5.0"}


def test_a_network_and_a_blend_of_format_version_1_open_whole():
    """The network gives 4 and -2 times price / 20, up to 1; its first head gives -1 for a missing price."""
    network, blend = (
        load_model(Path(__file__).parents[1] / "stored" / name) for name in ("network-1", "blend-1")
    )
    rows = {"brand": ["acme", "other", None], "price": [5, 90, None]}
    assert network.heads == ("relevance", "click")
    assert network.score_heads(rows).tolist() == [[1, -0.5], [4, -2], [-1, 0]]
    assert blend.score(rows).tolist() == [2 * 3.5 + 0.5, 2 * 2.5 + 2, 2 * 2.5 - 0.5]
