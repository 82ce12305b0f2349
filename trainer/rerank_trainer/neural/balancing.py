"""The weight of each task's loss: fixed, or learned along with the network."""

from collections.abc import Callable

import numpy as np

_STEP = 0.025
# GradNorm's alpha: how much more a task gets for lagging behind.
_ASYMMETRY = 1.5
_LARGEST_LOG = 5.0


class Balancer:
    """`state` holds each task's log weight, its recent mean loss, and that of its first batches."""

    def __init__(self, method: str | list[float], n_tasks: int) -> None:
        self._method, self.state = method, np.zeros((4, n_tasks))

    @property
    def weights(self) -> np.ndarray:
        """They average 1."""
        weights = np.exp(self.state[0]) if isinstance(self._method, str) else np.array(self._method)
        return weights / weights.mean()

    def update(self, losses: np.ndarray, gradient_norms: Callable[[], np.ndarray]) -> None:
        """Take a step on the log weights. A task that had no label in this batch has a NaN loss."""
        if not isinstance(self._method, str) or not (seen := ~np.isnan(losses)).any():
            return
        logs, recent, first, n_batches = self.state
        n_batches[seen] += 1
        recent[seen] += (losses - recent)[seen] / n_batches[seen].clip(max=20)
        first[n_batches <= 5] = recent[n_batches <= 5]
        if self._method == "uncertainty":
            # Kendall et al. (2018) minimise loss / (2 sigma^2) + log sigma, and the weight is 1 / sigma^2.
            slopes = np.exp(logs) * losses - 1
        else:
            # Chen et al. (2018) minimise each weighted gradient's distance from a common length.
            lengths, progress = np.exp(logs) * gradient_norms(), recent.clip(0) / first.clip(1e-9)
            slopes = np.sign(
                lengths - lengths[seen].mean() * (progress / (progress[seen].mean() or 1)) ** _ASYMMETRY
            )
        logs[seen] -= _STEP * slopes[seen].clip(-1, 1)
        if self._method == "gradnorm":
            logs -= np.log(np.exp(logs).mean())
        logs.clip(-_LARGEST_LOG, _LARGEST_LOG, out=logs)
