import numpy as np
import pandas as pd
import pytest

from rerank_server import Reranker, RerankError
from rerank_trainer import MultiTaskRanker, NeuralRanker
from rerank_trainer.neural.balancing import Balancer
from tests.rankings import learnable


def two_tasks(seed):
    X, y, qid = learnable(seed=seed)
    return X, pd.DataFrame({"relevance": y, "purchase": 1.0 * (X[:, 2] > 0.5)}), qid


X, Y, qid = two_tasks(0)
X_TEST, Y_TEST, QID_TEST = two_tasks(1)


@pytest.mark.parametrize("weights", [None, {"purchase": 2}, "uncertainty", "gradnorm"])
def test_each_head_learns_its_own_task(weights):
    ranker = MultiTaskRanker(task_weights=weights, epochs=15).fit(X, Y, qid=qid, eval_set=two_tasks(2))
    heads = ranker.predict_tasks(X_TEST)
    assert np.corrcoef(heads["relevance"], Y_TEST["relevance"])[0, 1] > 0.8
    assert np.corrcoef(heads["purchase"], Y_TEST["purchase"])[0, 1] > 0.7
    assert ranker.predict(X_TEST).tolist() == heads["relevance"].tolist()
    assert (ranker.model_.facts["task_weights"]["purchase"] == 1) == (weights is None)


def test_a_missing_label_is_not_a_zero():
    """Purchases are known only where they are likely, so zeros in the gaps would turn the head around."""
    hidden = Y.assign(purchase=np.where(X[:, 3] > 0, np.nan, X[:, 3] > -0.7))
    masked, zeroed = (
        MultiTaskRanker(epochs=15).fit(X, labels, qid=qid).predict_tasks(X_TEST)["purchase"]
        for labels in (hidden, hidden.fillna(0))
    )
    high, middle = X_TEST[:, 3] > 0.5, abs(X_TEST[:, 3] + 0.35) < 0.2
    assert masked[high].mean() > masked[middle].mean() and zeroed[high].mean() < zeroed[middle].mean()


def test_a_task_with_few_labels_gains_from_a_related_one():
    def labelled(seed):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(6000, 8))
        merit = X[:, 0] * X[:, 1] + np.abs(X[:, 2])
        return (
            X,
            np.c_[merit + rng.normal(size=6000) > 1.5, merit + rng.normal(size=6000) > 0.5],
            np.arange(6000) // 20,
        )

    (X, Y, qid), (X_test, Y_test, qid_test) = labelled(0), labelled(1)
    kept = qid % 20 == 0
    both = MultiTaskRanker(epochs=15).fit(X, np.c_[np.where(kept, Y[:, 0], np.nan), Y[:, 1]], qid=qid)
    alone = NeuralRanker().fit(X[kept], Y[kept, 0], qid=qid[kept])
    assert both.score(X_test, Y_test, qid=qid_test) > alone.score(X_test, Y_test[:, 0], qid=qid_test) + 0.03


def test_uncertainty_settles_on_weights_inverse_to_the_losses():
    balancer = Balancer("uncertainty", 2)
    for _ in range(600):
        balancer.update(np.array([2.0, 0.5]), list)
    assert balancer.weights == pytest.approx([0.4, 1.6], abs=0.01)


def test_gradnorm_evens_out_the_gradients_of_tasks_that_learn_alike():
    balancer = Balancer("gradnorm", 2)
    for _ in range(200):
        balancer.update(np.array([5.0, 1.0]), lambda: np.array([3.0, 1.0]))
    assert balancer.weights == pytest.approx([0.5, 1.5], abs=0.05)


def test_gradnorm_survives_a_loss_that_rounds_below_zero():
    (balancer := Balancer("gradnorm", 2)).update(np.array([-1e-9, 1.0]), lambda: np.ones(2))
    assert np.isfinite(balancer.weights).all()


def test_weights_on_the_heads_change_the_order_without_retraining():
    ranker = MultiTaskRanker(epochs=15).fit(X, Y, qid=qid)
    reranker, rows = Reranker(ranker.model_), X_TEST[:15]
    for head, scores in ranker.predict_tasks(rows).items():
        assert (
            reranker.rerank("", features=rows, weights={head: 1}).order.tolist()
            == np.argsort(-scores).tolist()
        )


@pytest.mark.parametrize(
    "settings, labels, message",
    [
        ({}, Y["relevance"], "one task only"),
        ({"tasks": ["relevance", "purchse"]}, Y, 'no labels named "purchse".*Did you mean "purchase"'),
        ({"task_weights": {"purchse": 1}}, Y, 'Did you mean "purchase"'),
        ({}, Y.assign(purchase=np.nan), 'different labels for "purchase"'),
        ({}, Y.assign(purchase=np.inf), "infinite in row 0"),
        ({"tasks": ["a", "b", "c"]}, Y.to_numpy(), "a column for each"),
    ],
)
def test_bad_tasks_are_named(settings, labels, message):
    with pytest.raises(RerankError, match=message):
        MultiTaskRanker(epochs=1, **settings).fit(X, labels, qid=qid)
