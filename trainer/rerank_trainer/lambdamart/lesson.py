"""What a run learns from, and the parts of that which go to each worker."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.trees.forest import CATEGORICAL, LEAF, MISSING_RIGHT, NODE
from rerank_trainer.datasets.dataset import RankingDataset, even_cuts
from rerank_trainer.datasets.stored import Rows
from rerank_trainer.fitting import Fit, nothing_to_learn, nothing_to_validate
from rerank_trainer.lambdamart.binning import Cuts, choose_cuts
from rerank_trainer.lambdamart.lambdas import Lists
from rerank_trainer.lambdamart.objective import make_lists
from rerank_trainer.lambdamart.params import Params
from rerank_trainer.lambdamart.rounds import METRIC_UNIT, Grown
from rerank_trainer.lambdamart.splits import RULES


@dataclass(frozen=True)
class Lesson:
    """Validation rows and queries follow the training ones.

    Whatever depends on all of the data, such as the bins, is settled here, before the data is divided.

    Attributes:
        matrices: The training features, and those for validation if there are any.
        target: The lists to learn.
        judge: The same lists, for the metric to stop by.
        valid_weight: Of all validation queries that count.
        n_all_rows: Training rows, on all workers.
    """

    matrices: list[Rows]
    n_train_queries: int
    target: Lists
    judge: Lists
    query_weights: np.ndarray
    valid_weight: float
    n_all_rows: int
    cuts: Cuts
    monotone: np.ndarray
    rules: np.ndarray

    @classmethod
    def of(cls, fit: Fit, params: Params, n_threads: int, teaches: np.ndarray | None = None) -> "Lesson":
        """`params` has every default resolved. `teaches` marks the queries whose lambdas will be given."""
        train, names, n_train = fit.train, fit.features.names, fit.train.n_queries
        offsets = np.cumsum(np.concatenate([[0], *(part.sizes for part in fit.parts)]))
        weights, gains = _weights(fit.parts), fit.gain(np.concatenate([part.labels for part in fit.parts]))
        target = judge = make_lists(params.target, gains, offsets, weights)
        if fit.valid is not None and params.stopping_metric != params.target:  # by its cutoff alone
            judge = make_lists(params.stopping_metric, gains, offsets)
            judge = judge._replace(values=target.values, root_weights=target.root_weights)
        query_weights = np.ones(len(offsets) - 1)
        if weights is not None:
            query_weights = np.add.reduceat(weights, offsets[:-1]) / np.diff(offsets)
        valid_weight = query_weights[n_train:][judge.scales[n_train:] > 0].sum()
        if teaches is not None:
            target.scales[:n_train], judge.scales[n_train:] = teaches, 0
        elif not (target.scales * query_weights)[:n_train].any():
            if train.varies(train.labels).any() and params.target.name == "map":
                raise RerankError(
                    "For MAP every grade above 0 is relevant, and here all are. Use the objective ndcg."
                )
            raise nothing_to_learn()
        elif fit.valid is not None and not valid_weight:
            raise nothing_to_validate()

        monotone, rules = params.monotone_signs(names, train.categorical), np.zeros(1, RULES)
        for name in RULES.names or ():
            rules[name] = getattr(params, name, 0) or 0
        rules["max_depth"], rules["seed"] = params.max_depth or 2**30, params.random_state
        rules["max_leaves"] = min(rules["max_leaves"][0], 2 ** min(rules["max_depth"][0], 30), train.n_rows)
        rules["n_features"], rules["is_constrained"] = len(names), monotone.any()
        rules["has_given_lambdas"] = teaches is not None
        is_categorical = np.array([name in train.categorical for name in names])
        return cls(
            matrices=[part.features for part in fit.parts],
            n_train_queries=n_train,
            target=target,
            judge=judge,
            query_weights=query_weights,
            valid_weight=valid_weight,
            n_all_rows=train.n_rows,
            cuts=choose_cuts(fit.to_sample, is_categorical, max_bins=params.max_bins, n_threads=n_threads),
            monotone=monotone,
            rules=rules,
        )

    @property
    def max_nodes(self) -> int:
        return 2 * int(self.rules["max_leaves"][0]) - 1

    def shares(self, n_shares: int) -> np.ndarray:
        """Return int64[2, n_shares + 1]: where to cut the training queries, and the validation ones."""
        offsets, n_train = self.target.offsets, self.n_train_queries
        return np.array(
            [even_cuts(offsets[: n_train + 1], n_shares), n_train + even_cuts(offsets[n_train:], n_shares)]
        )

    def shard(self, rank: int, n_workers: int) -> "Lesson":
        """Return a worker's run of the training queries, and of the validation ones."""
        offsets, bounds = self.target.offsets, self.shares(n_workers)[:, rank : rank + 2]
        queries, rows = [slice(*each) for each in bounds], [slice(*each) for each in offsets[bounds]]

        def own(array: np.ndarray, places: list[slice]) -> np.ndarray:
            return np.concatenate([array[each] for each in places])

        target = self.target._replace(
            offsets=np.cumsum(np.r_[0, own(np.diff(offsets), queries)]),
            values=own(self.target.values, rows),
            scales=own(self.target.scales, queries),
            root_weights=own(self.target.root_weights, rows),
        )
        judge = target._replace(
            scales=own(self.judge.scales, queries), discounts=self.judge.discounts, top=self.judge.top
        )
        matrices = [
            matrix[each.start - first : each.stop - first]
            for matrix, each, first in zip(self.matrices, rows, (0, self.n_all_rows), strict=False)
        ]
        rules = self.rules.copy()
        rules["query_shift"], rules["row_shift"] = queries[0].start, rows[0].start
        rules["valid_row_shift"] = rows[1].start - len(matrices[0])
        return replace(
            self,
            matrices=matrices,
            n_train_queries=int(queries[0].stop - queries[0].start),
            target=target,
            judge=judge,
            query_weights=own(self.query_weights, queries),
            rules=rules,
        )

    def metrics_of(self, grown: Grown) -> list[float]:
        """Return the validation metric after each tree."""
        return (grown.metric.sum(axis=1) * METRIC_UNIT / self.valid_weight).tolist()

    def trees_of(self, grown: Grown, categories: list[int]) -> list[np.ndarray]:
        """The trees' splits extend `categories`."""
        meanings, _, is_categorical = self.cuts
        left, splits = grown.nodes["left"], grown.splits
        nodes, is_split = np.zeros(left.shape, NODE), left > 0
        nodes["feature"], nodes["cover"] = (
            np.where(is_split, splits["feature"], LEAF),
            grown.nodes["sums"][..., 2],
        )
        nodes["left"], nodes["right"] = left, left + is_split
        nodes["value"], nodes["gain"] = np.where(is_split, 0, grown.nodes["value"]), splits["gain"] * is_split
        nodes["threshold"][is_split] = meanings[splits["feature"][is_split], splits["bin"][is_split]]
        nodes["flags"] = MISSING_RIGHT * (is_split & (splits["goes_left"][..., 0] == 0))
        for at in zip(*np.nonzero(is_split & is_categorical[nodes["feature"]]), strict=True):
            listed = meanings[splits["feature"][at], splits["goes_left"][at] > 0].astype(int).tolist()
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
