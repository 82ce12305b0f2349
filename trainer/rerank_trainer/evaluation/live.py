"""Ranks a dataset's queries by real searches, with and without the pipeline."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rerank_server.config import Config
from rerank_server.core import clock
from rerank_server.core.errors import RerankError
from rerank_server.core.model import Model
from rerank_server.core.request import FieldKind
from rerank_server.scoring.first_stage import FIRST_STAGE
from rerank_server.scoring.scorer import Scorer
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.documents import log_requests
from rerank_trainer.cluster.pipeline import logging_pipeline
from rerank_trainer.cluster.searches import JudgedQuery, first_stage_search
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.gains import Gain
from rerank_trainer.evaluation.conventions import OURS, Convention
from rerank_trainer.evaluation.metrics import RankedGains
from rerank_trainer.evaluation.offline import ranked_gains

_BATCH, _BATCH_MS, _RETRIES = 50, 400_000, 2
_KEPT = ("hits.hits._id", "ext")


def rank_live(
    cluster: Cluster,
    config: Config,
    dataset: RankingDataset,
    ranker: str,
    gain: Gain,
    convention: Convention = OURS,
    *,
    model: Model | Scorer | None = None,
    judged_only: bool = True,
    progress: Callable[[int], None] = lambda n_queries: None,
) -> RankedGains:
    """Search among each query's judged documents, or else for the pipeline's window of the whole index.

    Args:
        ranker: The name of a model that is being served, or "first_stage" for no pipeline.
        model: What the server must hold under that name.
    """
    queries, rows, doc_ids, offsets = _queries_of(dataset), [], [], [0]
    # A batch must end within the client's patience, even if each search takes its whole deadline.
    size = int(np.clip(_BATCH_MS // config.pipeline.timeout_ms, 1, _BATCH))
    for first in range(0, len(queries), size):
        batch = queries[first : first + size]
        for at, reply in enumerate(_search(cluster, config, batch, ranker, judged_only), first):
            if model and reply.get("hits"):
                check_version(_outcome(reply), model)
            row_of = {doc_id: row for row, doc_id in enumerate(queries[at].grades, dataset.offsets[at])}
            # Indexes behind one alias may repeat an id, which must not earn its gain twice.
            for hit in reply.get("hits", {}).get("hits", ()):
                rows.append(row_of.pop(hit["_id"], -1))
                doc_ids.append(hit["_id"])
            offsets.append(len(rows))
        progress(len(batch))
    return ranked_gains(
        dataset, np.array(rows, np.int64), np.array(offsets), np.array(doc_ids, object), gain, convention
    )


def score_in_process(
    cluster: Cluster,
    config: Config,
    dataset: RankingDataset,
    scorer: Scorer,
    fields: Sequence[tuple[str, FieldKind]],
    progress: Callable[[int], None] = lambda n_queries: None,
) -> np.ndarray:
    """Return a score per row, from a scorer that needs more than the dataset's features.

    It gets the requests that the plugin would send, with `fields`, and no server is needed.
    """
    queries, scores = _queries_of(dataset), np.full(dataset.n_rows, -np.inf)
    pipeline = logging_pipeline(config.feature_set, int(dataset.sizes.max()), fields)
    for first in range(0, len(queries), _BATCH):
        batch = queries[first : first + _BATCH]
        searches = [
            first_stage_search(config, each, among=list(each.grades), pipeline=pipeline) for each in batch
        ]
        for at, request in enumerate(log_requests(cluster, searches), first):
            row_of = {doc_id: row for row, doc_id in enumerate(queries[at].grades, dataset.offsets[at])}
            scores[[row_of[doc_id] for doc_id in request.ids]] = scorer.score(request).values
            progress(1)
    return scores


def check_reranked(reply: dict[str, Any], query: str) -> None:
    """A fallback would pass the first stage's order off as the model's."""
    if not (outcome := _outcome(reply)).get("reranked"):
        raise RerankError(
            f'The search for "{query}" was not reranked '
            f"({outcome.get('reason', 'the pipeline did not run')}). "
            "Check that `rerank serve` runs, and run `rerank deploy`."
        )


def check_version(outcome: dict[str, Any], model: Model | Scorer) -> None:
    if outcome["model_version"] != model.version:
        raise RerankError(f'The server holds another version of "{outcome["model"]}". Run `rerank deploy`.')


def _outcome(reply: dict[str, Any]) -> dict[str, Any]:
    return reply.get("ext", {}).get("grpc_rerank", {})


def _search(
    cluster: Cluster, config: Config, queries: list[JudgedQuery], ranker: str, judged_only: bool
) -> list[dict[str, Any]]:
    pipeline = None if ranker == FIRST_STAGE else config.pipeline_name
    searches = [
        first_stage_search(
            config, query, among=list(query.grades) if judged_only else None, pipeline=pipeline
        )
        for query in queries
    ]
    if pipeline is None:
        return cluster.search_each(searches, keep=_KEPT)
    for search in searches:
        search["ext"]["grpc_rerank"]["model"] = ranker
    replies = cluster.search_each(searches, keep=_KEPT)
    for at, query in enumerate(queries):
        if not replies[at].get("hits"):
            continue
        # One missed deadline in a burst should not cost the whole run.
        for _ in range(_RETRIES):
            outcome = _outcome(replies[at])
            if not outcome.get("reranked") or "deadline" in str(outcome.get("notes")):
                (replies[at],) = cluster.search_each([searches[at]], keep=_KEPT)
        check_reranked(replies[at], query.text)
        if (answered := _outcome(replies[at]).get("model")) != ranker:
            raise RerankError(
                f'The search for "{query.text}" asked for the model "{ranker}", but "{answered}" answered. '
                f"Restart `rerank serve` with {config.path}."
            )
    return replies


def _queries_of(dataset: RankingDataset) -> list[JudgedQuery]:
    if dataset.queries is None or dataset.doc_ids is None or not all(dataset.queries):
        raise RerankError("Live searches need every query's text and the documents' ids. Use --judgments.")
    times, contexts = (dataset.provenance.get(key, {}) for key in ("times_ms", "contexts"))
    now_ms, queries = dataset.provenance.get("logged_at_ms", clock.now_ms()), []
    for at, (query_id, text) in enumerate(zip(dataset.query_ids.tolist(), dataset.queries, strict=True)):
        rows = slice(*dataset.offsets[at : at + 2])
        grades = dict(zip(dataset.doc_ids[rows].tolist(), dataset.labels[rows].tolist(), strict=True))
        if len(grades) < rows.stop - rows.start:
            raise RerankError(f'The data has one document twice for "{text}". Keep one of its rows.')
        queries.append(
            JudgedQuery(query_id, text, grades, times.get(query_id, now_ms), contexts.get(query_id, {}))
        )
    return queries
