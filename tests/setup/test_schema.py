import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from rerank_trainer.setup.writing import SCHEMA_FILE, config_schema

ROOT = Path(__file__).parents[2]
PUBLISHED = json.loads((ROOT / "plugin_config" / SCHEMA_FILE).read_text())
EXAMPLES = {
    **{path.name: path.read_text() for path in (ROOT / "plugin_config").glob("*.yaml")},
    **{
        f"{path.name}-{number}": text
        for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
        for number, text in enumerate(re.findall(r"```yaml\n(.*?)```", path.read_text("utf-8"), re.DOTALL))
        if YAML(typ="safe").load(text).keys() <= PUBLISHED["properties"].keys()
    },
}


def complaints(text):
    return [
        error.message for error in Draft202012Validator(PUBLISHED).iter_errors(YAML(typ="safe").load(text))
    ]


def test_the_published_schema_is_todays():
    Draft202012Validator.check_schema(PUBLISHED)
    assert json.loads(config_schema()) == PUBLISHED, "Run `make schema`."


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_editor_accepts_every_example(name):
    assert complaints(EXAMPLES[name]) == []


@pytest.mark.parametrize(
    "text",
    [
        "featurs: {}",
        "features: {a: {feild: b}}",
        "pipeline: {window: 0}",
        "objectives: {freshness: {field: a, half_life: soon}}",
        "experiment: {name: e, arms: {a: {share: 1, weights: {relevance: -1}}}}",
    ],
)
def test_an_editor_marks_a_mistake(text):
    assert complaints(text)
