"""Simulated users who click on judged documents, logged as UBI queries and events."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from benchmarks.click_loading import run_from_clicks
from rerank_trainer.datasets.dataset import RankingDataset

N_USERS, N_PERIODS = 50_000, 4


@dataclass(frozen=True)
class Setting:
    """How the simulated site ranks, and how its users behave.

    Attributes:
        drift: In each of four periods the first stage's scores move by this many of the query's standard
            deviations, as after a change to the index. Within a period, a query's order never varies.
        exponent: Position k is examined with probability 1 / k ** exponent.
        attraction: The mean chance of a click on an examined document: irrelevant, then relevant. Each
            document's own chance is drawn around it.
        stopping: The chance of leaving after a click, which the position-based model does not describe.
        searches_per_query: The mean of a log-normal number, whose median is about a third of it.
    """

    drift: float = 0.3
    exponent: float = 1.0
    attraction: tuple[float, float] = (0.05, 0.5)
    stopping: float = 0.0
    searches_per_query: float = 50


def write_log(dataset: RankingDataset, setting: Setting, path: Path, seed: int) -> None:
    """Show each query's judged documents in first-stage order. The query's id stands for its text."""
    assert dataset.first_stage_scores is not None and dataset.doc_ids is not None
    random = np.random.default_rng(seed)
    mean = np.array(setting.attraction)[(dataset.labels > 0).astype(int)]
    attraction = random.beta(10 * mean, 10 * (1 - mean))
    traffic = setting.searches_per_query * random.lognormal(-(1.5**2) / 2, 1.5, dataset.n_queries)
    with path.open("w") as log:
        for query, text in enumerate(dataset.query_ids.tolist()):
            rows = np.arange(*dataset.offsets[query : query + 2])
            scores = dataset.first_stage_scores[rows] + 1e-6 * random.random(len(rows))
            examination = np.arange(1, len(rows) + 1) ** -setting.exponent
            for period in range(N_PERIODS):
                shown = rows[
                    np.argsort(-scores + setting.drift * scores.std() * random.normal(size=len(rows)))
                ]
                ids = dataset.doc_ids[shown].tolist()
                shape = (random.poisson(traffic[query] / N_PERIODS), len(rows))
                clicked = random.random(shape) < examination * attraction[shown]
                leaves = clicked & (random.random(shape) < setting.stopping)
                clicked &= leaves.cumsum(axis=1) == leaves
                for n, clicks in enumerate(clicked):
                    search = {
                        "query_id": f"{query}-{period}-{n}",
                        "client_id": f"u{random.integers(N_USERS)}",
                    }
                    print(json.dumps({**search, "user_query": text, "query_response_hit_ids": ids}), file=log)
                    for at in np.flatnonzero(clicks).tolist():
                        attributes = {"object": {"object_id": ids[at]}, "position": {"ordinal": at + 1}}
                        print(
                            json.dumps({"action_name": "click", **search, "event_attributes": attributes}),
                            file=log,
                        )


def from_clicks(log: Path) -> tuple[pl.DataFrame, dict[str, Any]]:
    """Run the command on a log, and return its judgments and the bias that it reports."""
    out = log.with_suffix(".parquet")
    bias = run_from_clicks(log, out)["bias"]
    return pl.read_parquet(out), bias
