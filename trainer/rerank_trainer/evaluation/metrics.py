"""Ranking metrics, per query."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rerank_server.core.errors import RerankError, suggest
from rerank_server.core.jit import kernel
from rerank_trainer.evaluation.conventions import OURS, Convention
from rerank_trainer.evaluation.ordering import order_by_score

NAMES = ("ndcg", "mean_ndcg", "err", "map", "mrr", "precision", "recall", "judged")
_NDCG, _MEAN_NDCG, _ERR, _MAP, _MRR, _PRECISION, _RECALL, _JUDGED = range(len(NAMES))


@dataclass(frozen=True)
class Metric:
    """A measure and its cutoff; None means the whole list."""

    name: str
    k: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Metric":
        match = re.fullmatch(r"([a-z_]+)(?:@([1-9]\d{0,8}))?", text.strip().lower())
        if not match or match[1] not in NAMES:
            raise RerankError(
                f'"{text}" is no metric, such as ndcg@10. {suggest(text.partition("@")[0].lower(), NAMES)}'
            )
        return cls(match[1], int(match[2]) if match[2] else None)

    def __str__(self) -> str:
        return f"{self.name}@{self.k}" if self.k else self.name


def parse_metrics(texts: Iterable[str]) -> list[Metric]:
    """Read lists in which a bare number is another cutoff of the metric before it.

    >>> [str(metric) for metric in parse_metrics(["ndcg@5,10,map", "ndcg@5"])]
    ['ndcg@5', 'ndcg@10', 'map']
    """
    metrics: list[Metric] = []
    for part in (part.strip() for text in texts for part in text.split(",")):
        metrics.append(Metric.parse(f"{metrics[-1].name}@{part}" if metrics and part.isdigit() else part))
    return list(dict.fromkeys(metrics))


def rank_values(metric: Metric, gains: np.ndarray) -> np.ndarray:
    """Return what a metric reads: the gain, ERR's chance of stopping, or whether a row is relevant."""
    if metric.name == "ndcg":
        return gains
    return gains / (gains.max(initial=0) + 1) if metric.name == "err" else (gains > 0).astype(np.float64)


@dataclass(frozen=True)
class RankedGains:
    """Each query's hits, best first, beside all of its judgments.

    Query `q` owns `gains[offsets[q]:offsets[q + 1]]`, which may be empty, and likewise of `judged_gains`.

    Attributes:
        gains: NaN where a hit is unjudged. It keeps its rank and earns nothing.
        labels: The hits' labels, for people to read.
        doc_ids: The hits' ids, likewise.
    """

    gains: np.ndarray
    offsets: np.ndarray
    judged_gains: np.ndarray
    judged_offsets: np.ndarray
    convention: Convention = OURS
    labels: np.ndarray | None = None
    doc_ids: np.ndarray | None = None

    @cached_property
    def ideal(self) -> tuple[np.ndarray, np.ndarray]:
        """The gains of each query's relevant documents, largest first, and their offsets."""
        relevant = np.flatnonzero(self.judged_gains > 0)
        gains, offsets = self.judged_gains[relevant], np.searchsorted(relevant, self.judged_offsets)
        return gains[order_by_score(gains, offsets, "file")], offsets


def per_query(metric: Metric, ranked: RankedGains) -> np.ndarray:
    """Return the metric of each query, or NaN if the convention leaves it out. Relevant is a gain above 0.

    >>> third = RankedGains(np.array([0.0, 0, 1]), np.array([0, 3]), np.array([1.0]), np.array([0, 1]))
    >>> per_query(Metric("ndcg", 10), third).tolist()
    [0.5]
    """
    convention, (ideal, ideal_offsets) = ranked.convention, ranked.ideal
    n_hits, n_relevant = np.diff(ranked.offsets), np.diff(ideal_offsets)
    if metric.k:
        cutoffs = np.full(len(n_hits), metric.k)
    else:
        cutoffs = np.maximum(n_hits, n_relevant) if metric.name == "ndcg" else n_hits
    if convention.cuts_at_hits:
        cutoffs = np.minimum(cutoffs, n_hits)
    ranks = np.arange(1, max(n_hits.max(initial=0), n_relevant.max(initial=0)) + 1)
    discounts = 1 / np.log2(np.maximum(ranks, 2) if convention.spares_second else ranks + 1)
    kind, top_gain = NAMES.index(metric.name), ideal.max(initial=0)
    values = _measure(kind, cutoffs, ranked.gains, ranked.offsets, ideal, ideal_offsets, discounts, top_gain)
    if convention.zeroes_short and metric.name == "ndcg":
        values[n_hits < (metric.k or 0)] = 0
    return np.where(n_relevant > 0, values, np.nan) if convention.skips_empty else values


@kernel
def _measure(
    kind: int,
    cutoffs: np.ndarray,
    gains: np.ndarray,
    offsets: np.ndarray,
    ideal: np.ndarray,
    ideal_offsets: np.ndarray,
    discounts: np.ndarray,
    top_gain: float,
) -> np.ndarray:
    """Every metric is a sum over the top hits, and a divisor."""
    values = np.zeros(len(cutoffs))
    for query, k in enumerate(cutoffs):
        hits = gains[offsets[query] : offsets[query + 1]][:k]
        best = ideal[ideal_offsets[query] : ideal_offsets[query + 1]]
        total, divisor = 0.0, 1.0
        if kind in (_NDCG, _MEAN_NDCG):
            dcg = best_dcg = 0.0
            for at in range(max(len(hits), min(len(best), k))):
                dcg += hits[at] * discounts[at] if at < len(hits) and hits[at] > 0 else 0
                best_dcg += best[at] * discounts[at] if at < len(best) else 0
                if kind == _MEAN_NDCG and at < len(hits) and best_dcg:
                    total += dcg / best_dcg
            total, divisor = (dcg, best_dcg) if kind == _NDCG else (total, float(len(hits)))
        elif kind == _ERR:
            reach = 1.0
            for at, gain in enumerate(hits):
                stop = gain / (top_gain + 1) if gain > 0 else 0
                total, reach = total + reach * stop / (at + 1), reach * (1 - stop)
        elif kind == _JUDGED:
            for gain in hits:
                total += gain >= 0
            divisor = len(hits)
        else:
            n_found = 0
            for at, gain in enumerate(hits):
                if gain > 0:
                    n_found += 1
                    total += n_found / (at + 1) if kind in (_MAP, _MRR) else 1
                    if kind == _MRR:
                        break
            divisor = 1 if kind == _MRR else k if kind == _PRECISION else len(best)
        values[query] = total / divisor if divisor else 0
    return values
