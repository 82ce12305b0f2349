"""Logs features for judgments, and accounts for each one.

The plugin returns the very request that it would send to the server, and the server's own code turns that
into a matrix. So a logged vector is the served one.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl

from rerank_server.config import Config
from rerank_server.core.errors import RerankError
from rerank_server.core.features.definitions import FirstStageFeature
from rerank_server.core.features.feature_set import FeatureSet, Window
from rerank_trainer.cluster.checks import check_cluster
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.documents import log_requests
from rerank_trainer.cluster.pipeline import logging_pipeline
from rerank_trainer.cluster.resuming import KeptBatches
from rerank_trainer.cluster.searches import JudgedQuery, first_stage_search, judged_queries
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.parquet import further_labels_of
from rerank_trainer.datasets.stored import Rows
from rerank_trainer.judgments import Dropped, Judgments
from rerank_trainer.text.leakage import UnseenFeatures

if TYPE_CHECKING:
    from rerank_trainer.distributed.log_shards import LogShards

NO_TEXT = "the query has no text to search for"
NOT_IN_INDEX = "the document is not in the index"
NOT_IN_WINDOW = "the document is not among the first stage's top hits, which supply the negatives"
TRAINED_ON = "the model of a text feature was trained on the query, so its scores would flatter it"

_BATCH_QUERIES, _BATCHES_IN_FLIGHT, _IDS_PER_SEARCH = 40, 3, 1000


@dataclass(frozen=True)
class FeatureLog:
    """`n_read` equals `n_used` plus all that were dropped. Added negatives are rows beyond those."""

    dataset: RankingDataset
    n_read: int
    n_used: int
    dropped: dict[str, Dropped]
    n_resumed: int

    @property
    def n_added_negatives(self) -> int:
        return self.dataset.n_rows - self.n_used


class LoggedRows(NamedTuple):
    query_ids: np.ndarray
    doc_ids: np.ndarray
    features: Rows
    scores: np.ndarray


def log_features(
    config: Config,
    judgments: Judgments,
    progress: Callable[[int], None] = lambda n_queries: None,
    *,
    now_ms: int | None = None,
    negatives: bool | None = None,
    with_features: bool = True,
    shards: "LogShards | None" = None,
) -> FeatureLog:
    """Log each judged document's features.

    Args:
        now_ms: The clock of the judgments that name no time of their own; by default the real one.
        negatives: Whether to log each query's window, with grade 0 for its unjudged hits.
        with_features: Without them, the first stage's score is the only column.
        shards: Does the searching on Ray. The dataset's features then stay in its files.
    """
    if with_features:
        config.require("features")
    features = (
        config.feature_set if with_features else FeatureSet({"score": FirstStageFeature(first_stage="score")})
    )
    cluster = Cluster(config)
    provenance: dict[str, Any] = {
        "features": features.pinned().to_json(),
        "first_stage": config.require("first_stage"),
        "window": config.pipeline.window,
        "opensearch_version": check_cluster(cluster, config),
    }
    nameless, table = (
        judgments.table.filter(pl.col("query").is_null() == wanted) for wanted in (True, False)
    )
    if table.is_empty():
        raise RerankError(
            "The judgments have query ids but no texts to search for. Name a file of both with --queries."
        )
    unseen = UnseenFeatures(features)
    is_new = pl.col("query").is_in([text for text in table["query"].unique() if unseen.of(text)])
    trained_on, table = table.filter(~is_new), table.filter(is_new)
    if table.is_empty():
        raise RerankError(
            "The model of a text feature was trained on all of these queries, so trees would trust it too "
            "much. Use other queries, or train it again with --reserve or --folds."
        )
    adds_negatives = _lists_positives(table) if negatives is None else negatives
    kept = KeptBatches(
        repr((_index_state(cluster), provenance, now_ms, adds_negatives, table.drop("where").write_csv()))
    )
    now_ms = now_ms or kept.started_ms
    queries = judged_queries(table, now_ms)
    log = shards.log if shards else log_queries
    found, n_resumed = log(config, unseen, queries, adds_negatives, kept, progress)

    keys = pl.DataFrame({"query_id": found.query_ids, "doc_id": found.doc_ids}).cast(pl.String)
    absent = table.join(keys, on=keys.columns, how="anti", maintain_order="left")
    if absent.height == table.height:
        raise _no_match_error(cluster, table)
    # An alias may give one id twice. Its better match comes first, and is kept.
    rows = keys.with_row_index().unique(keys.columns, keep="first", maintain_order=True)
    rows = rows.join(table, on=keys.columns, how="left", maintain_order="left")
    texts = {query.id: query.text for query in queries}
    if adds_negatives:
        provenance["only_positives"] = True
    dataset = RankingDataset.from_rows(
        found.features[rows["index"].to_numpy()],
        rows["grade"].fill_null(0).to_numpy(),
        rows["query_id"].to_numpy(),
        features.names,
        queries=rows["query_id"].replace_strict(texts).to_numpy(),
        doc_ids=rows["doc_id"].to_numpy(),
        first_stage_scores=found.scores[rows["index"].to_numpy()],
        weights=rows["weight"].fill_null(1).to_numpy() if "weight" in rows.columns else None,
        further_labels=further_labels_of(rows),
        categorical=features.categorical,
        provenance={**provenance, "logged_at_ms": now_ms, **_facts_by_query(table, absent, queries)},
    )
    lost = {
        NO_TEXT: nameless,
        TRAINED_ON: trained_on,
        NOT_IN_WINDOW if adds_negatives else NOT_IN_INDEX: absent,
    }
    dropped = judgments.dropped | {reason: Dropped.of(each) for reason, each in lost.items() if each.height}
    return FeatureLog(dataset, judgments.n_read, table.height - absent.height, dropped, n_resumed)


def _facts_by_query(table: pl.DataFrame, absent: pl.DataFrame, queries: list[JudgedQuery]) -> dict[str, Any]:
    """Return what evaluation needs beside the rows."""
    relevant = absent.filter(pl.col("grade") > 0).group_by("query_id", maintain_order=True).agg("grade")
    facts = {
        "unreachable": dict(relevant.rows()),
        "contexts": {query.id: query.context for query in queries if query.context},
    }
    for column, key in (("split", "splits"), ("time_ms", "times_ms")):
        if column in table.columns:
            known = table.select("query_id", column).drop_nulls()
            facts[key] = dict(known.unique("query_id", keep="first", maintain_order=True).rows())
    return {key: by_query for key, by_query in facts.items() if by_query}


def log_queries(
    config: Config,
    unseen: UnseenFeatures,
    queries: list[JudgedQuery],
    adds_negatives: bool,
    kept: KeptBatches | None = None,
    progress: Callable[[int], None] = lambda n_queries: None,
) -> tuple[LoggedRows, int]:
    """Return the rows, and how many queries an earlier run had logged."""
    cluster, resumed = Cluster(config), []
    batches = [queries[first : first + _BATCH_QUERIES] for first in range(0, len(queries), _BATCH_QUERIES)]

    def fetch(number: int) -> LoggedRows:
        if kept and (arrays := kept.get(number)):
            resumed.append(len(batches[number]))
            return LoggedRows(*arrays)
        rows = _log_batch(cluster, config, unseen, batches[number], adds_negatives)
        if kept:
            kept.put(number, list(map(np.asarray, rows)))
        return rows

    logged, pool = [], ThreadPoolExecutor(_BATCHES_IN_FLIGHT)
    try:
        for batch, rows in zip(batches, pool.map(fetch, range(len(batches))), strict=True):
            logged.append(rows)
            progress(len(batch))
    finally:
        pool.shutdown(cancel_futures=True)
    if kept:
        kept.forget()
    return _join(logged), sum(resumed)


def _lists_positives(table: pl.DataFrame) -> bool:
    """Whether most queries have one grade only, above 0. A scale from 1 to 4 has grades that differ."""
    lists = table.group_by("query_id").agg((pl.col("grade").n_unique() == 1) & (pl.col("grade").min() > 0))
    return 2 * int(lists["grade"].sum()) > lists.height


def _index_state(cluster: Cluster) -> object:
    """Changes when the index is made anew, or grows or shrinks by about a hundredth."""
    identities = cluster.call("GET", f"{cluster.index_path}/_settings/index.uuid")
    n_documents = cluster.call("GET", f"{cluster.index_path}/_count")["count"]
    return sorted(map(str, identities.items())), round(100 * math.log1p(n_documents))


def _log_batch(
    cluster: Cluster,
    config: Config,
    unseen: UnseenFeatures,
    batch: Sequence[JudgedQuery],
    adds_negatives: bool,
) -> LoggedRows:
    """Fetch each query's window if that is needed, then its judged documents."""
    features = unseen.features
    plan: list[tuple[JudgedQuery, list[str] | None]] = []
    for query in batch:
        if adds_negatives or features.looks_across_list:
            plan.append((query, None))
        judged = [] if adds_negatives else list(query.grades)
        plan += [
            (query, judged[first : first + _IDS_PER_SEARCH])
            for first in range(0, len(judged), _IDS_PER_SEARCH)
        ]
    for_window = logging_pipeline(features if adds_negatives else features.for_window, config.pipeline.window)
    for_ids = logging_pipeline(features, _IDS_PER_SEARCH)
    searches = [
        first_stage_search(config, query, among=ids, pipeline=for_ids if ids else for_window)
        for query, ids in plan
    ]
    logged, window = [], None
    for (query, ids), request in zip(plan, log_requests(cluster, searches), strict=True):
        own = unseen.of(query.text) or features
        own = own if ids or adds_negatives else own.for_window
        matrix = own.compute(request, window if ids else None)
        window = window if ids else Window(request, matrix, own.names)
        if ids or adds_negatives:
            scores = (
                np.zeros(0, np.float32) if request.first_stage_scores is None else request.first_stage_scores
            )
            logged.append(
                LoggedRows(np.full(len(matrix), query.id), np.array(request.ids, str), matrix, scores)
            )
    return _join(logged)


def _join(parts: Sequence[LoggedRows]) -> LoggedRows:
    return LoggedRows(*map(np.concatenate, zip(*parts, strict=True)))


def _no_match_error(cluster: Cluster, table: pl.DataFrame) -> RerankError:
    (reply,) = cluster.search_each(
        [{"size": 3, "_source": False, "search_pipeline": "_none"}], keep=["hits.hits._id"]
    )
    ids = [hit["_id"] for hit in reply.get("hits", {}).get("hits", ())]
    return RerankError(
        f'No judgment matches a document that search finds in "{cluster.index}". '
        f"The judgments name {table['doc_id'].head(3).to_list()}, "
        f"and the index has {f'ids such as {ids}' if ids else 'no documents'}. "
        "Check the index and the document column."
    )
