"""The first version of the formats that have no other test of their stored example."""

from pathlib import Path

import numpy as np
import pytest

from rerank_server import Reranker
from rerank_server.config import load_config
from rerank_server.core.shelf import Shelf
from rerank_trainer.datasets.feature_files import read_feature_file
from rerank_trainer.tuning import Journal
from tests.serving.stumps import DOCUMENTS

STORED = Path(__file__).parents[1] / "stored"


def test_a_config(monkeypatch):
    monkeypatch.setenv("PASSWORD", "secret")
    monkeypatch.setenv("TOKEN", "t" * 16)
    config = load_config(STORED / "config-1.yaml")
    assert len(config.features) == 12 and list(config.models) == ["best", "ltr", "text"]
    assert config.objectives.freshness.by_query_type == {"news": 2 * 86_400_000}
    assert config.experiment.arms["learned"].bandit.reward_window == 300_000
    assert (config.pipeline_name, config.server.plain_token) == ("films", "t" * 16)


@pytest.mark.parametrize("name", ["features.parquet", "features.txt"])
def test_a_feature_file(name):
    found = read_feature_file(STORED / "features-1" / name)
    assert np.array_equal(found.features, [[1.5, 7], [np.nan, 9], [-2, 7]], equal_nan=True)
    assert (found.feature_names, found.categorical) == (("price", "brand"), ("brand",))
    assert (found.labels.tolist(), found.weights.tolist()) == ([2, 0, 1], [1, 0.5, 1])
    assert (found.queries.tolist(), found.doc_ids.tolist()) == (["desk lamp", "灯"], ["a", "b", "c"])
    assert np.array_equal(found.further_labels["click"], [0.25, np.nan, 1], equal_nan=True)
    assert found.provenance["features"]["price"] == {"field": "price"}


def test_a_published_release(tmp_path, monkeypatch):
    monkeypatch.setenv("RELEASES", url := str(STORED / "published-1"))
    Shelf(url).download(Shelf(url).current(), tmp_path / "release")
    reranker = Reranker.from_config(tmp_path / "release" / "rerank.yaml")
    assert reranker.rerank("", DOCUMENTS).scores.tolist() == [3, 0]


def test_a_list_of_trials():
    journal = Journal.read(STORED / "trials-1.json")
    assert (len(journal.trials), journal.best.settings) == (3, {"max_leaves": 16, "l2": 1})
