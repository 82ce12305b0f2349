"""Optimistic Thompson sampling: how often each choice of weights wins a draw in each context.

A context's rewards by choice are the sum of normal effects: one that all contexts share, one for each of its
values (such as device=mobile), and one of its own. So a rare context borrows from those that are like it.
Within each effect, choices with nearby weights have like rewards, so one search teaches about several.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from rerank_server.experiments.evidence import Context, Evidence
from rerank_server.experiments.snapshot import Cell

N_DRAWS, MAX_SHARED_EFFECTS = 1000, 640
# The prior, in units of one reward's standard deviation: how much choices differ within a context, and how
# much contexts differ in their level.
CHOICE_SPREAD, LEVEL_SPREAD = 0.3, 0.5
# The shares of that variance in the shared effect and in the values' effects. The rest is the context's own.
SHARED, BY_VALUE = 0.1, 0.8
# Over what distance between weights their rewards part ways, and the share of variance that ignores distance.
REACH, ROUGHNESS = 0.7, 0.1
# Plain Thompson sampling explores more than pays, and its pessimistic draws teach nothing. So a draw has
# this share of the posterior's spread, around a point this many deviations above its mean.
TEMPERATURE, OPTIMISM = 0.3, 0.7


def kinship(choices: Sequence[Mapping[str, float]]) -> np.ndarray:
    """Return the prior correlation of the choices' rewards."""
    names = sorted({name for weights in choices for name in weights})
    points = np.array([[weights.get(name, 0) for name in names] for weights in choices], float)
    points /= points.sum(1, keepdims=True)
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    return (1 - ROUGHNESS) * np.exp(-((distances / REACH) ** 2) / 2) + ROUGHNESS * np.eye(len(choices))


def believe(evidence: Evidence, kin: np.ndarray, rng: np.random.Generator) -> tuple[list[Cell], list[float]]:
    """Return each known context's cell, and the choices' chances in a context never seen."""
    contexts, k = list(evidence.blocks), evidence.n_choices
    n, sums, squares = np.stack([*(each.sum(0) for each in evidence.blocks.values()), np.zeros((3, k))], 1)
    level = (sums.sum() + 0.5) / (n.sum() + 1)
    variance = (squares.sum() - sums.sum() * level + 0.25) / (n.sum() + 1) + 1e-9
    means = sums / np.maximum(n, 1e-9)
    # Each context has its own noise, which starts from everyone's.
    scatter = np.maximum(squares.sum(1) - sums.sum(1) ** 2 / np.maximum(n.sum(1), 1e-9), 0)
    noise = (scatter + 20 * variance) / (n.sum(1) + 20)

    prior = variance * (CHOICE_SPREAD**2 * kin + LEVEL_SPREAD**2)
    uses, shares = _effects(contexts, n.sum(1), MAX_SHARED_EFFECTS // k - 1)
    own = prior * (1 - uses @ shares)[:, None, None]
    # The precision of a context's means as measurements of its shared part: (own + noise / n)^-1.
    root = np.sqrt(n / noise[:, None])
    outer = root[:, :, None] * root[:, None, :]
    precision = outer * np.linalg.inv(np.eye(k) + outer * own)

    m, pairs = len(shares), (uses[:, :, None] * uses[:, None, :]).reshape(len(n), -1)
    joint = (pairs.T @ precision.reshape(len(n), -1)).reshape(m, m, k, k).transpose(0, 2, 1, 3)
    covariance = np.linalg.inv(
        joint.reshape(m * k, m * k) + np.kron(np.diag(1 / shares), np.linalg.inv(prior))
    )
    effects = covariance @ (uses.T @ np.einsum("cij,cj->ci", precision, means - level)).ravel()
    shared_mean = level + uses @ effects.reshape(m, k)
    by_pair = covariance.reshape(m, k, m, k).transpose(0, 2, 1, 3).reshape(m * m, -1)
    shared_covariance = (pairs @ by_pair).reshape(-1, k, k)

    gain = own @ precision
    keep = np.eye(k) - gain
    mean = shared_mean + np.einsum("cij,cj->ci", gain, means - shared_mean)
    spread = keep @ shared_covariance @ keep.transpose(0, 2, 1) + keep @ own
    values, axes = np.linalg.eigh(spread)
    factors, draws = axes * np.sqrt(values.clip(0))[:, None, :], rng.standard_normal((N_DRAWS // 2, k))
    draws = TEMPERATURE * np.concatenate([draws, -draws])
    errors = np.linalg.norm(factors, axis=2)
    chances = [
        (np.bincount((centre + draws @ factor.T).argmax(1), minlength=k) / N_DRAWS).tolist()
        for centre, factor in zip(mean + OPTIMISM * errors, factors, strict=True)
    ]
    cells = [
        Cell(
            context,
            n[at].round(1).tolist(),
            mean[at].round(5).tolist(),
            errors[at].round(5).tolist(),
            chances[at],
        )
        for at, context in enumerate(contexts)
    ]
    return cells, chances[-1]


def _effects(contexts: Sequence[Context], sizes: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Return which effects each context has, with an unseen one last, and their shares of variance."""
    traffic: Counter[tuple[int, str]] = Counter()
    for context, size in zip(contexts, sizes, strict=False):
        traffic.update(dict.fromkeys(enumerate(context), size))
    common = [value for value, _ in traffic.most_common(most)]
    uses = [[True, *(context[key] == value for key, value in common)] for context in contexts]
    n_keys = len(contexts[0]) if common else 1
    unseen = [True] + [False] * len(common)
    return np.array([*uses, unseen], float), np.array([SHARED] + [BY_VALUE / n_keys] * len(common))
