"""Each metric as two sums for each user."""

import numpy as np
import polars as pl

from rerank_server.core.settings import DAY_MS
from rerank_trainer.experiments.statistics import MOST_SEARCHES

SESSION_GAP_MS = 30 * 60_000
TITLES = {
    "reward": "Reward",
    "ctr@1": "CTR@1",
    "ctr@5": "CTR@5",
    "reciprocal_rank": "Reciprocal rank",
    "conversion": "Conversion",
    "session_depth": "Session depth",
    "retention": "Retention",
    "ild": "Intra-list distance",
    "fallback_rate": "Fallbacks",
}
PREFERENCE = "preference"

_rank = pl.col("first_click")
_PER_SEARCH = {
    "reward": pl.col("reward"),
    "ctr@1": (_rank == 1).fill_null(False),
    "ctr@5": (_rank <= 5).fill_null(False),
    "reciprocal_rank": (1 / _rank).fill_null(0),
    "conversion": pl.col("purchase"),
    "ild": pl.col("ild"),
    "fallback_rate": pl.col("fallback").is_not_null(),
    PREFERENCE: pl.col("credit").sign(),
}


class ArmSearches:
    """One arm's searches, grouped by user."""

    def __init__(self, searches: pl.DataFrame) -> None:
        self.table = searches.sort("user", "time_ms")
        self._user, self._time_ms = self.table["user"].rle_id().to_numpy(), self.table["time_ms"].to_numpy()
        self._starts = np.flatnonzero(np.diff(self._user.astype(np.int64), prepend=-1))
        self.n_users = len(self._starts)

    def sums(self, metric: str, until_ms: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each user's numerator and denominator, over the searches up to a time."""
        counted = self._time_ms <= until_ms
        if metric in _PER_SEARCH:
            values = self.table.select(_PER_SEARCH[metric].cast(pl.Float64)).to_series().to_numpy()
            counted &= ~np.isnan(values)
            return self._by_user(np.where(counted, values, 0)), self._by_user(counted)
        counted &= ~self.table["anonymous"].to_numpy()
        if metric == "session_depth":
            opens = np.diff(self._time_ms, prepend=0) > SESSION_GAP_MS
            opens[self._starts] = True
            n_searches = self._by_user(counted)
            # The cap on a user goes by the denominator, and a robot may have one endless session.
            n_sessions = self._by_user(counted & opens)
            return np.minimum(n_searches, MOST_SEARCHES * n_sessions), n_sessions
        due_ms = self._time_ms[self._starts] + DAY_MS
        came_back = self._by_user(counted & (self._time_ms >= due_ms[self._user])) > 0
        return came_back.astype(float), (counted[self._starts] & (due_ms <= until_ms)).astype(float)

    def _by_user(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._user, values, self.n_users)
