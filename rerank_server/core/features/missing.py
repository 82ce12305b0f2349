"""Notices features that are missing far more often than in training, as after a field is renamed."""

import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np

from rerank_server.core.jit import kernel, read_only

PERIOD_ROWS = 10_000
_log = logging.getLogger(__name__)


class MissingWatch:
    """Safe to share between threads.

    Attributes:
        counts: Each feature's missing values, over the periods in which they were unusually many.
    """

    def __init__(self, names: Sequence[str], trained_shares: Sequence[float]) -> None:
        self._names, self._trained = names, np.array(trained_shares, np.float64)
        self._period = np.zeros(len(names) + 1, np.int32)
        self.counts: Counter[str] = Counter()

    def observe(self, features: np.ndarray) -> None:
        if _add_missing(read_only(np.ascontiguousarray(features, np.float32)), self._period) >= PERIOD_ROWS:
            period, self._period = self._period, np.zeros_like(self._period)
            shares, trained = period[:-1] / max(period[-1], 1), self._trained
            # Ten times as often missing, or a tenth as often present.
            is_unusual = (shares >= 10 * trained + 0.1) | (
                (trained <= 0.95) & (1 - shares <= (1 - trained) / 10)
            )
            for at in np.flatnonzero(is_unusual).tolist():
                if (name := self._names[at]) not in self.counts:
                    message = (
                        'The feature "%s" is missing in %.0f%% of hits, and was in %.0f%% of training rows'
                    )
                    _log.warning(message, name, 100 * shares[at], 100 * trained[at])
                self.counts[name] += int(period[at])


@kernel(nogil=False)  # the GIL keeps the sums exact
def _add_missing(features: np.ndarray, period: np.ndarray) -> int:
    n_features = min(features.shape[1], len(period) - 1)
    for row in range(len(features)):
        for feature in range(n_features):
            period[feature] += features[row, feature] != features[row, feature]
    period[-1] += len(features)
    return period[-1]
