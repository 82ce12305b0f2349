"""The suite that every scorer passes."""

import pytest

from rerank_server.core.text.matcher import open_matcher
from rerank_server.core.text.settings import TextSettings
from rerank_server.scoring.cascade import CascadeScorer, Stage
from rerank_server.scoring.first_stage import FirstStageScorer
from rerank_server.scoring.text import TextScorer
from tests.scoring.contract import ScorerContract
from tests.text.samples import CROSS_ENCODER, MINILM


def text_scorer(folder):
    settings = TextSettings(text_model=str(folder), fields=("title", "text"), cache_size=3)
    return TextScorer(open_matcher(settings, folder))


class TestText(ScorerContract):
    tolerance = 0

    @pytest.fixture(params=[MINILM, CROSS_ENCODER, "dssm"])
    def scorer(self, request, exported):
        return text_scorer(exported(request.param))


class TestCascade(ScorerContract):
    looks_across_list = True

    @pytest.fixture
    def scorer(self, exported):
        cross = text_scorer(exported(CROSS_ENCODER))
        return CascadeScorer([Stage("first", FirstStageScorer()), Stage("cross", cross, 3)])
