"""Compares rankers on the same queries."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.gains import Gain
from rerank_trainer.datasets.groups import group_keys
from rerank_trainer.evaluation.metrics import Metric, RankedGains, per_query
from rerank_trainer.evaluation.query_types import query_types
from rerank_trainer.evaluation.statistics import ALPHA, LEAST_CHANGE, Estimate, estimate, holm, paired_p_value

N_QUERIES_LISTED = 10


@dataclass(frozen=True)
class Change(Estimate):
    """A ranker's metric less the baseline's, query by query."""

    p_value: float
    n_helped: int
    n_hurt: int

    @property
    def verdict(self) -> str:
        return "unclear" if self.p_value >= ALPHA else "better" if self.mean > 0 else "worse"


@dataclass(frozen=True)
class Summary:
    """The results on some queries, by ranker and then by metric. The baseline has no `changes`."""

    n_queries: int
    means: dict[str, dict[str, Estimate]]
    changes: dict[str, dict[str, Change]]

    def to_json(self) -> dict[str, Any]:
        def each(table: Mapping[str, Mapping[str, Any]], convert: Any) -> dict[str, Any]:
            return {name: {key: convert(cell) for key, cell in row.items()} for name, row in table.items()}

        return {
            "n_measured": self.n_queries,
            "rankers": each(self.means, lambda cell: cell.mean),
            "intervals": each(self.means, lambda cell: [cell.low, cell.high]),
            "changes": each(self.changes, lambda cell: {**asdict(cell), "verdict": cell.verdict}),
        }


class Comparison:
    """The first ranker is the baseline. The first metric decides the breakdown and the lists of queries.

    Attributes:
        values: Each query's figure, by ranker and metric; NaN where the convention leaves the query out.
    """

    def __init__(
        self,
        dataset: RankingDataset,
        rankings: Mapping[str, RankedGains],
        metrics: Sequence[Metric],
        gain: Gain,
    ) -> None:
        self.dataset, self.rankings, self.metric = dataset, rankings, str(metrics[0])
        self.baseline, *self.challengers = rankings
        self.convention = rankings[self.baseline].convention.describe(gain)
        if any(np.isnan(ranked.gains).any() for ranked in rankings.values()):
            metrics = list(dict.fromkeys([*metrics, Metric("judged", metrics[0].k)]))
            self.convention += (
                " Unjudged hits keep their rank and earn nothing; `judged` is the share of the rest."
            )
        self.values = {
            name: {str(metric): per_query(metric, ranked) for metric in metrics}
            for name, ranked in rankings.items()
        }
        self._groups, self.measured = group_keys(dataset), ~np.isnan(self.values[self.baseline][self.metric])
        if not self.measured.any():
            raise RerankError("No query to measure has a relevant document. Check the grades and the split.")
        (self.overall,) = self._summarise([self.measured], list(map(str, metrics)))
        types = query_types(dataset, np.diff(rankings[self.baseline].ideal[1]))
        types = {
            name: chosen & self.measured for name, chosen in types.items() if chosen[self.measured].any()
        }
        self.by_type = dict(zip(types, self._summarise(list(types.values()), [self.metric]), strict=True))

    def changes(self, ranker: str, metric: str | None = None) -> np.ndarray:
        return self.values[ranker][metric or self.metric] - self.values[self.baseline][metric or self.metric]

    def most_changed(self, ranker: str) -> dict[str, list[int]]:
        """Return the positions of the queries most "helped" and most "hurt"."""
        changes = self.changes(ranker)
        return {
            way: [
                at for at in np.argsort(-gains, kind="stable")[:N_QUERIES_LISTED] if gains[at] > LEAST_CHANGE
            ]
            for way, gains in (("helped", changes), ("hurt", -changes))
        }

    def query_name(self, at: int) -> str:
        return str(
            (self.dataset.queries is not None and self.dataset.queries[at]) or self.dataset.query_ids[at]
        )

    def to_json(self) -> dict[str, Any]:
        def query(at: int, ranker: str) -> dict[str, Any]:
            before, after = (self.values[name][self.metric][at] for name in (self.baseline, ranker))
            query_id = str(self.dataset.query_ids[at])
            return {"query_id": query_id, "query": self.query_name(at), "before": before, "after": after}

        return {
            "n_queries": self.dataset.n_queries,
            "convention": self.convention,
            "baseline": self.baseline,
            **self.overall.to_json(),
            "by_type": {name: summary.to_json() for name, summary in self.by_type.items()},
            "queries": {
                name: {
                    way: [query(at, name) for at in found] for way, found in self.most_changed(name).items()
                }
                for name in self.challengers
            },
        }

    def _summarise(self, subsets: Sequence[np.ndarray], metrics: Sequence[str]) -> list[Summary]:
        """The tests of one call make one table, so their p-values are adjusted together."""
        summaries = [
            Summary(
                int(chosen.sum()),
                {
                    name: {metric: estimate(row[metric][chosen], self._groups[chosen]) for metric in metrics}
                    for name, row in self.values.items()
                },
                {
                    name: {metric: self._change(name, metric, chosen) for metric in metrics}
                    for name in self.challengers
                },
            )
            for chosen in subsets
        ]
        tests = [(row, metric) for summary in summaries for row in summary.changes.values() for metric in row]
        for (row, metric), p_value in zip(tests, holm([row[key].p_value for row, key in tests]), strict=True):
            row[metric] = replace(row[metric], p_value=p_value)
        return summaries

    def _change(self, ranker: str, metric: str, chosen: np.ndarray) -> Change:
        changes, groups = self.changes(ranker, metric)[chosen], self._groups[chosen]
        return Change(
            **asdict(estimate(changes, groups, lowest=-1)),
            p_value=paired_p_value(changes, groups),
            n_helped=int((changes > LEAST_CHANGE).sum()),
            n_hurt=int((changes < -LEAST_CHANGE).sum()),
        )
