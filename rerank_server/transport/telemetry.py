"""Counts what one worker does, and writes all workers' counts for Prometheus."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rerank_server.transport.failures import INTERNAL, Failure

STAGES = ("decode", "rank", "encode")
BOUNDS = np.array([digit * 10.0**power for power in range(-5, 1) for digit in (1, 2.5, 5)]).round(6)
_BATCH, _SECONDS_BETWEEN_LINES, _MOST_REASONS = 64, 1.0, 32
_log = logging.getLogger(__name__)


class Counts(NamedTuple):
    """`buckets` is [stage, bound + 1]. The others are keyed by their labels' values."""

    answered: dict[tuple[str, ...], int]
    failed: dict[tuple[str, ...], int]
    fallbacks: dict[tuple[str, ...], int]
    buckets: np.ndarray
    seconds: np.ndarray
    versions: dict[tuple[str, ...], int]
    unusually_missing: dict[tuple[str, ...], int]
    unsent_seconds: dict[tuple[str, ...], float]


class Telemetry:
    """A request only appends to a queue, which is added up in batches. Library counters cost a lock each."""

    def __init__(self) -> None:
        self._recent: deque[tuple[tuple[str, ...], tuple[float, ...]]] = deque()
        self._answered: Counter[tuple[str, ...]] = Counter()
        self._failed: Counter[tuple[str, ...]] = Counter()
        self._fallbacks: Counter[tuple[str, ...]] = Counter()
        self._buckets, self._seconds = np.zeros((len(STAGES), len(BOUNDS) + 1), int), np.zeros(len(STAGES))
        self._logged_at: dict[str, float] = {}
        self._lock = threading.Lock()

    def answered(self, labels: tuple[str, ...], moments: tuple[float, ...]) -> None:
        """`labels` are the transport, arm and model. `moments` are the edges of the stages."""
        self._recent.append((labels, moments))
        if len(self._recent) > _BATCH:
            self._add_up()

    def failed(self, transport: str, failure: Failure, error: Exception, query_id: str) -> None:
        """Count every failure, and log one a second of each kind."""
        with self._lock:
            self._failed[transport, failure.reason] += 1
            if (now := time.monotonic()) < self._logged_at.get(
                failure.reason, -np.inf
            ) + _SECONDS_BETWEEN_LINES:
                return
            self._logged_at[failure.reason] = now
        facts = {"facts": {"query_id": query_id[:100], "reason": failure.reason, "transport": transport}}
        if failure is INTERNAL:
            _log.error("A request failed", exc_info=error, extra=facts)
        else:
            _log.warning("%s", failure.message, extra=facts)

    def fell_back(self, reasons: Iterable[str]) -> None:
        """Count the searches for which a node kept the engine's order."""
        with self._lock:
            for reason in reasons:
                has_room = (reason,) in self._fallbacks or len(self._fallbacks) < _MOST_REASONS
                self._fallbacks[(reason if has_room else "other",)] += 1

    def counts(
        self,
        versions: Mapping[str, str],
        unusually_missing: dict[tuple[str, ...], int],
        unsent_seconds: float,
    ) -> Counts:
        self._add_up()
        with self._lock:
            return Counts(
                dict(self._answered), dict(self._failed), dict(self._fallbacks),
                self._buckets.copy(), self._seconds.copy(),
                dict.fromkeys(versions.items(), 1), unusually_missing, {(): unsent_seconds},
            )  # fmt: skip

    def _add_up(self) -> None:
        with self._lock:
            if batch := [self._recent.popleft() for _ in range(len(self._recent))]:
                labels, moments = zip(*batch, strict=True)
                self._answered.update(labels)
                seconds = np.diff(moments).T
                self._seconds += seconds.sum(axis=1)
                for buckets, taken in zip(self._buckets, seconds, strict=True):
                    buckets += np.bincount(BOUNDS.searchsorted(taken), minlength=len(buckets))


class Exposition:
    """A Prometheus collector. Each series names its worker, so that a restart reads as a counter's reset."""

    def __init__(self, by_worker: Mapping[int, Counts]) -> None:
        self._by_worker = by_worker

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

        for part, kind, name, labels, meaning in (
            ("answered", CounterMetricFamily, "requests", ("transport", "arm", "model"), "Lists reranked"),
            ("failed", CounterMetricFamily, "failures", ("transport", "reason"), "Requests not answered"),
            ("fallbacks", CounterMetricFamily, "fallbacks", ("reason",), "Fallbacks that nodes reported"),
            ("versions", GaugeMetricFamily, "model_info", ("model", "version"), "Models being served"),
            ("unsent_seconds", GaugeMetricFamily, "unsent_seconds", (), "Age of the spool's oldest record"),
            (
                "unusually_missing", CounterMetricFamily, "unusually_missing_values", ("model", "feature"),
                "Values of a feature that is missing far more often than in training",
            ),
        ):  # fmt: skip
            family = kind(f"rerank_{name}", meaning, labels=("worker", *labels))
            for worker, counts in self._by_worker.items():
                for values, count in getattr(counts, part).items():
                    family.add_metric((str(worker), *values), count)
            yield family
        stages = HistogramMetricFamily("rerank_stage_seconds", "Time by stage", labels=("worker", "stage"))
        for worker, counts in self._by_worker.items():
            for stage, buckets, seconds in zip(STAGES, counts.buckets, counts.seconds, strict=True):
                edges = [*map(str, BOUNDS), "+Inf"]
                stages.add_metric(
                    (str(worker), stage), list(zip(edges, buckets.cumsum(), strict=True)), seconds
                )
        yield stages
