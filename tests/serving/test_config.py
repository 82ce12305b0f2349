import numpy as np
import pytest

from rerank_server import RerankError
from rerank_server.config import load_config
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.model_store import save_model
from rerank_server.core.trees.model import TreeModel
from tests.forests import random_forest


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "rerank.yaml").write_text(text, encoding=encoding)
        return load_config(tmp_path / "rerank.yaml")

    return load


BOMB = "a: &a [1,1,1,1,1,1,1,1,1]\n" + "".join(
    f"{b}: &{b} [{f'*{a},' * 9}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    "text, message",
    [
        ("featurs: {}", 'featurs: unknown key. Did you mean "features"'),
        ("opensearch: {indx: a}", 'opensearch.indx: unknown key. Did you mean "index"'),
        ("features: {a: {field: b, reduse: max}}", 'features.a.reduse: unknown key. Did you mean "reduce"'),
        ("features: {a: {feild: b}}", "features.a: a feature needs exactly one of the keys query, field"),
        ("features: {a: {field: b, categorical: true, reduce: max}}", "only one of"),
        (
            "features: {a: {relative: votez}, votes: {field: v}}",
            'features.a.relative: .*Did you mean "votes"',
        ),
        ("features:\n  a: {field: b}\n  a: {field: c}", 'line 3: .*duplicate key "a"'),
        ("first_stage: {match: {title: {{query}} }}", "Put quotes|put quotes"),
        ('first_stage: {match: {title: "{{keywords}}"}}', "first_stage: unknown placeholder {{keywords}}"),
        ('first_stage: {match: {"{{query}}": a}}', "not in a key"),
        ('first_stage: {script: {script: {source: "{{query}}"}}}', "pass it in `params`"),
        ('first_stage: {script: {script: "{{query}}"}}', "pass it in `params`"),
        ("pipeline: {window: 0}", "pipeline.window: input should be greater"),
        ("models: {first_stage: x}", "built in"),
        (
            'opensearch: {index: "${NOT_SET_ANYWHERE}"}',
            "opensearch.index: the environment variable NOT_SET_ANYWHERE",
        ),
        ("version: 2", "version"),
        ("- a", "expected keys"),
        ("a: [", "not valid YAML"),
        (BOMB, "past the limit"),
        ("a: " + "[" * 5000, "not valid YAML"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_with_its_place(load, text, message):
    with pytest.raises(RerankError, match=f"rerank.yaml.*({message})"):
        load(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_environment_fills_values_and_words_stay_words(load, monkeypatch, encoding):
    monkeypatch.setenv("SECRET", "p: #w")
    config = load(
        'opensearch: {index: 2024, password: "${SECRET}"}\nmodels:\nfeatures: {no: {field: é, contains: no}}',
        encoding,
    )
    assert (config.opensearch.index, config.opensearch.password.get_secret_value()) == ("2024", "p: #w")
    assert config.feature_set.to_json() == {"no": {"field": "é", "contains": "no"}}
    assert "p: #w" not in repr(config)


def test_a_query_string_takes_the_users_words_as_text(load):
    config = load('first_stage: {query_string: {query: "{{query}}"}}')
    assert config.first_stage == {"query_string": {"query": "{{query}}", "escape": True}}


TRAINED = """first_stage: {match_all: {}}
features: {a: {first_stage: score}, b: {relative: a}}
models: {ltr: ltr}
"""


@pytest.mark.parametrize(
    "text, message",
    [
        (TRAINED.replace("relative: a", "field: a"), 'trained with "b" as'),
        (TRAINED.replace("b: ", "c: "), 'needs the feature "b"'),
        (TRAINED + "pipeline: {window: 50}", "window of 100"),
        (TRAINED.replace("match_all", "match_none"), "scores of first_stage"),
    ],
)
def test_a_model_that_would_see_other_features_is_not_loaded(load, tmp_path, text, message):
    forest = random_forest(np.random.default_rng(0), n_trees=1, n_leaves=4, n_features=2)
    features = FeatureSet(load(TRAINED).features)
    save_model(
        TreeModel(forest, features, {"window": 100, "first_stage": {"match_all": {}}}), tmp_path / "ltr"
    )
    assert load(TRAINED).load_models()["ltr"].feature_names == ("a", "b")
    with pytest.raises(RerankError, match=f"models.ltr: .*{message}"):
        load(text).load_models()
