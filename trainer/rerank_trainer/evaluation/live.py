"""Ranks judged documents by real searches, with and without the pipeline."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rerank_server.config import Config
from rerank_server.core.errors import RerankError
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.searches import JudgedQuery, first_stage_search
from rerank_trainer.datasets.gains import Gain
from rerank_trainer.evaluation.metrics import RankedGains

_BATCH = 50


def rank_live(
    cluster: Cluster,
    config: Config,
    queries: Sequence[JudgedQuery],
    gain: Gain,
    *,
    reranked: bool,
    progress: Callable[[int], None],
) -> RankedGains:
    """Search for each query among its judged documents."""
    grades: list[list[float]] = []
    for first in range(0, len(queries), _BATCH):
        batch = queries[first : first + _BATCH]
        searches = [
            first_stage_search(
                config, query, among=list(query.grades), pipeline=config.pipeline_name if reranked else None
            )
            for query in batch
        ]
        for query, reply in zip(
            batch, cluster.search_each(searches, keep=("hits.hits._id", "ext")), strict=True
        ):
            if reranked:
                check_reranked(reply, query.text)
            grades.append([query.grades[hit["_id"]] for hit in reply.get("hits", {}).get("hits", ())])
        progress(len(batch))
    judged = [list(query.grades.values()) for query in queries]
    (gains, offsets), (judged_gains, judged_offsets) = (
        (gain(np.concatenate(lists)), np.cumsum([0, *map(len, lists)])) for lists in (grades, judged)
    )
    return RankedGains(gains, offsets, judged_gains, judged_offsets)


def check_reranked(reply: dict[str, Any], query: str) -> None:
    """A fallback would pass the first stage's order off as the model's."""
    if not (outcome := reply.get("ext", {}).get("grpc_rerank", {})).get("reranked"):
        raise RerankError(
            f'The search for "{query}" was not reranked '
            f"({outcome.get('reason', 'the pipeline did not run')}). "
            "Check that `rerank serve` runs, and run `rerank deploy`."
        )
