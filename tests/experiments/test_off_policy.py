import csv
import gzip
from collections import Counter

import numpy as np
import pytest

from benchmarks.experiment_errors import off_policy_errors
from rerank_trainer.experiments.off_policy import LoggedChoices, as_mixture

N_ITEMS = 34


def test_both_estimates_by_hand():
    rewards, chances = np.array([1.0, 0, 0, 1]), np.array([0.8, 0.2, 0.4, 0.6])
    log = LoggedChoices(np.zeros(4, int), np.array([0, 0, 0, 1]), chances, rewards, np.arange(4), 2)
    value = log.value_of(np.array([1.0, 0]))
    assert value.snips.value == pytest.approx(1.25 / (1.25 + 5 + 2.5))
    # Each half's table is the other half's mean for the choice, with five searches at that half's mean.
    even, odd = (0 + 5 * 0.5) / (1 + 5), (1 + 5 * 0.5) / (2 + 5)
    corrections = 1.25 * (1 - even) + 5 * (0 - odd) + 2.5 * (0 - even)
    assert value.doubly_robust.value == pytest.approx((2 * even + 2 * odd + corrections) / 4)


def read_obd(path):
    with gzip.open(path, "rt") as lines:
        return [
            (
                int(row["position"]) - 1,
                int(row["item_id"]),
                float(row["propensity_score"]),
                float(row["click"]),
            )
            for row in csv.DictReader(lines)
        ]


@pytest.mark.parametrize(("source", "target"), [("bts", "random"), ("random", "bts")])
def test_estimates_on_the_open_bandit_dataset_match_plain_sums_and_the_other_policys_clicks(
    public_data, source, target
):
    rows, others = (read_obd(public_data / "obd" / f"{name}-men.csv.gz") for name in (source, target))
    pairs, slots = Counter(row[:2] for row in others), Counter(row[0] for row in others)
    policy = [
        [1 / N_ITEMS if target == "random" else pairs[slot, item] / slots[slot] for item in range(N_ITEMS)]
        for slot in range(3)
    ]
    log = LoggedChoices(*map(np.array, zip(*rows, strict=True)), np.arange(len(rows)), N_ITEMS)
    value, tables = log.value_of(np.array(policy)), log.reward_tables.tolist()

    weights = [policy[slot][item] / chance for slot, item, chance, _ in rows]
    snips = sum(weight * row[3] for weight, row in zip(weights, rows, strict=True)) / sum(weights)
    robust = sum(
        sum(p * q for p, q in zip(policy[slot], tables[n % 2][slot], strict=True))
        + weights[n] * (click - tables[n % 2][slot][item])
        for n, (slot, item, _, click) in enumerate(rows)
    )
    assert [value.snips.value, value.doubly_robust.value] == pytest.approx(
        [snips, robust / len(rows)], rel=1e-9
    )
    observed = sum(row[3] for row in others) / len(others)
    print(f"{target} from {source}: {value}; observed {observed}")  # the docs quote this
    assert all(each.low < observed < each.high for each in value[:2])


def test_intervals_from_a_bandits_own_log_cover_the_truth():
    errors = np.array([off_policy_errors(seed)[:-1] for seed in range(500, 512)])
    assert errors[..., 0].mean() >= 0.9 and errors[..., 2].mean() < 0.5


def test_untried_weights_are_a_mixture_of_their_nearest_neighbours():
    choices = [{"relevance": 1}, {"relevance": 1, "freshness": 1}, {"freshness": 1}]
    assert as_mixture({"relevance": 0.9, "freshness": 0.1}, choices).tolist() == [0.8, 0.2, 0]
    assert as_mixture({"diversity": 1}, choices) is None
