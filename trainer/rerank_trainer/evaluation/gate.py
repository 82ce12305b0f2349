"""The bars that `--fail-below` sets."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rerank_server.core.errors import RerankError
from rerank_server.scoring.first_stage import FIRST_STAGE
from rerank_trainer.evaluation.metrics import Metric


@dataclass(frozen=True)
class Bar:
    """The least mean that every model must reach. None stands for the first stage's."""

    metric: Metric
    least: float | None

    @classmethod
    def parse(cls, text: str, default_metric: Metric) -> "Bar":
        name, _, bar = text.rpartition("=")
        metric = Metric.parse(name) if name else default_metric
        try:
            least = None if bar.strip() == FIRST_STAGE else float(bar)
        except ValueError:
            least = -1
        if least is not None and not 0 <= least <= 1:
            raise RerankError(
                f'--fail-below is "{text}"; expected a number from 0 to 1 or {FIRST_STAGE}, '
                "with or without a metric, as in ndcg@10=0.8."
            )
        return cls(metric, least)

    def failures(self, means: Mapping[str, Mapping[str, float]]) -> Iterator[str]:
        if self.least is None and FIRST_STAGE not in means:
            raise RerankError("The data has no first-stage scores. Give --fail-below a number.")
        metric = str(self.metric)
        least = means[FIRST_STAGE][metric] if self.least is None else self.least
        for name, row in means.items():
            if name != FIRST_STAGE and row[metric] < least:
                yield f"{name} has {metric} {row[metric]:.4f}, which is below {least:.4f}."
