"""Puts scores and numeric fields on the objectives' common scale, 0 to 1."""

import numpy as np

from rerank_server.core.features.fields import read_field, reduce_values
from rerank_server.core.jit import lean_kernel
from rerank_server.core.request import RankRequest
from rerank_server.objectives.settings import FieldObjectiveConfig


def scale_field(request: RankRequest, config: FieldObjectiveConfig, out: np.ndarray) -> None:
    values = reduce_values(*read_field(request, config.field, "number"), "mean")
    ends = np.array(config.range or (np.nan, np.nan))
    if config.scale == "log":
        values, ends = (np.sign(each) * np.log1p(np.abs(each)) for each in (values, ends))
    if config.prefer == "low":
        values, ends = -values, -ends[::-1]
    out[:] = values
    if config.scale == "rank":
        scale_by_rank(out)
    else:
        scale_linearly(out, ends[0], ends[1])


@lean_kernel
def scale_linearly(values: np.ndarray, low: float, high: float) -> None:
    """Map `low` to 0 and `high` to 1, in place. NaN ends stand for the values' own.

    A missing value becomes 0, and values that are all the same become 1.
    """
    if low != low:
        low, high = np.inf, -np.inf
        for value in values:
            if np.isfinite(value):
                low, high = min(low, value), max(high, value)
    for at in range(len(values)):
        share = (
            (values[at] / 2 - low / 2) / (high / 2 - low / 2) if high > low else 1.0
        )  # halves never overflow
        values[at] = min(max(share, 0.0), 1.0) if values[at] == values[at] else 0.0


def scale_by_rank(values: np.ndarray) -> None:
    """Give rank r of n the value 1 - log(r) / log(n), in place. Ties share the better rank.

    >>> values = np.array([5.0, 900.0, np.nan, 1.0])
    >>> scale_by_rank(values); values.round(2).tolist()
    [0.5, 1.0, 0.0, 0.21]
    """
    ranks = 1 + np.sort(-values).searchsorted(-values)
    values[:] = np.where(np.isnan(values), 0, 1 - np.log(ranks) / np.log(max(len(values), 2)))
