"""What a bandit's learner publishes, and workers read."""

from collections.abc import Sequence

import msgspec

from rerank_server.experiments.store import FORMAT_VERSION


class Cell(msgspec.Struct):
    """What is believed about one context. Lists have a value for each choice.

    Attributes:
        values: Of the bandit's `context` keys.
        n_searches: The evidence that is still remembered.
        reward, reward_error: The posterior's mean and standard deviation.
        chances: Of being served, before the exploration floor.
    """

    values: tuple[str, ...]
    n_searches: list[float]
    reward: list[float]
    reward_error: list[float]
    chances: list[float]


class PolicySnapshot(msgspec.Struct):
    """
    Attributes:
        chances: For a context that has no cell.
        history: A packed `UserHistory`.
        learned_until_ms: Impressions stored up to this time have been learned from.
        n_searches, n_capped: How many taught it, and how many more were past their user's votes.
        n_anonymous: How many more had no user id, in a context that has enough searches with one.
        n_changes: How often a context's rewards shifted so plainly that its past was dropped.
        memory: The learner's own state, which workers leave unparsed.
    """

    version: int
    chances: list[float]
    cells: list[Cell] = []
    history: bytes = b""
    updated_ms: int = 0
    learned_until_ms: int = -1
    n_searches: int = 0
    n_capped: int = 0
    n_anonymous: int = 0
    n_changes: int = 0
    memory: msgspec.Raw = msgspec.Raw(b"{}")

    @classmethod
    def untaught(cls, n_choices: int) -> "PolicySnapshot":
        return cls(FORMAT_VERSION, [1 / n_choices] * n_choices)


def with_floor(chances: Sequence[float], floor: float) -> list[float]:
    """Return the chances with which choices are served.

    >>> with_floor([1.0, 0.0], 0.5)
    [0.75, 0.25]
    """
    return [(1 - floor) * chance + floor / len(chances) for chance in chances]
