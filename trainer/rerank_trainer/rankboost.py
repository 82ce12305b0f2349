"""RankBoost (Freund et al., 2003): a forest of stumps, each chosen to order the pairs that are still wrong.

A pair's weight is a product of one term per row, so a round takes linear time and lists no pairs.
"""

from typing import ClassVar

import numpy as np
from pydantic import Field

from rerank_server.core.errors import RerankError
from rerank_server.core.jit import kernel
from rerank_server.core.trees.forest import CATEGORICAL, LEAF, MISSING_RIGHT, NODE, Forest
from rerank_server.core.trees.model import TreeModel
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.fitting import Fit, RunOptions, nothing_to_learn
from rerank_trainer.lambdamart.binning import bin_features, choose_cuts
from rerank_trainer.settings import LearnerParams
from rerank_trainer.tradeoffs.settings import RELEVANCE


class RankBoostParams(LearnerParams):
    method: ClassVar = "rankboost"
    title: ClassVar = "RankBoost"
    unit: ClassVar = "trees"
    steps: ClassVar = {"learning_rate": (0.05, 0.1, 0.2, 0.5, 1), "max_bins": (8, 16, 32, 64, 255)}

    n_estimators: int = Field(300, ge=1, le=100_000)
    learning_rate: float | None = Field(None, gt=0, le=1)
    max_bins: int | None = Field(None, ge=3, le=255)

    def resolved(self, n_rows: int, n_queries: int) -> "RankBoostParams":
        return self._with_defaults({"learning_rate": 1.0, "max_bins": 255})


def train_rankboost(
    train: RankingDataset,
    valid: RankingDataset | None,
    params: RankBoostParams,
    options: RunOptions | None = None,
) -> TreeModel:
    """Keep the number of stumps at which `valid` is best, or else all."""
    params, fit = params.resolved(train.n_rows, train.n_queries), Fit.of(train, valid, params, options)
    if fit.options.init_model:
        raise RerankError("RankBoost cannot go on from another model. Train it from the start.")
    train, gains, judge = fit.train, fit.gains()[0], fit.judge(RELEVANCE, params.stopping_metric)
    if not train.varies(gains).any():
        raise nothing_to_learn()
    is_categorical = np.isin(train.feature_names, train.categorical)
    columns, meanings = _binned(fit, is_categorical, params.max_bins or 255)
    order = np.lexsort((gains, np.repeat(np.arange(train.n_queries), train.sizes)))
    root_weights = np.ones(train.n_rows) if train.weights is None else np.sqrt(train.weights)
    scores, stumps, categories, history = np.zeros(columns.shape[1]), [], list[int](), []
    for _ in range(params.n_estimators):
        potentials = _potentials(scores, gains, root_weights, order, train.offsets)
        feature, goes_right, edge = _best_stump(_histograms(columns, potentials), is_categorical)
        if abs(edge) < 1e-9:
            break
        value = (params.learning_rate or 1) * np.arctanh(np.clip(edge, -0.999, 0.999))
        scores += (value * goes_right)[columns[feature]]
        stumps.append(
            _stump(
                feature, goes_right, value, meanings[feature], categories if is_categorical[feature] else None
            )
        )
        stumps[-1]["gain"][0], stumps[-1]["cover"] = (
            edge**2,
            _covers(goes_right[columns[feature, : train.n_rows]]),
        )
        history += [judge(scores[train.n_rows :])] if judge else []
        fit.options.progress(1)
    if not stumps:
        raise RerankError(
            "No threshold separates good from bad documents. Add features that vary within a query."
        )
    n_kept = params.best_round(history) if history else len(stumps)
    forest = Forest.from_trees(stumps[:n_kept], n_features=len(is_categorical), categories=categories)
    return TreeModel(forest, fit.features, fit.facts(params, history, n_kept))


def _binned(fit: Fit, is_categorical: np.ndarray, max_bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8[feature, row] for all parts, and what each bin means."""
    matrices, no_signs = [part.features for part in fit.parts], np.zeros(len(is_categorical))
    cuts = choose_cuts(fit.to_sample, is_categorical, max_bins=max_bins, n_threads=1)
    bins, blocks = bin_features(matrices, cuts, no_signs, n_threads=1)
    columns = np.zeros((len(is_categorical), n_rows := sum(map(len, matrices))), np.uint8)
    for block in blocks:
        width = block["width"]
        columns[block["feature"][:width]] = bins[block["start"] :][: n_rows * width].reshape(n_rows, width).T
    return columns, cuts.meanings


def _best_stump(sums: np.ndarray, is_categorical: np.ndarray) -> tuple[int, np.ndarray, float]:
    """Return the feature, which of its bins give 1, and the weight of pairs put right less that put wrong."""
    above = sums[:, ::-1].cumsum(axis=1)[:, ::-1] - sums
    edges = np.stack([above, above + sums[:, :1]], axis=2)  # missing values give 0, or 1
    edges[is_categorical] = -sums[is_categorical, :, None]  # all but one category give 1
    edges[:, 0] = 0
    feature, last, missing = np.unravel_index(np.abs(edges).argmax(), edges.shape)
    goes_right = np.arange(256) != last if is_categorical[feature] else np.arange(256) > last
    goes_right[0] |= bool(missing)
    return int(feature), goes_right, float(edges[feature, last, missing])


def _stump(
    feature: int, goes_right: np.ndarray, value: float, meanings: np.ndarray, categories: list[int] | None
) -> np.ndarray:
    nodes, last_left = np.zeros(3, NODE), meanings[np.flatnonzero(~goes_right)[-1]]
    nodes["feature"], nodes["value"][2], root = [feature, LEAF, LEAF], value, nodes[0]
    root["left"], root["right"], root["flags"] = 1, 2, MISSING_RIGHT * goes_right[0]
    if categories is None:
        root["threshold"] = last_left
    else:
        root["flags"], root["first_category"], root["n_categories"] = (
            MISSING_RIGHT | CATEGORICAL,
            len(categories),
            1,
        )
        categories.append(int(last_left))
    return nodes


def _covers(goes_right: np.ndarray) -> list[int]:
    return [len(goes_right), int((~goes_right).sum()), int(goes_right.sum())]


@kernel
def _potentials(
    scores: np.ndarray, gains: np.ndarray, root_weights: np.ndarray, order: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Return the weight of the pairs that each row should win, less those it should lose. All pairs weigh 1.

    `order` lists each query's rows by rising gain.
    """
    potentials, all_pairs = np.zeros(len(gains)), 1e-300
    for query in range(len(offsets) - 1):
        rows = order[offsets[query] : offsets[query + 1]]
        for sign in (1, -1):
            passed, level, previous = 0.0, 0.0, np.nan
            for row in rows[::sign]:
                if gains[row] != previous:
                    passed, level, previous = passed + level, 0.0, gains[row]
                odds = np.exp(min(max(sign * (scores[row] - scores[rows[0]]), -300.0), 300.0))
                potentials[row] += sign * passed * root_weights[row] / odds
                all_pairs += passed * root_weights[row] / odds / 2
                level += root_weights[row] * odds
    return potentials / all_pairs


@kernel
def _histograms(columns: np.ndarray, potentials: np.ndarray) -> np.ndarray:
    sums = np.zeros((len(columns), 256))
    for feature in range(len(columns)):
        for row in range(len(potentials)):
            sums[feature, columns[feature, row]] += potentials[row]
    return sums
