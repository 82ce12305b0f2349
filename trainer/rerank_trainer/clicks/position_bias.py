"""Estimate how often each position is looked at, under the position-based model.

There, P(click) = examination[position] * attraction[query, document]. A good ranker puts attractive
documents first, so the click rate by position overstates the bias. Each method below compares positions
within groups whose attraction it takes to be equal, and the first that has enough evidence is used.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.optimize import minimize
from scipy.sparse import csr_array

METHODS = {
    "moves": "estimated from documents that were shown at several positions for one query",
    "repeats": "estimated from how often a clicked document is clicked by others, as the order varies too "
    "little. This overstates the bias if clicked documents are better at the top. Vary the order to be sure",
    "rates": "taken from the click rate at each position, as too few queries repeat. This overstates the "
    "bias unless the order was random",
    "given": "as given by --bias-exponent",
}
# The standard error of the curve's exponent is about 1 / sqrt(information), so this asks for 0.1.
_ENOUGH_INFORMATION = 100
# Priors, as standard deviations: of the exponent around 1, and of its change from one knot to the next.
_EXPONENT_SPREAD, _BEND_SPREAD = 1.0, 0.2
_KNOTS = np.log([1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 64, 128, 1024, 2**31])
_LEAST_EXAMINATION = 1e-3


@dataclass(frozen=True)
class PositionBias:
    """Examination relative to the first position: a power law between knots.

    >>> PositionBias.power_law(1.0)(np.array([0, 1, 4])).round(6).tolist()
    [1.0, 0.5, 0.2]
    """

    method: str
    exponents: np.ndarray

    @classmethod
    def power_law(cls, exponent: float) -> "PositionBias":
        return cls("given", np.full(len(_KNOTS) - 1, exponent))

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        at_knots = np.r_[0, np.cumsum(self.exponents * np.diff(_KNOTS))]
        return np.maximum(np.exp(-np.interp(np.log1p(positions), _KNOTS, at_knots)), _LEAST_EXAMINATION)


def estimate_bias(cells: pl.DataFrame) -> PositionBias:
    """`cells` has the `impressions` and `clicks` of each `pair` of query and document at each `position`."""
    shown, clicks = pl.col("impressions"), pl.col("clicks")
    cells = cells.select("pair", "position", shown, clicks)
    # Of the other users who saw a clicked document in that place, the share that clicked it too.
    agreeing = clicks * (clicks - 1).clip(0) / (shown - 1)
    repeats = cells.filter(shown >= 2).with_columns(impressions=clicks, clicks=agreeing)
    moves = cells.filter((pl.len().over("pair") > 1) & (clicks.sum().over("pair") > 0))
    for method, evidence in (("moves", moves), ("repeats", _pooled(repeats))):
        if _information(evidence) >= _ENOUGH_INFORMATION:
            return PositionBias(method, _fit(evidence))
    return PositionBias("rates", _fit(_pooled(cells)))


def _pooled(cells: pl.DataFrame) -> pl.DataFrame:
    sums = cells.group_by("position").agg(pl.col("impressions", "clicks").sum())
    return sums.filter(pl.col("impressions") > 0).sort("position").with_columns(pair=0)


def _information(cells: pl.DataFrame) -> float:
    """Return Fisher's information on a single exponent: clicks times the variance of log rank, by group."""
    rank, share = pl.col("position").log1p(), pl.col("impressions") / pl.col("impressions").sum()
    variance = (share * rank**2).sum() - (share * rank).sum() ** 2
    return float(cells.group_by("pair").agg(value=variance * pl.col("clicks").sum())["value"].sum())


def _fit(cells: pl.DataFrame) -> np.ndarray:
    """Maximise the likelihood of where each group's clicks fell, given how many it had.

    That is Poisson regression with each group's attraction conditioned out. Unlike EM, it stays consistent
    when most groups have only a few impressions.
    """
    positions, position = np.unique(cells["position"].to_numpy(), return_inverse=True)
    group = cells["pair"].rank("dense").to_numpy().astype(np.intp) - 1
    shown, clicks = (
        csr_array((cells["impressions"].to_numpy(), (group, position))),
        cells["clicks"].to_numpy(),
    )
    group_clicks, position_clicks = np.bincount(group, clicks), np.bincount(position, clicks)
    spans = np.clip(np.log1p(positions)[:, None] - _KNOTS[:-1], 0, np.diff(_KNOTS))
    n_spans = spans.shape[1]
    bends = np.diff(np.eye(n_spans), axis=0)
    precision = bends.T @ bends / _BEND_SPREAD**2 + np.eye(n_spans) / (n_spans * _EXPONENT_SPREAD**2)

    def loss(exponents: np.ndarray) -> tuple[float, np.ndarray]:
        log_examination, pull = -spans @ exponents, precision @ (exponents - 1)
        examination = np.exp(log_examination)
        group_looks = shown @ examination
        expected = examination * ((group_clicks / group_looks) @ shown)
        value = (group_clicks * np.log(group_looks)).sum() - position_clicks @ log_examination
        return value + (exponents - 1) @ pull / 2, spans.T @ (position_clicks - expected) + pull

    # Examination may rise a little, as at the foot of a page.
    bounds, tolerances = [(-1, 5)] * n_spans, {"ftol": 1e-12}
    return minimize(loss, np.ones(n_spans), jac=True, method="L-BFGS-B", bounds=bounds, options=tolerances).x
