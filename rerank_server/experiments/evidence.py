"""The rewards that a bandit remembers, and how it forgets them.

Evidence fades with age. It is kept in blocks, finer toward the present, and when a context's later blocks
plainly disagree with its earlier ones, the earlier ones are dropped at once.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

Context = tuple[str, ...]

MAX_CONTEXTS, MAX_BLOCKS, LEAST_BLOCK = 512, 16, 20
# The log of the odds for a change at which the past is dropped.
CHANGE_ODDS = 7.0
# Rewards wander by about this share of their size with the hour and the day, which is no change of taste.
WANDER = 0.05


class Evidence:
    """`blocks[context][block]` holds three rows by choice: searches, rewards, and squared rewards."""

    def __init__(self, n_choices: int, blocks: dict[Context, np.ndarray] | None = None) -> None:
        self.n_choices, self.blocks = n_choices, blocks or {}

    def fade(self, factor: float) -> None:
        self.blocks = {context: blocks * factor for context, blocks in self.blocks.items()}

    def add(self, contexts: Sequence[Context], choices: np.ndarray, rewards: np.ndarray) -> int:
        """Take in searches, oldest first, with rewards from 0 to 1. Return how many contexts changed."""
        rows_of, n_changes = defaultdict(list), 0
        for row, context in enumerate(contexts):
            rows_of[context].append(row)
        for context in sorted(rows_of, key=lambda context: -len(rows_of[context]))[:MAX_CONTEXTS]:
            rows = rows_of[context]
            block = [np.bincount(choices[rows], rewards[rows] ** power, self.n_choices) for power in range(3)]
            blocks = _appended(self.blocks.get(context, np.zeros((1, 3, self.n_choices))), np.array(block))
            n_changes += bool(start := _change_point(blocks))
            self.blocks[context] = blocks[start:]
        kept = sorted(self.blocks, key=lambda context: -self.blocks[context][:, 0].sum())[:MAX_CONTEXTS]
        self.blocks = {context: self.blocks[context] for context in kept}
        return n_changes


def _appended(blocks: np.ndarray, block: np.ndarray) -> np.ndarray:
    blocks = np.concatenate([blocks, block[None]])
    sizes = blocks[:, 0].sum(1)
    if sizes[-2] < LEAST_BLOCK:
        at = len(blocks) - 2
    elif len(blocks) > MAX_BLOCKS:  # join the neighbours that are smallest for their age
        at = int(np.argmin((sizes[:-1] + sizes[1:]) / np.cumsum(sizes[::-1])[::-1][:-1]))
    else:
        return blocks
    blocks[at] += blocks[at + 1]
    return np.delete(blocks, at + 1, 0)


def _change_point(blocks: np.ndarray) -> int:
    """Return the first block after a change, or 0.

    For each cut and choice, a likelihood ratio gives the z of the gap between the two sides' rewards. A
    normal prior on the gap, of half a reward's deviation, turns that into odds.
    """
    if len(blocks) < 2:
        return 0
    total, before = blocks.sum(0), blocks.cumsum(0)[:-1]
    sides = np.stack([before, np.maximum(total - before, 0)])
    n, mean = sides[:, :, 0] + 1e-9, (total[1] / (total[0] + 1e-9)).clip(1e-6, 1 - 1e-6)
    means = (sides[:, :, 1] / n).clip(1e-6, 1 - 1e-6)
    divergence = means * np.log(means / mean) + (1 - means) * np.log((1 - means) / (1 - mean))
    # Rewards between 0 and 1 vary less than a coin with the same mean.
    dispersion = ((total[2] - total[1] * mean).sum() + 1) / ((total[1] * (1 - mean)).sum() + 1)
    variance = dispersion * mean * (1 - mean)
    noise = variance * (1 / n).sum(0)
    spread, prior = noise + (WANDER * mean) ** 2, variance / 4
    z_squared = 2 * (n * divergence).sum(0) / dispersion * noise / spread
    log_odds = (z_squared * prior / (prior + spread) - np.log1p(prior / spread)).sum(1) / 2
    return int(log_odds.argmax()) + 1 if log_odds.max() > CHANGE_ODDS else 0
