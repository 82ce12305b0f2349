"""Prepares labels for a target metric."""

import numpy as np

from rerank_server.core.jit import kernel
from rerank_trainer.evaluation.metrics import Metric, rank_values
from rerank_trainer.lambdamart.lambdas import ERR, MAP, NDCG, Lists

# Stands in for a cutoff in choosing pairs, so that the work grows with a query's size and not its square.
TOP_RANKS = 32


def make_lists(
    metric: Metric,
    gains: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray | None = None,
    first_rank: int = 1,
) -> Lists:
    """A query may have no rows. Ranks above `first_rank` are worth no more than that one."""
    values, sizes = rank_values(metric, gains), np.diff(offsets)
    ranks = np.maximum(np.arange(1, sizes.max(initial=0) + 1), first_rank)
    discounts = np.where(
        ranks <= (metric.k or np.inf), 1 / (np.log2(ranks + 1) if metric.name == "ndcg" else ranks), 0
    )

    def by_query(reduction: np.ufunc) -> np.ndarray:
        return reduction.reduceat(values, offsets[:-1][sizes > 0])

    if metric.name == "ndcg":
        values = values / (values.max(initial=0) or 1)  # NDCG has no unit, and float32 has a range
        normalisers = _ideal_dcg(values, offsets, discounts)[sizes > 0]
    else:
        normalisers = by_query(np.add) if metric.name == "map" else 1
    scales = np.zeros(len(sizes), np.float32)
    scales[sizes > 0] = (by_query(np.maximum) > by_query(np.minimum)) / np.maximum(normalisers, 1e-30)
    return Lists(
        offsets=offsets,
        values=np.minimum(values, 1 - 2**-20 if metric.name == "err" else 1).astype(np.float32),
        scales=scales,
        root_weights=np.ones(len(gains), np.float32)
        if weights is None
        else np.sqrt(weights).astype(np.float32),
        discounts=discounts.astype(np.float32),
        metric={"ndcg": NDCG, "err": ERR, "map": MAP}[metric.name],
        top=metric.k or TOP_RANKS,
    )


@kernel
def _ideal_dcg(gains: np.ndarray, offsets: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    ideal = np.zeros(len(offsets) - 1)
    for query in range(len(ideal)):
        for rank, gain in enumerate(np.sort(gains[offsets[query] : offsets[query + 1]])[::-1]):
            ideal[query] += gain * discounts[rank]
    return ideal
