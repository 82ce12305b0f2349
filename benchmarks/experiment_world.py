"""The generated searches and simulated users that the experiment benchmarks share."""

from dataclasses import replace
from typing import Any

import numpy as np

from rerank_server import Reranker
from rerank_server.config import Config
from rerank_trainer.experiments.audience import PAGE_SIZE, Audience
from rerank_trainer.experiments.candidates import generate_searches

NOW_MS = 1_750_000_000_000
OBJECTIVES = {"freshness": {"field": "published", "half_life": "30d"}, "diversity": {"fields": ["genre"]}}
PLAIN = Config.model_validate({"objectives": OBJECTIVES})
DEVICES = ("desktop", "mobile", "tablet")
FIXED = {"relevance": 0.7, "diversity": 0.2, "freshness": 0.1}
CHOICES = {
    "relevant": {"relevance": 1.0},
    "fresh": {"relevance": 0.25, "freshness": 0.75},
    "varied": {"relevance": 0.4, "diversity": 0.6},
    "even": {"relevance": 0.4, "diversity": 0.2, "freshness": 0.4},
}
# The default reward, by the rank of the first click. The last is for none.
REWARDS = np.append(0.5 + 0.5 / np.arange(1, PAGE_SIZE + 1), 0)


def audience(seed: int, n_users: int, contexts: dict[str, Any] | None = None) -> Audience:
    """Desktop users want relevance, mobile users freshness, and tablet users variety."""
    rng = np.random.default_rng(seed)
    return Audience(
        PLAIN, generate_searches(PLAIN, rng, NOW_MS), contexts or {"device": DEVICES}, n_users, rng
    )


def orders(users: Audience, choices: list[dict[str, float]]) -> np.ndarray:
    """Return the order by search and choice."""
    rank = Reranker({}, PLAIN).rank
    return np.array(
        [[rank(replace(each.request, weights=w)).order for w in choices] for each in users.searches]
    )


def click_chances(users: Audience, choices: list[dict[str, float]]) -> dict[str, np.ndarray]:
    """Return, for each taste, the average user's chances by search, choice and rank."""
    by_search = orders(users, choices)
    return {
        taste: np.array(
            [[users.click_chances(at, taste, order) for order in row] for at, row in enumerate(by_search)]
        )
        for taste in users.tastes
    }


def expected_reward(chances: np.ndarray) -> np.ndarray:
    unclicked_above = np.cumprod(1 - chances, -1) / (1 - chances)
    return (chances * unclicked_above) @ REWARDS[:-1]


def drawn_reward(chances: np.ndarray, draws: np.ndarray) -> np.ndarray:
    clicked = draws < chances
    return REWARDS[np.where(clicked.any(-1), clicked.argmax(-1), PAGE_SIZE)]
