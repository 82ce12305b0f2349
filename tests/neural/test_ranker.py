import os
import subprocess
import sys
from typing import get_args

import numpy as np
import pytest
import sklearn
import torch
from sklearn.model_selection import GridSearchCV, GroupKFold

from rerank_server import RerankError, load_model
from rerank_trainer import HybridRanker, LambdaMARTRanker, NeuralRanker, hybrid
from rerank_trainer.datasets.arrays import dataset_from_arrays
from rerank_trainer.fitting import RunOptions
from rerank_trainer.neural import loop
from rerank_trainer.neural.export import load_weights
from rerank_trainer.neural.losses import LossName
from rerank_trainer.neural.network import Network, Shape
from rerank_trainer.neural.params import NeuralParams
from rerank_trainer.neural.training import train_network
from tests.rankings import learnable

X, y, qid = learnable()
VALID, TEST = learnable(seed=1), learnable(seed=2)


def quality(ranker, data=TEST):
    return ranker.score(data[0], data[1], qid=data[2])


@pytest.mark.parametrize("loss", get_args(LossName))
def test_every_loss_learns(loss):
    assert quality(NeuralRanker(loss, epochs=15).fit(X, y, qid=qid)) > 0.92


@pytest.mark.parametrize("attention", [False, True])
def test_served_scores_match_torch(attention):
    model = NeuralRanker(epochs=3, attention=attention).fit(X, y, qid=qid).model_
    load_weights(network := Network(Shape(6, (64, 32), 1, attention)), model.graph)
    sizes = [1, 7, 7, 100, 3]
    rows = TEST[0][: sum(sizes)]
    expected = network(torch.from_numpy(model.encoding(rows)), sizes).detach().numpy()
    assert np.abs(model.score_lists(rows, np.cumsum([0, *sizes])) - expected).max() < 1e-4


def test_attention_learns_what_only_the_list_shows():
    def lists(seed):
        """The best rows are those near their list's mean, which lies anywhere."""
        rng = np.random.default_rng(seed)
        offsets = rng.normal(size=(300, 10))
        values = offsets + rng.normal(size=(300, 1)) * 2
        near = abs(offsets - offsets.mean(axis=1, keepdims=True)) < 0.4
        rows = rng.permutation(3000)
        return values.reshape(-1, 1)[rows], near.ravel()[rows], (np.arange(3000) // 10)[rows]

    (X, y, qid), test = lists(0), lists(1)
    settings = {"epochs": 20, "noise": 0, "learning_rate": 0.01, "input_transform": "standard"}
    alone, across = (NeuralRanker(attention=on, **settings).fit(X, y, qid=qid) for on in (False, True))
    assert quality(across, test) > quality(alone, test) + 0.1
    own = test[2] == 5
    assert across.predict(test[0], qid=test[2])[own] == pytest.approx(
        across.model_.score(test[0][own]), abs=1e-5
    )
    with pytest.raises(RerankError, match="Pass `qid`"):
        across.predict(test[0])
    with pytest.raises(RerankError, match="attention takes at most 2,000"):
        across.model_.score(test[0])


def test_the_kept_epoch_is_the_best_on_validation():
    ranker = NeuralRanker(epochs=30, patience=3).fit(X, y, qid=qid, eval_set=VALID)
    history, kept = ranker.model_.facts["history"], ranker.model_.facts["kept"]["epochs"]
    assert quality(ranker, VALID) == pytest.approx(max(history)) == history[kept - 1]
    assert len(history) == min(kept + 3, 30)


def test_a_seed_fixes_the_model_and_leaves_torchs_state_alone():
    before = torch.get_rng_state(), torch.get_num_threads()
    versions = [
        NeuralRanker(epochs=2, random_state=seed).fit(X, y, qid=qid).model_.version for seed in (0, 0, 1)
    ]
    assert versions[0] == versions[1] != versions[2]
    assert torch.equal(torch.get_rng_state(), before[0]) and torch.get_num_threads() == before[1]


def test_an_interrupted_run_resumes_to_the_same_model(tmp_path):
    parts, params = [dataset_from_arrays(*each) for each in ((X, y, qid), VALID)], NeuralParams(epochs=6)
    done = []

    def interrupt_once(_):
        done.append(1)
        if len(done) == 3:
            raise KeyboardInterrupt

    options = RunOptions(checkpoint=tmp_path / "checkpoint", progress=interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        train_network(*parts, params, options)
    assert train_network(*parts, params, options).version == train_network(*parts, params).version
    assert len(done) == 6 and not options.checkpoint.exists()


def test_fine_tuning_starts_from_the_saved_model(tmp_path):
    first = NeuralRanker(epochs=15, hidden=[8]).fit(X, y, qid=qid)
    first.save(tmp_path)
    few = learnable(4, seed=5)
    tuned = NeuralRanker(epochs=2).fit(*few[:2], qid=few[2], init_model=tmp_path)
    fresh = NeuralRanker(epochs=2, hidden=[8]).fit(*few[:2], qid=few[2])
    assert (
        quality(tuned) > quality(first) - 0.01 > quality(fresh)
        and tuned.model_.version != first.model_.version
    )
    turned = NeuralRanker(epochs=20, learning_rate=0.02).fit(X, 3 - y, qid=qid, init_model=first)
    assert turned.score(TEST[0], 3 - TEST[1], qid=TEST[2]) > 0.9
    with pytest.raises(RerankError, match=r"hidden is \[4\], but the first model has \[8\]"):
        NeuralRanker(hidden=[4]).fit(X, y, qid=qid, init_model=first)
    with pytest.raises(RerankError, match="only to trees"):
        LambdaMARTRanker().fit(X, y, qid=qid, init_model=first)


def test_a_diverged_run_says_so_and_keeps_its_best(monkeypatch):
    run_epoch = loop.Descent.run_epoch

    def with_a_huge_step_later(self, epoch):
        if epoch == 4:
            self._params = self._params.model_copy(update={"learning_rate": 1e20})
        run_epoch(self, epoch)

    monkeypatch.setattr(loop.Descent, "run_epoch", with_a_huge_step_later)
    with pytest.warns(RuntimeWarning, match="diverged in epoch 5, so the model is that of epoch [1-4]"):
        ranker = NeuralRanker(epochs=9).fit(X, y, qid=qid, eval_set=VALID)
    assert quality(ranker, VALID) == pytest.approx(max(ranker.model_.facts["history"]))
    assert ranker.model_.facts["diverged_in_epoch"] == 5


@pytest.mark.parametrize(
    "settings, labels, message",
    [
        ({"learning_rate": 1e20}, y, "diverged in epoch 1, before there was a model"),
        ({"loss": "lamdarank"}, y, "loss: input should be 'lambdarank'"),
        ({"hidden": [0]}, y, "hidden.0"),
        ({"device": "abacus"}, y, 'device "abacus"'),
        ({}, 0 * y, "no order to learn"),
    ],
)
def test_a_bad_run_says_why(settings, labels, message):
    with pytest.raises(RerankError, match=message):
        NeuralRanker(epochs=2, **settings).fit(X, labels, qid=qid)


def test_without_torch_the_message_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(RerankError, match=r'pip install "\.\[neural\]"'):
        NeuralRanker().fit(X, y, qid=qid)


def test_importance_finds_the_features_that_matter():
    shares = NeuralRanker(epochs=15).fit(X, y, qid=qid).feature_importances_
    assert shares[0] > shares[1] > 3 * shares[2:].max()


def test_scikit_learn_searches_over_it():
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(NeuralRanker(epochs=8), {"learning_rate": [1e-7, 0.01]}, cv=GroupKFold(2))
        search.fit(X, y, groups=qid, qid=qid)
    assert search.best_params_ == {"learning_rate": 0.01}


def test_a_hybrid_leans_on_the_better_parent_as_held_out_queries_show(tmp_path):
    """Deep trees on noisy labels fit the training rows far better than the network, and others worse."""
    noisy = np.where(np.random.default_rng(0).random(len(y)) < 0.5, np.roll(y, 40), y)
    trees = LambdaMARTRanker(20, max_leaves=200, min_samples_leaf=1, l2=0, learning_rate=1)
    both = HybridRanker(trees, NeuralRanker(epochs=10)).fit(X, noisy, qid=qid)
    (_, forest), (_, network) = both.model_.parts
    assert np.corrcoef(forest.score(X), noisy)[0, 1] > np.corrcoef(network.score(X), noisy)[0, 1]
    assert both.model_.facts["network_share"] > 0.5
    both.save(tmp_path)
    expected = sum(weight * part.score(X) for weight, part in both.model_.parts)
    assert load_model(tmp_path).score(X) == pytest.approx(expected, abs=1e-5)


def test_a_hybrids_last_trees_have_the_settings_that_its_trial_tested(monkeypatch):
    runs, train_model = [], hybrid.train_model

    def watched(*arguments):
        runs.append(train_model(*arguments))
        return runs[-1]

    monkeypatch.setattr(hybrid, "train_model", watched)
    HybridRanker(LambdaMARTRanker(patience=5), NeuralRanker(epochs=1)).fit(X, np.roll(y, 3), qid=qid)
    tried, _, last, _ = (each.facts["params"] for each in runs)
    assert last == tried | {"n_estimators": runs[0].forest.n_trees}
    with pytest.raises(RerankError, match="to the hybrid itself"):
        HybridRanker(LambdaMARTRanker(categorical_features=[0])).fit(X, y, qid=qid)


@pytest.mark.parametrize("kind", [LambdaMARTRanker, NeuralRanker])
def test_a_rare_second_label_is_not_lost_to_the_trial_run(kind):
    click = np.where(qid == qid[0], X[:, 0] > 0, np.nan)
    ranker = kind(tradeoff="mix:relevance=0.7,click=0.3").fit(X, {"relevance": y, "click": click}, qid=qid)
    assert ranker.score(TEST[0], {"relevance": TEST[1], "click": TEST[1]}, qid=TEST[2]) > 0.7


def test_onnx_runtime_is_told_to_send_and_store_nothing_before_it_loads():
    program = (
        "import os, sys; from rerank_trainer import extras; "
        "print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    )
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment).split() == [
        b"1",
        b"False",
    ]
