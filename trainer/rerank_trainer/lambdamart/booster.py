"""Holds the arrays of one training run, and turns its rounds into trees."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.trees.forest import CATEGORICAL, LEAF, MISSING_RIGHT, NODE
from rerank_server.core.trees.ranks import aligned, aligned_empty
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.fitting import Fit, nothing_to_learn, nothing_to_validate
from rerank_trainer.lambdamart.binning import bin_features
from rerank_trainer.lambdamart.grower import PASSING_SLOTS, ROWS_WORTH_A_SLOT, Shared, Workspace
from rerank_trainer.lambdamart.histograms import HISTOGRAM_SIZE, PACKED_SIZE, PREFETCH_ROWS
from rerank_trainer.lambdamart.lambdas import new_scratch
from rerank_trainer.lambdamart.objective import make_lists
from rerank_trainer.lambdamart.params import Params
from rerank_trainer.lambdamart.rounds import METRIC_UNIT, Boosting, Grown, Member, run_rounds
from rerank_trainer.lambdamart.splits import GROWING, RULES, SPLIT, new_split_scratch
from rerank_trainer.lambdamart.team import new_barrier

if TYPE_CHECKING:
    from rerank_trainer.tradeoffs.mixer import Mixer


class Booster:
    """Grows trees on the training rows, and measures each on the validation rows, if there are any.

    Args:
        params: With every default resolved.
        scores: float32, where boosting starts, for the rows of all parts.
        mixer: Gives the lambdas and the validation value, where there are several objectives.
    """

    def __init__(
        self, fit: Fit, params: Params, scores: np.ndarray, n_threads: int, mixer: "Mixer | None" = None
    ) -> None:
        parts, train, names = fit.parts, fit.train, fit.features.names
        offsets = np.cumsum(np.concatenate([[0], *(part.sizes for part in parts)]))
        self._mixer, self._validates, self._seed = mixer, fit.valid is not None, params.random_state
        query_weights = self._prepare_labels(fit, params, offsets)
        self._is_categorical = np.array([name in train.categorical for name in names])
        monotone = params.monotone_signs(names, train.categorical)
        bins, blocks, self._meanings = bin_features(
            [part.features for part in parts],
            self._is_categorical,
            monotone,
            max_bins=params.max_bins,
            n_threads=n_threads,
        )
        rules = np.zeros(1, RULES)
        for name in RULES.names or ():
            rules[name] = getattr(params, name, 0) or 0
        rules["max_depth"], rules["seed"] = params.max_depth or 2**30, params.random_state
        rules["max_leaves"] = max_leaves = min(
            rules["max_leaves"][0], 2 ** min(rules["max_depth"][0], 30), train.n_rows
        )
        rules["n_features"], rules["is_constrained"] = len(names), monotone.any()
        rules["has_given_lambdas"], self.max_nodes = bool(mixer), 2 * int(max_leaves) - 1

        bounds = [(0, train.n_queries), (train.n_queries, len(offsets) - 1)]
        shares = np.array(
            [np.searchsorted(offsets, np.linspace(offsets[a], offsets[b], n_threads + 1)) for a, b in bounds]
        )
        lambdas, hessians = np.zeros((2, train.n_rows), np.float32)
        self._state = Boosting(
            scores,
            lambdas,
            hessians,
            shares,
            query_weights,
            np.zeros((train.n_queries, 4)),
            np.zeros((n_threads, 3), np.int64),
        )
        n_slots = PASSING_SLOTS + min(max_leaves, train.n_rows // ROWS_WORTH_A_SLOT + 1)
        self._shared = Shared(
            bins=bins,
            blocks=blocks,
            rows=np.zeros(train.n_rows + PREFETCH_ROWS, np.int32),
            amounts=np.zeros(train.n_rows, np.int64),
            ordered_amounts=np.zeros(train.n_rows, np.int64),
            ranges=np.zeros((self.max_nodes, n_threads, 2), np.int64),
            histograms=aligned_empty((len(blocks), n_slots, HISTOGRAM_SIZE), np.int32),
            candidates=np.zeros((len(blocks), 2), SPLIT),
            barrier=new_barrier(n_threads),
        )
        longest = int(np.diff(offsets).max())
        self._members = [
            self._new_member(rules, n_rows, longest) for n_rows in np.diff(offsets[shares]).sum(axis=0)
        ]

    def _prepare_labels(self, fit: Fit, params: Params, offsets: np.ndarray) -> np.ndarray:
        """Set the lists to learn and to judge by, and return each query's weight."""
        train, weights = fit.train, _weights(fit.parts)
        gains = fit.gain(np.concatenate([part.labels for part in fit.parts]))
        self._target = self._judge = make_lists(params.target, gains, offsets, weights)
        if self._validates and params.stopping_metric != params.target:
            self._judge = make_lists(params.stopping_metric, gains, offsets)
        query_weights = np.ones(len(offsets) - 1)
        if weights is not None:
            query_weights = np.add.reduceat(weights, offsets[:-1]) / np.diff(offsets)
        self._valid_weight = query_weights[train.n_queries :][self._judge.scales[train.n_queries :] > 0].sum()
        if self._mixer:
            self._target.scales[: train.n_queries], self._judge.scales[train.n_queries :] = (
                self._mixer.teaches,
                0,
            )
        elif not (self._target.scales * query_weights)[: train.n_queries].any():
            if train.varies(train.labels).any() and params.target.name == "map":
                raise RerankError(
                    "For MAP every grade above 0 is relevant, and here all are. Use the objective ndcg."
                )
            raise nothing_to_learn()
        elif self._validates and not self._valid_weight:
            raise nothing_to_validate()
        return query_weights

    def _new_member(self, rules: np.ndarray, n_rows: int, longest: int) -> Member:
        workspace = Workspace(
            nodes=np.zeros(self.max_nodes, GROWING),
            splits=np.zeros(self.max_nodes, SPLIT),
            packed=aligned(np.zeros(PACKED_SIZE, np.int64)),
            spare_rows=np.zeros(n_rows, np.int32),
            split_scratch=new_split_scratch(),
        )
        resting_ranges = np.zeros((self.max_nodes, 2), np.int64)
        return Member(
            rules.copy(),
            workspace,
            new_scratch(longest),
            np.zeros(n_rows + PREFETCH_ROWS, np.int32),
            resting_ranges,
        )

    def grow(
        self, on_all_threads: Callable[..., None], first_round: int, n_rounds: int, categories: list[int]
    ) -> tuple[list[np.ndarray], list[float]]:
        """Return the next trees and the validation metric after each. Their splits extend `categories`."""
        state, n_train = self._state, len(self._state.lambdas)
        if self._mixer:  # its lambdas are made outside the kernel, so a tree at a time
            n_rounds, seed = 1, self._seed ^ first_round
            _, state.lambdas[:], state.hessians[:] = self._mixer(state.scores[:n_train], None, seed)
        shape = (n_rounds, self.max_nodes)
        grown = Grown(
            np.zeros(shape, GROWING),
            np.zeros(shape, SPLIT),
            np.zeros(n_rounds, np.int64),
            np.zeros((n_rounds, len(self._members)), np.int64),
        )
        on_all_threads(
            lambda thread: run_rounds(
                thread,
                self._members[thread],
                first_round,
                self._target,
                self._judge,
                self._state,
                self._shared,
                grown,
            )
        )
        if not self._validates:
            metric = []
        elif self._mixer:
            metric = [self._mixer.validate(state.scores[n_train:])]
        else:
            metric = (grown.metric.sum(axis=1) * METRIC_UNIT / self._valid_weight).tolist()
        return self._to_trees(grown, categories), metric

    def _to_trees(self, grown: Grown, categories: list[int]) -> list[np.ndarray]:
        left, splits = grown.nodes["left"], grown.splits
        nodes, is_split = np.zeros(left.shape, NODE), left > 0
        nodes["feature"], nodes["cover"] = (
            np.where(is_split, splits["feature"], LEAF),
            grown.nodes["sums"][..., 2],
        )
        nodes["left"], nodes["right"] = left, left + is_split
        nodes["value"], nodes["gain"] = np.where(is_split, 0, grown.nodes["value"]), splits["gain"] * is_split
        nodes["threshold"][is_split] = self._meanings[splits["feature"][is_split], splits["bin"][is_split]]
        nodes["flags"] = MISSING_RIGHT * (is_split & (splits["goes_left"][..., 0] == 0))
        for at in zip(*np.nonzero(is_split & self._is_categorical[nodes["feature"]]), strict=True):
            listed = self._meanings[splits["feature"][at], splits["goes_left"][at] > 0].astype(int).tolist()
            nodes["flags"][at] |= CATEGORICAL
            nodes["first_category"][at], nodes["n_categories"][at] = len(categories), len(listed)
            categories += listed
        return [tree[:n_nodes] for tree, n_nodes in zip(nodes, grown.n_nodes, strict=True)]


def _weights(parts: Sequence[RankingDataset]) -> np.ndarray | None:
    """Scale each part's weights to a mean of 1, so that their unit does not change the regularisation."""
    if all(part.weights is None for part in parts):
        return None
    weights = [np.ones(part.n_rows) if part.weights is None else part.weights for part in parts]
    return np.concatenate([each / (each.mean() or 1) for each in weights])
