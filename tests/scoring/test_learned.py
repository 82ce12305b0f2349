import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from rerank_server import load_model
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.scoring.first_stage import FirstStageScorer
from rerank_server.scoring.learned import LearnedScorer
from rerank_trainer import HybridRanker, LambdaMARTRanker, MultiTaskRanker, NeuralRanker, RankBoostRanker
from tests.scoring.contract import ScorerContract

FEATURES = {
    "price": {"field": "price"},
    "named": {"overlap": "title"},
    "brand": {"field": "brand", "categorical": True},
}
RANKERS = {
    "lambdamart": LambdaMARTRanker(30),
    "rankboost": RankBoostRanker(30),
    "network": NeuralRanker(epochs=3),
    "multitask": MultiTaskRanker(epochs=3),
    "hybrid": HybridRanker(LambdaMARTRanker(30), NeuralRanker(epochs=3)),
}


def saved_and_loaded(ranker, folder):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {"price": rng.uniform(0, 40, 400), "named": rng.random(400), "brand": rng.choice(list("abc"), 400)}
    )
    X.loc[::9, "price"] = np.nan
    y = np.digitize(2 * X["named"] - X["price"].fillna(20) / 40 + (X["brand"] == "b"), [0.5, 1.5])
    labels = {"relevance": y, "cheap": X["price"] < 10} if isinstance(ranker, MultiTaskRanker) else y
    ranker.fit(X, labels, qid=np.arange(400) // 10).save(folder)
    model = load_model(folder)
    assert model.version == ranker.model_.version
    assert model.score(X).tolist() == pickle.loads(pickle.dumps(ranker)).model_.score(X).tolist()
    return LearnedScorer(model.with_features(FeatureSet.from_json(FEATURES, "test")))


class TestLearned(ScorerContract):
    @pytest.fixture(scope="class", params=RANKERS)
    @classmethod
    def scorer(cls, request, tmp_path_factory):
        return saved_and_loaded(RANKERS[request.param], tmp_path_factory.mktemp("model"))


class TestAttention(ScorerContract):
    looks_across_list = True

    @pytest.fixture(scope="class")
    @classmethod
    def scorer(cls, tmp_path_factory):
        return saved_and_loaded(NeuralRanker(epochs=3, attention=True), tmp_path_factory.mktemp("model"))


class TestFirstStage(ScorerContract):
    @pytest.fixture
    def scorer(self):
        return FirstStageScorer()


def test_a_network_is_served_without_torch(tmp_path):
    saved_and_loaded(RANKERS["hybrid"], tmp_path)
    program = f"""
import sys
sys.modules["torch"] = sys.modules["rerank_trainer"] = None
from rerank_server import Reranker
import rerank_server.transport.worker
print(Reranker({str(tmp_path)!r}).rerank("", features=[[30, 0, 0], [3, 1, 0]]).order.tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[1, 0]\n"
    assert b"site-packages" not in (tmp_path / "network.onnx").read_bytes()
