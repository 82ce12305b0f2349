"""Moves each group's share of a list's exposure toward its target.

Rank r gives an exposure of 1 / log2(1 + r).
"""

from typing import NamedTuple

import numpy as np

from rerank_server.core.jit import inner_kernel, kernel
from rerank_server.core.request import RankRequest
from rerank_server.objectives.categories import read_categories
from rerank_server.objectives.settings import FairnessConfig


class Groups(NamedTuple):
    """Each candidate's group, and each group's target. Group 0 holds the candidates that have none."""

    of_candidate: np.ndarray = np.zeros(0, np.int32)
    targets: np.ndarray = np.zeros(1)


def read_groups(request: RankRequest, config: FairnessConfig) -> Groups:
    offsets, codes, first_seen, texts = read_categories(request, (config.field,))
    targets = np.full(len(first_seen), np.nan)
    if config.targets:
        targets[1:] = [config.targets.get(texts[at], np.nan) for at in first_seen[1:].tolist()]
    return Groups(_settle(offsets, codes, targets, max(1.0 - sum(config.targets.values()), 0.0)), targets)


@kernel
def _settle(offsets: np.ndarray, codes: np.ndarray, targets: np.ndarray, rest: float) -> np.ndarray:
    """Return the groups. Those without a target share the `rest`, and the present ones' then add up to 1."""
    groups, present = np.zeros(len(offsets) - 1, np.int32), np.zeros(len(targets), np.int32)
    for candidate in range(len(groups)):
        groups[candidate] = codes[offsets[candidate]]
        present[groups[candidate]] = groups[candidate] > 0
    n_unnamed, total = 0, 1e-30
    for group in range(len(targets)):
        n_unnamed += present[group] * np.isnan(targets[group])
    for group in range(len(targets)):
        target = rest / max(n_unnamed, 1) if np.isnan(targets[group]) else targets[group]
        targets[group] = target * present[group]
        total += targets[group]
    for group in range(len(targets)):
        targets[group] /= total
    return groups


@inner_kernel
def find_needs(targets: np.ndarray, exposure: np.ndarray, total: float, needs: np.ndarray) -> None:
    """A group's need is 1 with no exposure, 0.5 on its target, and falls to 0 far above it."""
    for group in range(len(targets)):
        due = targets[group] * max(total, 1.0)
        needs[group] = 0.5 + 0.5 * (due - exposure[group]) / max(due, exposure[group], 1e-30)
        needs[group] *= due > 0
    needs[0] = 0.5
