"""Each loss against its formula, written plainly in torch and differentiated by autograd."""

import itertools
from typing import get_args

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from rerank_trainer.evaluation.metrics import Metric
from rerank_trainer.lambdamart.lambdas import new_scratch, query_lambdas, sort_query
from rerank_trainer.lambdamart.objective import make_lists
from rerank_trainer.neural.losses import LossName, LossOptions, RankingLoss

RANKING_LOSSES = [name for name in get_args(LossName) if name != "pointwise"]
GRADES = [[2, 0, 1, 0], [1, 1], [3], [0, 1, 0, 0, 2, 2]]
GAINS, OFFSETS = 2.0 ** np.concatenate(GRADES) - 1, np.cumsum([0, *map(len, GRADES)])
SCORES = np.random.default_rng(0).normal(size=len(GAINS))
TAUGHT = [slice(0, 4), slice(7, 13)]


def pairs(rows):
    return [(i, j) for i, j in itertools.permutations(range(rows.start, rows.stop), 2) if GAINS[i] > GAINS[j]]


def pairwise(cost, s):
    return sum(cost(s[i] - s[j]) for rows in TAUGHT for i, j in pairs(rows)) / ((5 + 11) / 2)


def pointwise(s, lists):
    losses = [
        binary_cross_entropy_with_logits(s[r], torch.tensor(GAINS[r] / 7), reduction="none") for r in lists
    ]
    return torch.cat(losses).mean() * len(lists)


def irsvm(s):
    # How much NDCG@1 falls per unit of gain, when a document of this gain gives way: over the queries that
    # have one, the chance that it is first, over the first one's gain.
    falls = {7: 1 / 7, 3: (1 / 3 + 1 / (2 * 3)) / 2, 1: (0 + 1 / 2 + 0) / 3}
    return sum(
        falls[GAINS[i]] * (GAINS[i] - GAINS[j]) * (1 - s[i] + s[j]).relu() / len(pairs(rows))
        for rows in TAUGHT
        for i, j in pairs(rows)
    )


FORMULAS = {
    "ranknet": lambda s: pairwise(lambda margin: softplus(-margin), s),
    "hinge": lambda s: pairwise(lambda margin: (1 - margin).relu(), s),
    "irsvm": irsvm,
    "pointwise": lambda s: pointwise(s, [slice(*pair) for pair in itertools.pairwise(OFFSETS)]),
    "ranknet_l": lambda s: (FORMULAS["ranknet"](s) + pointwise(s, TAUGHT)) / 2,
    "listnet": lambda s: sum(
        -torch.tensor(np.log2(GAINS[rows] + 1)).softmax(0) @ s[rows].log_softmax(0) for rows in TAUGHT
    ),
}


def value_and_pull(formula, scores):
    s = torch.tensor(scores, requires_grad=True)
    (loss := formula(s)).backward()
    return loss.item(), -s.grad.numpy()


def log_chance(s, prefix):
    return sum(
        s[row] - s[[r for r in range(len(s)) if r not in prefix[:at]]].logsumexp(0)
        for at, row in enumerate(prefix)
    )


@pytest.mark.parametrize("name", FORMULAS)
def test_a_loss_and_its_gradient_equal_the_formula(name):
    expected, pull = value_and_pull(FORMULAS[name], SCORES)
    found = RankingLoss(name, GAINS, OFFSETS)(SCORES)
    assert found.loss == pytest.approx(expected, rel=1e-5)
    assert found.lambdas == pytest.approx(pull, abs=1e-6)


@pytest.mark.parametrize("top_k, prefix", [(None, [2, 0, 3]), (2, [2, 0])])
def test_listmle_is_the_likelihood_of_the_labels_order(top_k, prefix):
    expected, pull = value_and_pull(lambda s: -log_chance(s, prefix) / len(prefix), SCORES[:4])
    loss = RankingLoss(
        "listmle", np.array([3.0, 0, 7, 1]), np.array([0, 4]), options=LossOptions(top_k=top_k)
    )
    assert loss(SCORES[:4]).loss == pytest.approx(expected, rel=1e-5)
    assert loss(SCORES[:4]).lambdas == pytest.approx(pull, abs=1e-6)


def test_listmle_favours_neither_of_two_tied_rows():
    loss = RankingLoss("listmle", np.array([1.0, 1, 0]), np.array([0, 3]))
    first, second, _ = np.mean([loss(np.zeros(3), seed=seed).lambdas for seed in range(2000)], axis=0)
    assert first == pytest.approx(second, abs=0.02)


def test_top_k_listnet_averages_to_the_cross_entropy_over_all_prefixes():
    grades = torch.tensor([2.0, 0, 1, 0])

    def exact(s):
        prefixes = map(list, itertools.permutations(range(4), 2))
        return -sum(log_chance(grades, each).exp() * log_chance(s, each) for each in prefixes) / 2

    expected, pull = value_and_pull(exact, SCORES[:4])
    loss = RankingLoss("listnet", GAINS[:4], OFFSETS[:2], options=LossOptions(top_k=2))
    drawn = [loss(SCORES[:4], seed=seed) for seed in range(8000)]
    assert np.mean([each.loss for each in drawn]) == pytest.approx(expected, abs=0.01)
    assert np.mean([each.lambdas for each in drawn], axis=0) == pytest.approx(pull, abs=0.01)


def test_lambdarank_pulls_as_lambdamart_does():
    lists, scratch, scores = (
        make_lists(Metric("ndcg"), GAINS, OFFSETS),
        new_scratch(6),
        SCORES.astype(np.float32),
    )
    expected = np.zeros((2, len(GAINS)), np.float32)

    @numba.njit
    def pull(lists, scores, scratch, expected):
        sort_query(scores, 7, 6, 0, scratch)
        query_lambdas(lists, 3, scores, scratch, expected[0], expected[1])

    pull(lists, scores, scratch, expected)
    found = RankingLoss("lambdarank", GAINS, OFFSETS)(SCORES[7:], np.array([3]))
    assert found.lambdas.tolist() == expected[0, 7:].tolist() and found.lambdas.any()


@pytest.mark.parametrize("name", RANKING_LOSSES)
@pytest.mark.parametrize(
    "gains, offsets", [([1, 1, 1], [0, 3]), ([0, 0, 0], [0, 3]), ([0, 1, 3], [0, 1, 2, 3])]
)
def test_tied_labels_and_lone_documents_give_zero_loss(name, gains, offsets):
    found = RankingLoss(name, np.array(gains, float), np.array(offsets))(SCORES[:3])
    assert (found.loss, found.lambdas.tolist()) == (0, [0, 0, 0])


@pytest.mark.parametrize("name", get_args(LossName))
@given(seed=st.integers(0, 999), scale=st.sampled_from([1, 1e4]))
def test_neither_other_lists_nor_unlabelled_rows_enter_a_loss(name, seed, scale):
    rng = np.random.default_rng(seed)
    scores, loss = rng.normal(size=len(GAINS)) * scale, RankingLoss(name, GAINS, OFFSETS)
    whole = loss(scores)
    assert np.isfinite(whole.loss) and np.isfinite(whole.lambdas).all()
    assert loss(np.r_[scores[7:], scores[:4]], np.array([3, 0])).lambdas.tolist() == [
        *whole.lambdas[7:],
        *whole.lambdas[:4],
    ]

    places = rng.integers(0, len(GAINS), 3)
    offsets = OFFSETS + (places[:, None] < OFFSETS).sum(axis=0)
    gains = np.r_[np.insert(GAINS, places, np.nan), np.nan]
    masked = RankingLoss(name, gains, np.r_[offsets, len(gains)])(np.r_[np.insert(scores, places, 50), 0])
    assert masked.lambdas[~np.isnan(gains)].tolist() == whole.lambdas.tolist()
    assert masked.loss == whole.loss and not masked.lambdas[np.isnan(gains)].any()


@pytest.mark.parametrize("name", get_args(LossName))
def test_a_query_of_weight_zero_pulls_nothing(name):
    lambdas = RankingLoss(name, GAINS, OFFSETS, 1.0 * (np.arange(13) >= 4))(SCORES).lambdas
    assert not lambdas[:4].any() and lambdas[7:].any()


def test_the_tensor_form_has_the_same_value_and_gradient():
    loss = RankingLoss("ranknet", GAINS, OFFSETS)
    value, pull = value_and_pull(loss.of_tensor, SCORES)
    assert value == pytest.approx(loss(SCORES).loss) and pull == pytest.approx(loss(SCORES).lambdas)
