import json
from functools import cache
from pathlib import Path

import pytest

from rerank_server import Reranker
from rerank_trainer.text.export import export
from rerank_trainer.text.originals import load_original


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Exports a hub model once per run. The user's cache could hold an export by older code."""

    @cache
    def folder_of(name):
        folder = tmp_path_factory.mktemp("exports") / name.rpartition("/")[2]
        export(load_original(name, Path()), folder)
        return folder

    return folder_of


@pytest.fixture
def configured(tmp_path):
    """Makes a reranker from the sections of a config."""

    def reranker(**sections):
        (tmp_path / "rerank.yaml").write_text(json.dumps(sections, default=str))
        return Reranker.from_config(tmp_path / "rerank.yaml")

    return reranker
