"""The bandit's regret beside Vowpal Wabbit's and MABWiser's, on the same simulated users.

Every learner sees the same searches, hears of a reward DELAY searches later, and learns every BATCH searches.
Regret is the expected reward lost against the best choice for each user's taste.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks import experiment_world as world
from benchmarks.machine import print_table
from rerank_server.experiments.evidence import Evidence
from rerank_server.experiments.posterior import believe, kinship
from rerank_server.experiments.settings import BanditConfig, default_choices
from rerank_server.experiments.snapshot import with_floor
from rerank_server.experiments.voting import Round

N_SEARCHES, N_USERS, BATCH, DELAY, LAST = 5000, 5000, 50, 100, 1000
FLOOR = BanditConfig().floor
GRID = list(default_choices(world.PLAIN.objectives.names).values())
# The choices, the context, and whether tastes change after N_SEARCHES and the run goes on as long again.
SCENARIOS = {
    "4 choices": (list(world.CHOICES.values()), {"device": world.DEVICES}, False),
    "default grid, 12 contexts": (GRID, {"device": world.DEVICES, "region": tuple("nesw")}, False),
    "4 choices, tastes change": (list(world.CHOICES.values()), {"device": world.DEVICES}, True),
}


class Stream(NamedTuple):
    """By search. `rewards` and `values` are by choice too: what would happen, and its mean for that taste."""

    choices: list[dict[str, float]]
    contexts: list[tuple[str, ...]]
    users: list[int]
    rewards: np.ndarray
    values: np.ndarray


def stream(scenario: str, seed: int) -> Stream:
    choices, contexts, changes = SCENARIOS[scenario]
    users = world.audience(seed, N_USERS, contexts)
    by_taste, visits = world.click_chances(users, choices), []
    for _ in range(1 + changes):
        visits += [users.visit() for _ in range(N_SEARCHES)]
        users.change_tastes()
    chances = np.array([by_taste[each.taste][each.search] * users.eagerness[each.user] for each in visits])
    draws = np.random.default_rng(seed).random((len(visits), 1, chances.shape[2]))
    values = {taste: world.expected_reward(each).mean(0) for taste, each in by_taste.items()}
    return Stream(
        choices,
        [tuple(each.context.values()) for each in visits],
        [each.user for each in visits],
        world.drawn_reward(chances, draws),
        np.array([values[each.taste] for each in visits]),
    )


class Ours:
    """The learner's own steps, without the log."""

    def __init__(self, found: Stream, rng: np.random.Generator) -> None:
        self.evidence, self.kin, self.round = Evidence(len(found.choices)), kinship(found.choices), Round()
        self.rng, self.table, self.otherwise = rng, {}, [1 / len(found.choices)] * len(found.choices)

    def chances(self, contexts):
        return np.array([with_floor(self.table.get(each, self.otherwise), FLOOR) for each in contexts])

    def learn(self, contexts, users, picks, chances, rewards):
        kept = np.flatnonzero(self.round.admit(users, 0))
        self.evidence.add([contexts[at] for at in kept], picks[kept], rewards[kept])
        cells, self.otherwise = believe(self.evidence, self.kin, self.rng)
        self.table = {cell.values: cell.chances for cell in cells}


class VowpalWabbit:
    def __init__(self, options: str, found: Stream, rng: np.random.Generator) -> None:
        from vowpalwabbit import Workspace

        self.k, self.has_actions = len(found.choices), "adf" in options
        self.workspace = Workspace(f"{options.format(k=self.k)} --quiet")

    def example(self, context, pick=None, label=""):
        features = " ".join(f"{key}={value}" for key, value in enumerate(context))
        if not self.has_actions:
            return f"{f'{pick + 1}:{label}' if label else ''} | {features}"
        actions = (f"{f'0:{label}' if at == pick else ''} |A choice={at}" for at in range(self.k))
        return "\n".join([f"shared |U {features}", *actions])

    def chances(self, contexts):
        table = {each: self.workspace.predict(self.example(each)) for each in dict.fromkeys(contexts)}
        return np.array([table[each] for each in contexts])

    def learn(self, contexts, users, picks, chances, rewards):
        for context, pick, chance, reward in zip(contexts, picks, chances, rewards, strict=True):
            self.workspace.learn(self.example(context, pick, f"{-reward}:{chance}"))


class MabWiser:
    """A linear policy gets one-hot contexts. Any other is run apart for each context."""

    def __init__(self, policy: str, settings: dict, found: Stream, rng: np.random.Generator) -> None:
        from mabwiser.mab import MAB, LearningPolicy

        self.k, self.rng, self.policy, self.bandits = len(found.choices), rng, policy, {}
        self.make = lambda: MAB(
            list(range(self.k)), getattr(LearningPolicy, policy)(**settings), seed=int(rng.integers(2**31))
        )
        values = sorted({value for each in found.contexts for value in each})
        self.one_hot = {each: [float(value in each) for value in values] for each in set(found.contexts)}
        self.untried = {}

    def groups(self, contexts):
        keys = [() if self.policy.startswith("Lin") else each for each in contexts]
        for key in dict.fromkeys(keys):
            rows = [at for at, each in enumerate(keys) if each == key]
            yield key, rows, np.array([self.one_hot[contexts[at]] for at in rows])

    def chances(self, contexts):
        found = np.full((len(contexts), self.k), 1 / self.k)
        for key, rows, features in self.groups(contexts):
            if key in self.bandits and not self.untried[key]:  # UCB1 would never try an arm that has no data
                found[rows] = (1 - FLOOR) * np.eye(self.k)[
                    self.bandits[key].predict(features)
                ] + FLOOR / self.k
        return found

    def learn(self, contexts, users, picks, chances, rewards):
        if self.policy == "ThompsonSampling":  # it takes only 0 and 1
            rewards = (self.rng.random(len(rewards)) < rewards).astype(int)
        for key, rows, features in self.groups(contexts):
            if key not in self.bandits:
                self.bandits[key], self.untried[key] = self.make(), set(range(self.k))
            self.untried[key] -= set(picks[rows].tolist())
            self.bandits[key].partial_fit(picks[rows], rewards[rows], features if key == () else None)


LEARNERS: dict[str, Callable] = {
    "Ours": Ours,
    "VW --cb_explore": partial(VowpalWabbit, "--cb_explore {k}"),
    "VW --cb_explore_adf -q UA": partial(VowpalWabbit, "--cb_explore_adf -q UA"),
    "VW --cb_explore_adf -q UA, our floor": partial(
        VowpalWabbit, f"--cb_explore_adf -q UA --epsilon {FLOOR}"
    ),
    "MABWiser ThompsonSampling": partial(MabWiser, "ThompsonSampling", {}),
    **{
        f"MABWiser {policy}, alpha {alpha}": partial(MabWiser, policy, {"alpha": alpha})
        for policy, alphas in (("UCB1", (1, 0.25)), ("LinUCB", (1, 0.5)), ("LinTS", (0.5, 0.25)))
        for alpha in alphas
    },
}


def run(make: Callable, found: Stream, seed: int) -> tuple[float, float]:
    """Return the regret, and the share of best choices among the last searches."""
    rng, n = np.random.default_rng([seed, 1]), len(found.users)
    learner, picks, chances = make(found, rng), np.zeros(n, int), np.zeros(n)
    for start in range(0, n, BATCH):
        if start > DELAY:
            ripe = np.arange(start - DELAY - BATCH, start - DELAY)
            contexts, users = (each[ripe[0] : ripe[-1] + 1] for each in (found.contexts, found.users))
            learner.learn(contexts, users, picks[ripe], chances[ripe], found.rewards[ripe, picks[ripe]])
        table = learner.chances(found.contexts[start : start + BATCH])
        drawn = (table.cumsum(1)[:, :-1] < rng.random((BATCH, 1))).sum(1)
        picks[start : start + BATCH], chances[start : start + BATCH] = drawn, table[np.arange(BATCH), drawn]
    lost = found.values.max(1) - found.values[np.arange(n), picks]
    return lost.sum(), (lost[-LAST:] == 0).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 20), metavar=("FIRST", "END"))
    seeds = range(*parser.parse_args().seeds)
    streams = {scenario: [stream(scenario, seed) for seed in seeds] for scenario in SCENARIOS}

    def cells(make: Callable):
        for found in streams.values():
            regret, best = np.transpose(
                [run(make, each, seed) for each, seed in zip(found, seeds, strict=True)]
            )
            yield f"{regret.mean():.1f} ± {regret.std(ddof=1) / len(seeds) ** 0.5:.1f} ({best.mean():.0%})"

    print(
        f"Mean regret ± its standard error, {len(seeds)} seeds (best choices in the last {LAST:,} searches)"
    )
    print_table(["Learner", *SCENARIOS], ([name, *cells(make)] for name, make in LEARNERS.items()))


if __name__ == "__main__":
    main()
