"""Ranking losses and their gradients, over lists of any length that lie end to end.

Nothing is padded, and no matrix of pairs is built. A list whose labels all tie has no order to teach, so
its loss is 0; only the pointwise loss reads such a list.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

import numpy as np

from rerank_server.core.jit import inner_kernel, kernel
from rerank_trainer.evaluation.metrics import Metric
from rerank_trainer.lambdamart.draws import as_share, draw
from rerank_trainer.lambdamart.lambdas import (
    Lists,
    Scratch,
    metric_of_order,
    new_scratch,
    query_lambdas,
    sort_query,
)
from rerank_trainer.lambdamart.objective import make_lists

if TYPE_CHECKING:
    import torch

LossName = Literal["lambdarank", "ranknet", "ranknet_l", "hinge", "irsvm", "listnet", "listmle", "pointwise"]
_LAMBDARANK, _RANKNET, _RANKNET_L, _HINGE, _IRSVM, _LISTNET, _LISTMLE, _POINTWISE = range(8)
WHOLE_LIST = Metric("ndcg")


@dataclass(frozen=True)
class LossOptions:
    """`top_k` is how many ranks a listwise loss explains: by default 1 for ListNet, and all for ListMLE."""

    metric: Metric = WHOLE_LIST
    top_k: int | None = None
    pointwise_weight: float = 0.5
    first_rank: int = 1


class Pulls(NamedTuple):
    """The summed loss, and for each row its negative gradient and, for LambdaRank, its curvature."""

    loss: float
    lambdas: np.ndarray
    hessians: np.ndarray


class _Terms(NamedTuple):
    """Arrays by labelled row, but `pair_factors` by query. `places` are positions within lists."""

    kind: int
    top_k: int
    places: np.ndarray
    grades: np.ndarray
    importances: np.ndarray
    pair_factors: np.ndarray
    point_factor: float


class RankingLoss:
    """One loss on one set of lists. Rows whose gain is NaN take no part. Not safe to share between threads.

    Attributes:
        teaches: For each query, whether it has a loss.
    """

    def __init__(
        self,
        name: LossName,
        gains: np.ndarray,
        offsets: np.ndarray,
        weights: np.ndarray | None = None,
        options: LossOptions | None = None,
    ) -> None:
        options, kind = options or LossOptions(), get_args(LossName).index(name)
        known, self._sizes = np.flatnonzero(~np.isnan(gains)), np.diff(offsets)
        own_offsets, gains = np.searchsorted(known, offsets), gains[known]
        sizes, weights = np.diff(own_offsets), None if weights is None else weights[known]
        metric = options.metric if kind == _LAMBDARANK else WHOLE_LIST
        self._lists = make_lists(metric, gains, own_offsets, weights, options.first_rank)
        self.teaches = sizes > 0 if kind == _POINTWISE else self._lists.scales > 0
        importances, pair_factors = _pair_weights(kind, self._lists)
        point_share = {_POINTWISE: 1.0, _RANKNET_L: options.pointwise_weight}.get(kind, 0.0)
        self._terms = _Terms(
            kind=kind,
            top_k=options.top_k or (1 if kind == _LISTNET else len(known)),
            places=known - np.repeat(offsets[:-1], sizes),
            grades=np.log2(1 + gains),
            importances=importances,
            pair_factors=pair_factors * (1 - point_share),
            point_factor=point_share * self.teaches.sum() / max(sizes[self.teaches].sum(), 1),
        )
        self._scratch, self._by_row = new_scratch(sizes.max(initial=0)), np.zeros((3, len(known)), np.float32)

    def __call__(self, scores: np.ndarray, queries: np.ndarray | None = None, seed: int = 0) -> Pulls:
        """`scores` holds the rows of the given queries, or else of all. `seed` breaks ties."""
        queries = np.arange(len(self._sizes)) if queries is None else queries
        lambdas, hessians = np.zeros((2, len(scores)), np.float32)
        loss = _add_pulls(
            self._terms, self._lists, queries, self._sizes, np.ascontiguousarray(scores, np.float32), seed,
            self._scratch, self._by_row, lambdas, hessians,
        )  # fmt: skip
        return Pulls(loss, lambdas, hessians)

    def of_tensor(
        self, scores: "torch.Tensor", queries: np.ndarray | None = None, seed: int = 0
    ) -> "torch.Tensor":
        """Return the summed loss as a tensor that has its gradient."""
        loss, lambdas, _ = self(scores.detach().float().cpu().numpy(), queries, seed)
        slope = -(scores.float() * scores.float().new_tensor(lambdas)).sum()
        return slope - slope.detach() + loss


def _pair_weights(kind: int, lists: Lists) -> tuple[np.ndarray, np.ndarray]:
    """Return a factor by a pair's better row, and one by query. With both, the mean query's pairs weigh 1.

    IRSVM (Cao et al., 2006) gives every query the same weight, and weighs two grades by how much NDCG@1
    falls, on average, when documents of those grades swap in a perfect ranking.
    """
    importances, sizes = np.ones(len(lists.values)), np.diff(lists.offsets)
    if kind not in (_RANKNET, _RANKNET_L, _HINGE, _IRSVM) or not lists.scales.any():
        return importances, np.zeros(len(sizes))
    query = np.repeat(np.arange(len(sizes)), sizes)
    levels, level = np.unique(lists.values, return_inverse=True)
    cells, n_rows = np.unique(query * len(levels) + level, return_counts=True)
    cell_query, cell_level = np.divmod(cells, len(levels))
    n_pairs = (sizes**2 - np.bincount(cell_query, n_rows**2, len(sizes))) / 2
    if kind != _IRSVM:
        return importances, np.full(len(sizes), 1 / n_pairs[n_pairs > 0].mean())
    is_top = np.r_[cell_query[1:] != cell_query[:-1], True] & (levels[cell_level] > 0)
    summed = np.bincount(cell_level[is_top], 1 / (n_rows * levels[cell_level])[is_top], len(levels))
    drops = summed / np.bincount(cell_level)
    return (drops / (drops * levels).max())[level], 1 / np.maximum(n_pairs, 1)


@kernel
def _add_pulls(
    terms: _Terms,
    lists: Lists,
    queries: np.ndarray,
    sizes: np.ndarray,
    scores: np.ndarray,
    seed: int,
    scratch: Scratch,
    by_row: np.ndarray,
    lambdas: np.ndarray,
    hessians: np.ndarray,
) -> float:
    own_scores, pulls, curves, loss, first = by_row[0], by_row[1], by_row[2], 0.0, 0
    for query in queries:
        start, stop = lists.offsets[query], lists.offsets[query + 1]
        if lists.scales[query] or terms.kind == _POINTWISE:
            is_finite = True
            for row in range(start, stop):
                own_scores[row], pulls[row] = scores[first + terms.places[row]], 0
                is_finite &= np.isfinite(own_scores[row])
            if not is_finite:
                return np.nan
            if terms.kind == _LAMBDARANK:
                sort_query(own_scores, start, stop - start, seed, scratch)
                query_lambdas(lists, query, own_scores, scratch, pulls, curves)
                loss += max(1 - metric_of_order(lists, query, scratch.order), 0.0)
            elif terms.kind == _LISTNET and terms.top_k == 1:
                loss += _top_one(terms, lists, start, stop, own_scores, pulls)
            elif terms.kind in (_LISTNET, _LISTMLE):
                loss += _plackett_luce(terms, lists, start, stop, own_scores, seed, pulls)
            if terms.pair_factors[query]:
                loss += _pairs(terms, lists, query, own_scores, pulls)
            if terms.point_factor:
                loss += _points(terms, lists, start, stop, own_scores, pulls)
            for row in range(start, stop):
                at = first + terms.places[row]
                lambdas[at], hessians[at] = pulls[row], curves[row]
        first += sizes[query]
    return loss


@inner_kernel
def _pairs(terms: _Terms, lists: Lists, query: int, scores: np.ndarray, pulls: np.ndarray) -> float:
    """RankNet's cross entropy (Burges et al., 2005), or RankingSVM's hinge (Joachims, 2002)."""
    start, stop, values, loss = lists.offsets[query], lists.offsets[query + 1], lists.values, 0.0
    for better in range(start, stop):
        factor = terms.pair_factors[query] * terms.importances[better] * lists.root_weights[better]
        for worse in range(start, stop if values[better] else start):
            if values[better] > values[worse]:
                margin, weight = scores[better] - scores[worse], factor * lists.root_weights[worse]
                if terms.kind in (_HINGE, _IRSVM):
                    weight *= values[better] - values[worse] if terms.kind == _IRSVM else 1
                    cost, force = max(1.0 - margin, 0.0), 1.0 * (margin < 1)
                else:
                    cost, force = _logistic(margin)
                loss += weight * cost
                pulls[better] += weight * force
                pulls[worse] -= weight * force
    return loss


@inner_kernel(forceinline=True)
def _logistic(margin: float) -> tuple[float, float]:
    """Return log(1 + e^-margin), and how fast it falls."""
    small = np.exp(np.float32(-abs(margin)))
    return np.log1p(small) + max(-margin, 0.0), (small if margin > 0 else 1.0) / (1.0 + small)


@inner_kernel
def _points(
    terms: _Terms, lists: Lists, start: int, stop: int, scores: np.ndarray, pulls: np.ndarray
) -> float:
    """Cross entropy with the gain's share of the largest. Its log odds are on RankNet's scale."""
    loss = 0.0
    for row in range(start, stop):
        weight, (cost, force) = terms.point_factor * lists.root_weights[row] ** 2, _logistic(scores[row])
        loss += weight * (cost + (1 - lists.values[row]) * scores[row])
        pulls[row] += weight * (force - 1 + lists.values[row])
    return loss


@kernel(no_cpython_wrapper=True)
def _top_one(
    terms: _Terms, lists: Lists, start: int, stop: int, scores: np.ndarray, pulls: np.ndarray
) -> float:
    """ListNet (Cao et al., 2007): cross entropy between the softmax of the grades and that of the scores."""
    top_grade, top_score, wanted_sum, odds_sum, weight = -np.inf, -np.inf, 0.0, 0.0, 0.0
    for row in range(start, stop):
        top_grade, top_score = max(top_grade, terms.grades[row]), max(top_score, scores[row])
        weight += lists.root_weights[row] ** 2 / (stop - start)
    for row in range(start, stop):
        wanted_sum += np.exp(terms.grades[row] - top_grade)
        odds_sum += np.exp(scores[row] - top_score)
    loss = np.log(odds_sum)
    for row in range(start, stop):
        wanted = np.exp(terms.grades[row] - top_grade) / wanted_sum
        loss -= wanted * (scores[row] - top_score)
        pulls[row] = weight * (wanted - np.exp(scores[row] - top_score) / odds_sum)
    return weight * loss


@kernel(no_cpython_wrapper=True)
def _plackett_luce(
    terms: _Terms, lists: Lists, start: int, stop: int, scores: np.ndarray, seed: int, pulls: np.ndarray
) -> float:
    """The mean negative log likelihood of an order's top ranks, in linear time after a sort.

    ListMLE (Xia et al., 2008) takes the labels' order with ties shuffled, down to the rows that all share
    the lowest label. Top-k ListNet draws an order from the grades' own distribution, which estimates its
    cross entropy without bias and without visiting every k-permutation.
    """
    size = stop - start
    keys, lowest, n_above, weight = np.empty(size), np.inf, 0, 0.0
    for at in range(size):
        chance, grade = as_share(draw(seed, start + at)) + 2.0**-25, terms.grades[start + at]
        keys[at] = -grade + (np.log(-np.log(chance)) if terms.kind == _LISTNET else chance * 2.0**-30)
        lowest, weight = min(lowest, grade), weight + lists.root_weights[start + at] ** 2 / size
    for row in range(start, stop):
        n_above += terms.grades[row] > lowest
    order, rests = start + np.argsort(keys), np.empty(size)
    n_ranks, rest = min(terms.top_k, size - 1 if terms.kind == _LISTNET else n_above), -np.inf
    for rank in range(size - 1, -1, -1):
        rests[rank] = rest = np.logaddexp(rest, np.float64(scores[order[rank]]))
    loss, chances = 0.0, -np.inf
    for rank in range(size):
        if rank < n_ranks:
            loss, chances = loss + rests[rank] - scores[order[rank]], np.logaddexp(chances, -rests[rank])
        pulls[order[rank]] = weight / n_ranks * ((rank < n_ranks) - np.exp(scores[order[rank]] + chances))
    return weight / n_ranks * loss
