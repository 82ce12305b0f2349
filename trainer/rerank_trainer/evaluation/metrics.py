"""Ranking metrics, per query."""

import re
from dataclasses import dataclass

import numpy as np

from rerank_server.core.errors import RerankError, suggest

NAMES = ("ndcg", "err", "map", "mrr", "precision", "recall")


@dataclass(frozen=True)
class Metric:
    """A measure and its cutoff; None means the whole list."""

    name: str
    k: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Metric":
        match = re.fullmatch(r"([a-z]+)(?:@([1-9]\d{0,8}))?", text.strip().lower())
        if not match or match[1] not in NAMES:
            raise RerankError(
                f'"{text}" is no metric, such as ndcg@10. {suggest(text.partition("@")[0].lower(), NAMES)}'
            )
        return cls(match[1], int(match[2]) if match[2] else None)

    def __str__(self) -> str:
        return f"{self.name}@{self.k}" if self.k else self.name


def rank_values(metric: Metric, gains: np.ndarray) -> np.ndarray:
    """Return what a metric reads: the gain, ERR's chance of stopping, or whether a row is relevant."""
    if metric.name == "ndcg":
        return gains
    return gains / (gains.max(initial=0) + 1) if metric.name == "err" else (gains > 0).astype(np.float64)


@dataclass(frozen=True)
class RankedGains:
    """Each query's results, best first, beside all of its judgments.

    Query `q` owns `gains[offsets[q]:offsets[q + 1]]`, which may be empty, and likewise of `judged_gains`.
    """

    gains: np.ndarray
    offsets: np.ndarray
    judged_gains: np.ndarray
    judged_offsets: np.ndarray


def order_by_score(scores: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the rows of each query by falling score. Ties are shuffled, since files come sorted by label."""
    shuffled = np.random.default_rng(0).permutation(len(scores))
    return shuffled[np.lexsort((-scores[shuffled], _query_of_row(offsets)[shuffled]))]


def per_query(metric: Metric, ranked: RankedGains) -> np.ndarray:
    """Return the metric of each query; NaN where nothing relevant was judged. Relevant means a gain above 0.

    >>> third = RankedGains(np.array([0.0, 0, 1]), np.array([0, 3]), np.array([1.0]), np.array([0, 1]))
    >>> per_query(Metric("ndcg", 10), third).tolist()
    [0.5]
    """
    gains, offsets, k = ranked.gains, ranked.offsets, metric.k
    n_relevant = _sums(ranked.judged_gains > 0, ranked.judged_offsets, None)
    relevant, ranks = gains > 0, _ranks(offsets)
    with np.errstate(divide="ignore", invalid="ignore"):
        if metric.name == "ndcg":
            best = ranked.judged_gains[order_by_score(ranked.judged_gains, ranked.judged_offsets)]
            ideal = _sums(best / np.log2(_ranks(ranked.judged_offsets) + 1), ranked.judged_offsets, k)
            values = _sums(gains / np.log2(ranks + 1), offsets, k) / ideal
        elif metric.name == "err":
            stops = np.minimum(gains / (ranked.judged_gains.max(initial=0) + 1), 1 - 1e-12)
            values = _sums(stops * np.exp(_sums_above(np.log1p(-stops), offsets)) / ranks, offsets, k)
        elif metric.name == "map":
            values = _sums(relevant * (_sums_above(relevant, offsets) + 1) / ranks, offsets, k) / n_relevant
        elif metric.name == "mrr":
            values = _sums(relevant * (_sums_above(relevant, offsets) == 0) / ranks, offsets, k)
        else:
            shown = k or np.maximum(np.diff(offsets), 1)
            values = _sums(relevant, offsets, k) / (n_relevant if metric.name == "recall" else shown)
    return np.where(n_relevant > 0, values, np.nan)


def _query_of_row(offsets: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def _ranks(offsets: np.ndarray) -> np.ndarray:
    return np.arange(1, offsets[-1] + 1) - np.repeat(offsets[:-1], np.diff(offsets))


def _sums(values: np.ndarray, offsets: np.ndarray, k: int | None) -> np.ndarray:
    kept = values * (_ranks(offsets) <= k) if k else values
    return np.bincount(_query_of_row(offsets), kept, minlength=len(offsets) - 1)


def _sums_above(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    running = np.r_[0, np.cumsum(values)]
    return running[:-1] - np.repeat(running[offsets[:-1]], np.diff(offsets))
