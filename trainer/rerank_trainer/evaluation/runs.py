"""Measures a run that another system made, given as the dictionaries that TREC tools use."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, repeat

import numpy as np

from rerank_trainer.datasets.gains import choose_gain
from rerank_trainer.evaluation.conventions import find_convention
from rerank_trainer.evaluation.metrics import RankedGains, parse_metrics
from rerank_trainer.evaluation.offline import mean_metrics
from rerank_trainer.evaluation.ordering import order_by_score

ByQuery = Mapping[str, Mapping[str, float]]


def evaluate_run(
    judgments: ByQuery, run: ByQuery, metrics: Sequence[str] = ("ndcg@10",), *, convention: str = "ours"
) -> dict[str, float | None]:
    """Return each metric's mean over the judged queries. One that the run lacks has no hits.

    Args:
        judgments: Grades by query and document.
        run: Scores by query and document.

    >>> evaluate_run({"q": {"a": 1}}, {"q": {"a": 0.2, "b": 0.9}}, ["mrr", "judged@2"])
    {'mrr': 0.5, 'judged@2': 0.5}
    """
    rules, judged, hits = find_convention(convention), judgments.values(), [run.get(q, {}) for q in judgments]
    offsets, judged_offsets = (np.cumsum([0, *map(len, lists)]) for lists in (hits, judged))
    scores, grades = (_joined(each.values() for each in lists) for lists in (hits, judged))
    labels = _joined(map(known.get, found, repeat(np.nan)) for known, found in zip(judged, hits, strict=True))
    doc_ids = np.fromiter(chain.from_iterable(hits), object, len(scores)) if rules.ties == "id" else None
    gain, gains = (
        choose_gain(grades, rules.gain),
        labels[order_by_score(scores, offsets, rules.ties, doc_ids)],
    )
    is_judged = ~np.isnan(gains)
    gains[is_judged] = gain(gains[is_judged])
    ranked = RankedGains(gains, offsets, gain(grades), judged_offsets, rules)
    return mean_metrics(ranked, parse_metrics([metrics] if isinstance(metrics, str) else metrics))


def _joined(lists: Iterable[Iterable[float]]) -> np.ndarray:
    return np.fromiter(chain.from_iterable(lists), np.float64)
