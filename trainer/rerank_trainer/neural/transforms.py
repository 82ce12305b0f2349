"""Fits the encoding of a network's inputs to the training rows."""

from dataclasses import replace

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.networks.encoding import LARGEST, MISSING, Encoding, pad
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.stored import sampled_rows
from rerank_trainer.neural.params import Transform

SAMPLE_ROWS, MOST_CATEGORIES, FEWEST_ROWS_OF_A_CATEGORY = 50_000, 64, 5
# Inputs per feature, and ramps per input.
_LAYOUTS = {"quantile": (1, 16), "piecewise": (4, 4), "log1p": (1, 1), "standard": (1, 1)}


def fit_encoding(train: RankingDataset, transform: Transform) -> Encoding:
    """Give each input a mean of 0 and a deviation of 1. Values past the known range count as its end."""
    sample = np.asarray(train.features[sampled_rows(train.n_rows, SAMPLE_ROWS)])
    n_features = len(train.feature_names)
    (n_groups, n_ramps), flags = _LAYOUTS[transform], []
    knots, typical = (
        np.zeros((n_groups * n_ramps, 2, pad(n_features)), np.float32),
        np.zeros(n_features, np.float32),
    )
    for feature, (name, column) in enumerate(zip(train.feature_names, sample.T, strict=True)):
        known = column[np.isfinite(column)].astype(np.float64).clip(-LARGEST, LARGEST)
        flags += [(feature, MISSING)] * bool(0 < np.isnan(column).mean() < 1)
        if name in train.categorical:
            common = _common_categories(known)
            flags += [(feature, category) for category in common]
            typical[feature] = common[0] if common else np.nan
            continue
        typical[feature] = np.median(known) if len(known) else np.nan
        edges = _edges(
            np.sign(known) * np.log1p(np.abs(known)) if transform == "log1p" else known, len(knots)
        )
        # A few ramps are spread over the groups, so that each has its share.
        ramps = np.arange(len(edges) - 1) * len(knots) // max(len(edges) - 1, 1)
        knots[ramps, 0, feature], knots[ramps, 1, feature] = edges[:-1], (1 / np.diff(edges)).clip(max=1e36)
    if not (knots.any() or flags):
        raise RerankError(
            "Every feature has one value in all training rows, so nothing can be learned. Check the features."
        )
    scales = np.zeros((n_groups, 2, pad(n_features)), np.float32)
    scales[:, 1] = 1
    encoding = Encoding(
        knots.reshape(n_groups, n_ramps, 2, -1), scales, np.array(flags, np.int32).reshape(-1, 2), typical,
        np.array(transform == "log1p"),
    )  # fmt: skip
    return replace(encoding, scales=_standardising(encoding, sample))


def _edges(values: np.ndarray, n_ramps: int) -> np.ndarray:
    """Quantiles, among which a common value weighs no more than one ramp."""
    distinct, counts = np.unique(values.astype(np.float32), return_counts=True)
    if len(distinct) > n_ramps + 1:
        weights = counts.astype(np.float64)
        for _ in range(3):
            np.minimum(weights, weights.sum() / n_ramps, out=weights)
        middles = np.cumsum(weights) - weights / 2
        wanted = np.linspace(middles[0], middles[-1], n_ramps + 1)
        distinct = np.unique(distinct[np.searchsorted(middles, wanted).clip(max=len(distinct) - 1)])
    return distinct.astype(np.float64).clip(-LARGEST * 0.99, LARGEST * 0.99)


def _common_categories(codes: np.ndarray) -> list[int]:
    categories, counts = np.unique(codes[codes >= 0].astype(int), return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:MOST_CATEGORIES]
    return categories[commonest[counts[commonest] >= FEWEST_ROWS_OF_A_CATEGORY]].tolist()


def _standardising(encoding: Encoding, sample: np.ndarray) -> np.ndarray:
    scales, n_features = np.zeros_like(encoding.scales), sample.shape[1]
    is_known = ~np.isnan(sample)
    n_known, inputs = is_known.sum(axis=0).clip(1), encoding(sample)
    for group, (centres, factors) in enumerate(scales[:, :, :n_features]):
        sums = inputs[:, group * n_features : (group + 1) * n_features]
        centres[:] = sums.sum(axis=0, dtype=np.float64) / n_known
        deviations = np.sqrt(((sums - centres) ** 2 * is_known).sum(axis=0) / n_known)
        factors[:] = (deviations > 1e-6) / deviations.clip(1e-6)
    return scales
