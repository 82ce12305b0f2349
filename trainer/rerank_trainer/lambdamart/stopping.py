"""Decides on validation queries how many trees to grow and to keep."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.gains import Gain
from rerank_trainer.datasets.groups import group_keys, groups_by_best_document
from rerank_trainer.datasets.splits import hold_out
from rerank_trainer.lambdamart.params import Params

MOST_TREES = 2000
# Until the learning rates add up to this, a peak is luck rather than the start of overfitting.
_WARM_UP = 5.0
# With fewer queries than this, a validation part would say too little.
_FEWEST_QUERIES, _VALIDATION_SHARE = 50, 0.2


def choose_validation(train: RankingDataset, gain: Gain, seed: int) -> np.ndarray | None:
    """Return which queries to hold out, or None if there are too few.

    Queries that share their best document stay together where they can. Apart, they would reward trees for
    learning that document by heart, and so call for too many.
    """
    varies = train.varies(gain(train.labels))
    groupings = [train]
    if train.doc_ids is not None and "groups" not in train.provenance:
        groupings.insert(0, replace(train, provenance={"groups": groups_by_best_document(train)}))
    for keys in map(group_keys, groupings):
        if len(np.unique(keys[varies])) >= _FEWEST_QUERIES:
            return np.isin(keys, keys[varies][hold_out(keys[varies], _VALIDATION_SHARE, seed + 1)])
    return None


def best_n_trees(history: Sequence[float], params: Params) -> int:
    """Return the count at which the metric's mean over the later half of the trees is highest.

    One tree's value is too noisy to choose by, on the few dozen queries that many teams can spare.

    >>> best_n_trees([0.5, 0.9, 0.5, 0.8, 0.8, 0.8, 0.1], Params(learning_rate=2))
    6
    """
    sums, counts = np.cumsum([0, *history]), np.arange(1, len(history) + 1)
    recent = (sums[counts] - sums[counts // 2]) / (counts - counts // 2)
    fewest = min(math.ceil(_WARM_UP / (params.learning_rate or 1)), len(history))
    return fewest + int(np.argmax(recent[fewest - 1 :].round(9)))


def rounds_left(n_trees: int, history: Sequence[float], params: Params) -> int:
    limit = params.n_estimators or MOST_TREES
    if history:
        limit = min(limit, best_n_trees(history, params) + (params.patience or 0))
    return limit - n_trees
