"""Scores a dataset's texts with an exported model, as a server would."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from rerank_server.core.cpus import usable_cpus
from rerank_server.core.documents import build_request
from rerank_server.core.text.matcher import MAX_TEXTS, Matcher, open_matcher
from rerank_server.core.text.settings import PLAIN_TEXT, TextSettings
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.text.candidates import Candidates


def plain_matcher(settings: TextSettings, base: Path) -> Matcher:
    """Open a model for texts that are joined already."""
    plain = {**PLAIN_TEXT.model_dump(), "vector_field": None, "vectors": None}
    return open_matcher(settings.model_copy(update=plain), base)


def served_scores(
    matcher: Matcher,
    dataset: RankingDataset,
    texts: Mapping[str, str],
    *,
    top: int = MAX_TEXTS,
    n_jobs: int | None = None,
    progress: Callable[[int], None] = lambda n_queries: None,
) -> np.ndarray:
    """Return a score per row; NaN where it has no text, or lies beyond the first stage's `top`."""
    candidates, scores = Candidates(dataset, texts), np.full(dataset.n_rows, np.nan)

    def score(query: int) -> None:
        rows = candidates.rows[query][:top]
        request = build_request(candidates.queries[query], [{"text": candidates.texts[row]} for row in rows])
        scores[rows] = matcher.match(request).scores
        progress(1)

    pool = ThreadPoolExecutor(n_jobs or usable_cpus())
    try:
        list(pool.map(score, range(dataset.n_queries)))
    finally:
        pool.shutdown(cancel_futures=True)
    return scores
