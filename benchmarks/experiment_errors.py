"""How often a report is wrong: false winners, power, what interleaving saves, and off-policy coverage.

All users are simulated. The report's own statistics judge each test, once a day.
"""

import argparse

import numpy as np

from benchmarks import experiment_regret as regret
from benchmarks import experiment_world as world
from benchmarks.machine import print_table
from rerank_server.experiments.interleaving import team_draft
from rerank_trainer.experiments.off_policy import LoggedChoices, as_mixture
from rerank_trainer.experiments.statistics import ALPHA, always_valid, ratio_by_user

N_DAYS, N_USERS, MOST_SEARCHES = 30, 6000, 400_000
Z_95 = 1.96


def daily_test(rng: np.random.Generator, lifts: tuple[float, ...], rate: float) -> tuple[bool, bool, bool]:
    """Return whether any look named a winner, whether one named the last arm, and whether a z-test did.

    Activity is log-normal, and one user in 200 is a robot with 100 searches a day. Click rates differ too.
    """
    activity = np.where(rng.random(N_USERS) < 0.005, 100, rng.lognormal(-2, 1.5, N_USERS))
    arms = rng.integers(len(lifts), size=N_USERS)
    rates = np.minimum(rng.beta(1.5, 1.5 * (1 - rate) / rate, N_USERS) * (1 + np.array(lifts))[arms], 1)
    searches = rng.poisson(activity, (N_DAYS, N_USERS))
    clicks = np.zeros_like(searches)
    active = searches > 0
    clicks[active] = rng.binomial(searches[active], np.broadcast_to(rates, searches.shape)[active])
    by_arm = [
        (clicks[:, arms == arm].cumsum(0), searches[:, arms == arm].cumsum(0)) for arm in range(len(lifts))
    ]
    any_winner = right_winner = naive = False
    for day in range(N_DAYS):
        baseline, *rivals = (ratio_by_user(totals[day], counts[day]) for totals, counts in by_arm)
        signs = [always_valid(each, baseline, alpha=ALPHA / len(rivals)).sign for each in rivals]
        any_winner, right_winner = any_winner or any(signs), right_winner or signs[-1] > 0
        (p, n), (q, m) = (
            (totals[day].sum() / counts[day].sum(), counts[day].sum()) for totals, counts in by_arm[:2]
        )
        naive |= abs(p - q) > Z_95 * np.sqrt(p * (1 - p) / n + q * (1 - q) / m)
    return any_winner, right_winner, naive


def searches_needed(seed: int, weights: list[dict[str, float]], n_runs: int = 100) -> list[tuple[int, float]]:
    """Return, for A/B and for interleaving, the searches by which 80% of runs found the better of two arms.

    Each also has the share of runs that named the wrong one. All users have the same taste for relevance.
    """
    users, rng = world.audience(seed, 1), np.random.default_rng(seed)
    orders, n_queries = world.orders(users, weights), len(users.searches)
    apart = world.click_chances(users, weights)["relevance"]
    truth = np.sign(np.subtract(*world.expected_reward(apart).mean(0)))
    drafts = [[team_draft(*pair, coins) for coins in range(32)] for pair in orders]
    mixed = np.array(
        [[users.click_chances(at, "relevance", order) for order, _ in row] for at, row in enumerate(drafts)]
    )
    sides = np.array(
        [[[{"a": 1, "b": -1, "-": 0}[team] for team in teams[:10]] for _, teams in row] for row in drafts]
    )
    looks, found = np.geomspace(100, MOST_SEARCHES, 50).astype(int), []
    for interleaved in (False, True):
        ends, n_wrong = [], 0
        for _ in range(n_runs):
            totals, counts, sign = np.zeros((2, 0)), np.zeros((2, 0)), 0
            for start, end in zip([0, *looks], looks, strict=False):
                n, n_new = end - start, (end - start) // 3 + 1  # a user makes three searches on average
                user, query = rng.integers(n_new, size=n), rng.integers(n_queries, size=n)
                eagerness, draws = rng.uniform(0.6, 1.4, (n_new, 1))[user], rng.random((n, 10))
                arm, coins = rng.integers(2, size=n_new)[user] * (not interleaved), rng.integers(32, size=n)
                if interleaved:
                    outcome = np.sign(
                        ((draws < mixed[query, coins] * eagerness) * sides[query, coins]).sum(1)
                    )
                else:
                    outcome = world.drawn_reward(apart[query, arm] * eagerness, draws)
                totals, counts = (
                    np.hstack([old, np.bincount(arm * n_new + user, new, 2 * n_new).reshape(2, -1)])
                    for old, new in ((totals, outcome), (counts, None))
                )
                if sign := always_valid(*map(ratio_by_user, totals, counts)).sign:
                    break
            ends.append(end if sign == truth else np.inf)
            n_wrong += sign == -truth
        found.append((np.quantile(ends, 0.8, method="higher"), n_wrong / n_runs))
    return found


class Recorded(regret.Ours):
    """Keeps what it learns from, which is what a log would hold."""

    def __init__(self, log: list, *arguments) -> None:
        super().__init__(*arguments)
        self.log = log

    def learn(self, *batch):
        self.log.append(batch)
        super().learn(*batch)


def off_policy_errors(seed: int) -> np.ndarray:
    """Return coverage, error and width by policy and estimator, from one run of the bandit.

    The policies are each choice for everyone, and last some weights that were never tried.
    """
    found, log, untried = (
        regret.stream("4 choices", seed),
        [],
        {"relevance": 0.7, "freshness": 0.2, "diversity": 0.1},
    )
    regret.run(lambda *arguments: Recorded(log, *arguments), found, seed)
    contexts, users, picks, chances, rewards = (np.concatenate(column) for column in zip(*log, strict=True))
    devices = np.array([world.DEVICES.index(device) for device in contexts[:, 0]])
    logged = LoggedChoices(devices, picks, chances, rewards, users, len(found.choices))
    audience = world.audience(seed, regret.N_USERS)
    by_taste = world.click_chances(audience, [*found.choices, untried])
    eagerness = audience.eagerness[users]
    truths = sum(
        world.expected_reward(by_taste[taste] * level).mean(0)
        * np.mean((devices == at) & (eagerness.round(1) == level))
        for at, taste in enumerate(audience.tastes)
        for level in np.unique(eagerness.round(1))
    )
    values = map(logged.value_of, [*np.eye(len(found.choices)), as_mixture(untried, found.choices)])
    return np.array(
        [
            [
                (each.low <= truth <= each.high, abs(each.value - truth), each.high - each.low)
                for each in value[:2]
            ]
            for value, truth in zip(values, truths, strict=True)
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tests", type=int, default=1000)
    arguments = parser.parse_args()
    rng, n_tests = np.random.default_rng(arguments.seed), arguments.tests

    rows = []
    for lifts, rate in [
        ((0, 0), 0.2),
        ((0, 0), 0.005),
        ((0, 0, 0), 0.2),
        ((0, 0.1), 0.2),
        ((0, 0.15), 0.2),
        ((0, 0.2), 0.2),
    ]:
        n = n_tests // 4 if any(lifts) else n_tests
        named, right, naive = np.mean([daily_test(rng, lifts, rate) for _ in range(n)], 0)
        design = f"A/B, lift {lifts[-1]:.0%}" if any(lifts) else "/".join("A" * len(lifts))
        rows.append(
            (
                design,
                f"{rate:.1%}",
                n,
                f"{right if any(lifts) else named:.1%}",
                "" if any(lifts) else f"{naive:.1%}",
            )
        )
    print(f"{N_USERS:,} users, read daily for {N_DAYS} days")
    print_table(
        ("Test", "Click rate", "Runs", "Named a winner (in A/B, the right one)", "z-test by search"), rows
    )

    rows = []
    for other in (world.FIXED, {"relevance": 0.7, "freshness": 0.3}):
        (apart, wrong_apart), (mixed, wrong_mixed) = searches_needed(
            arguments.seed, [{"relevance": 1.0}, other], n_tests // 10
        )
        over, apart = "over " if apart > MOST_SEARCHES else "", min(apart, MOST_SEARCHES)
        rows.append(
            (
                other,
                f"{over}{apart:,.0f}",
                f"{mixed:,.0f}",
                f"{over}{apart / mixed:.1f}",
                f"{wrong_apart:.0%}, {wrong_mixed:.0%}",
            )
        )
    print("\nSearches for 80% power against relevance alone")
    print_table(("Other arm", "A/B", "Interleaving", "Times fewer", "Wrong winners"), rows)

    errors = np.array([off_policy_errors(arguments.seed + run) for run in range(n_tests // 5)])
    print(f"\nFrom {len(errors)} bandit logs: 95% intervals that cover the truth (mean error, mean width)")
    groups = {
        "Each choice for everyone": errors[:, :-1].mean((0, 1)),
        "Weights between choices": errors[:, -1].mean(0),
    }
    print_table(
        ("Policy", "SNIPS", "Doubly robust"),
        (
            [name, *("{:.1%} ({:.3f}, {:.3f})".format(*each) for each in found)]
            for name, found in groups.items()
        ),
    )


if __name__ == "__main__":
    main()
