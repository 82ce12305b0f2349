"""Keeps one user from steering a bandit.

Searches are counted in rounds, and a user has VOTES in each. A round ends when most of its users have come
back, so an ordinary user seldom runs out, however small or large the audience. Whether a search counts never
depends on its reward.

Searches without a user id could all be one robot's, so they count only in a context that has too few others.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import msgspec

from rerank_server.core.settings import DAY_MS
from rerank_server.experiments.evidence import MAX_CONTEXTS, Context

VOTES, LEAST_RETURNING, MOST_VOTERS = 5, 10, 20_000
# About this many counted searches a day are enough for a context to learn from.
ENOUGH_NAMED = 50


class Round(msgspec.Struct):
    started_ms: int = 0
    n_returning: int = 0
    votes: dict[int, int] = {}

    def admit(self, users: Sequence[int], now_ms: int) -> list[bool]:
        """Return whether each search, given by its user, counts."""
        admitted = []
        for user in users:
            most_returned = self.n_returning >= max(LEAST_RETURNING, len(self.votes) / 2)
            if most_returned or len(self.votes) >= MOST_VOTERS or now_ms - self.started_ms >= DAY_MS:
                self.started_ms, self.n_returning, self.votes = now_ms, 0, {}
            self.votes[user] = n_votes = self.votes.get(user, 0) + 1
            self.n_returning += n_votes == 2
            admitted.append(n_votes <= VOTES)
        return admitted


class Turnout(msgspec.Struct):
    """Each context's counted searches with a user id, over about a day."""

    updated_ms: int = 0
    counts: list[tuple[Context, float]] = []

    def add(self, contexts: Sequence[Context], now_ms: int) -> set[Context]:
        """Return the contexts that have enough."""
        fading = math.exp(-max(now_ms - self.updated_ms, 0) / DAY_MS)
        counts = defaultdict[Context, float](float, Counter(contexts))
        for context, count in self.counts:
            counts[context] += count * fading
        self.updated_ms = now_ms
        self.counts = sorted(counts.items(), key=lambda each: -each[1])[:MAX_CONTEXTS]
        return {context for context, count in self.counts if count >= ENOUGH_NAMED}
