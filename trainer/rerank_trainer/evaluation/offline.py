"""Ranks a dataset's rows with models and with the first stage."""

from collections.abc import Mapping, Sequence

import numpy as np

from rerank_server.config import FIRST_STAGE
from rerank_server.core.model import Model
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.gains import Gain, choose_gain
from rerank_trainer.datasets.matching import columns_for
from rerank_trainer.evaluation.metrics import Metric, RankedGains, order_by_score, per_query

DEFAULT_METRIC = Metric("ndcg", 10)


def gain_of(model: Model, labels: np.ndarray) -> Gain:
    """Return the gain that the model's training was told to use, or else the one that suits the labels."""
    rule = model.facts.get("params", {}).get("gain")
    return choose_gain(
        labels, {float(label): gain for label, gain in rule.items()} if isinstance(rule, dict) else rule
    )


def rank_rows(dataset: RankingDataset, scores: np.ndarray, gain: Gain) -> RankedGains:
    """Judged documents that have no row, because search cannot return them, still count in the ideal."""
    gains, judged, sizes = gain(dataset.labels), dataset.labels, dataset.sizes
    if unreachable := dataset.provenance.get("unreachable"):
        extra = [unreachable.get(query_id, []) for query_id in dataset.query_ids.tolist()]
        n_extra = np.array(list(map(len, extra)))
        judged = np.insert(judged, np.repeat(dataset.offsets[1:], n_extra), np.concatenate(extra))
        sizes = sizes + n_extra
    return RankedGains(
        gains[order_by_score(scores, dataset.offsets)],
        dataset.offsets,
        gain(judged),
        np.r_[0, np.cumsum(sizes)],
    )


def rank_offline(dataset: RankingDataset, models: Mapping[str, Model], gain: Gain) -> dict[str, RankedGains]:
    """Return each model's ranking, after the first stage's if the dataset has its scores."""
    scores = {} if dataset.first_stage_scores is None else {FIRST_STAGE: dataset.first_stage_scores}
    scores |= {name: model.score(columns_for(dataset, model.features)) for name, model in models.items()}
    return {name: rank_rows(dataset, each, gain) for name, each in scores.items()}


def mean_metrics(
    ranked: RankedGains, metrics: Sequence[Metric] = (DEFAULT_METRIC,)
) -> dict[str, float | None]:
    """Leave out the queries with nothing relevant. None means that there are no others."""
    values = {str(metric): per_query(metric, ranked) for metric in metrics}
    return {name: None if np.isnan(each).all() else float(np.nanmean(each)) for name, each in values.items()}


def convention(gain: Gain) -> str:
    return f"Gain: {gain.description}. Ties are shuffled, and queries with nothing relevant are left out."
