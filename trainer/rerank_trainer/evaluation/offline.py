"""Ranks a dataset's rows with models and with the first stage."""

from collections.abc import Mapping, Sequence

import numpy as np

from rerank_server.core.model import Model
from rerank_server.scoring.first_stage import FIRST_STAGE
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.gains import Gain, choose_gain
from rerank_trainer.datasets.matching import columns_for
from rerank_trainer.datasets.stored import by_row
from rerank_trainer.evaluation.conventions import OURS, Convention
from rerank_trainer.evaluation.metrics import Metric, RankedGains, per_query
from rerank_trainer.evaluation.ordering import order_by_score

DEFAULT_METRIC = Metric("ndcg", 10)


def gain_of(model: Model, labels: np.ndarray) -> Gain:
    """Return the gain that the model's training was told to use, or else the one that suits the labels."""
    rule = model.facts.get("params", {}).get("gain")
    return choose_gain(
        labels, {float(label): gain for label, gain in rule.items()} if isinstance(rule, dict) else rule
    )


def ranked_gains(
    dataset: RankingDataset,
    rows: np.ndarray,
    offsets: np.ndarray,
    doc_ids: np.ndarray | None,
    gain: Gain,
    convention: Convention,
) -> RankedGains:
    """Grade hits, given as rows of the dataset, or as -1 where it has none.

    Judged documents that have no row, because search cannot return them, still count in the ideal.
    """
    gains, judged_offsets = gain(dataset.labels), dataset.offsets
    is_judged = rows >= 0
    if dataset.provenance.get("only_positives"):  # its zeros were added for training; nobody judged them
        is_judged &= dataset.labels[rows] > 0
    hit_gains, labels = (np.where(is_judged, values[rows], np.nan) for values in (gains, dataset.labels))
    if unreachable := dataset.provenance.get("unreachable"):
        extra = [unreachable.get(query_id, []) for query_id in dataset.query_ids.tolist()]
        n_extra = np.array(list(map(len, extra)))
        gains = np.insert(gains, np.repeat(dataset.offsets[1:], n_extra), gain(np.concatenate(extra)))
        judged_offsets = judged_offsets + np.r_[0, np.cumsum(n_extra)]
    return RankedGains(hit_gains, offsets, gains, judged_offsets, convention, labels, doc_ids)


def rank_rows(
    dataset: RankingDataset, scores: np.ndarray, gain: Gain, convention: Convention = OURS
) -> RankedGains:
    ids = None if dataset.doc_ids is None else np.asarray(dataset.doc_ids)
    if convention.ties == "shuffled" and dataset.first_stage_scores is not None:
        # The server leaves tied candidates in the order in which they came.
        arrived = order_by_score(dataset.first_stage_scores, dataset.offsets)
        rows = arrived[order_by_score(scores[arrived], dataset.offsets, "file")]
    else:
        rows = order_by_score(scores, dataset.offsets, convention.ties, ids)
    doc_ids = None if ids is None else ids[rows]
    return ranked_gains(dataset, rows, dataset.offsets, doc_ids, gain, convention)


def score_rows(dataset: RankingDataset, model: Model) -> np.ndarray:
    features = columns_for(dataset, model)
    if model.attends:
        return model.score_lists(np.asarray(features), dataset.offsets)[:, 0]
    return by_row(features, model.score_heads)[:, 0]


def rank_offline(
    dataset: RankingDataset, scores: Mapping[str, np.ndarray], gain: Gain, convention: Convention = OURS
) -> dict[str, RankedGains]:
    """Return the ranking by each of the scores, after the first stage's if the dataset has that."""
    first = {} if dataset.first_stage_scores is None else {FIRST_STAGE: dataset.first_stage_scores}
    return {name: rank_rows(dataset, each, gain, convention) for name, each in {**first, **scores}.items()}


def mean_metrics(
    ranked: RankedGains, metrics: Sequence[Metric] = (DEFAULT_METRIC,)
) -> dict[str, float | None]:
    """None means that the convention leaves out every query."""
    values = {str(metric): per_query(metric, ranked) for metric in metrics}
    return {name: None if np.isnan(each).all() else float(np.nanmean(each)) for name, each in values.items()}
