"""Does in Python what the plugin does in a node: widens a search, reranks the window and cuts the page."""

import logging
import os
import time
import uuid
import zlib
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from opensearchpy import TransportError
from pydantic import Field, TypeAdapter

from rerank_server.client import Client, NoAnswerError
from rerank_server.config import Config, load_config
from rerank_server.core.cluster import Connection
from rerank_server.core.documents import build_request
from rerank_server.core.errors import FeatureMismatchError, RerankError, UnknownModelError
from rerank_server.core.request import Ranking, RankRequest
from rerank_server.core.settings import Section
from rerank_server.core.validation import validated
from rerank_server.reranker import Reranker
from rerank_server.search.named_queries import PRINT_SCORES, Hit, NamedQueries

EXT = "grpc_rerank"
_BY_SCORE: tuple[Any, ...] = (None, [], "_score", {"_score": "desc"}, {"_score": {"order": "desc"}})
# With only these, a search neither sees nor disturbs what is added for the features.
_PLAIN_KEYS = {"query", "from", "size", "sort", "aggs", "aggregations", "highlight", "track_total_hits"}
_PLAIN_PARAMS = {"preference", "routing", "request_timeout"}
_CODES = {
    FeatureMismatchError: "feature_mismatch",
    UnknownModelError: "unknown_model",
    NoAnswerError: "unavailable",
}
_log = logging.getLogger(__name__)


class _Params(Section):
    query: str
    user_id: str | None = None
    query_id: str | None = None
    context: dict[str, bool | int | float | str | None] = Field({})
    time_ms: int | None = None
    model: str | None = None
    arm: str | None = None
    weights: dict[str, float] | None = None


_PARAMS = TypeAdapter(_Params)


def read_params(written: Any, **more: Any) -> RankRequest:
    """Return the search that an `ext.grpc_rerank` block describes, with no candidates yet."""
    given = validated(_PARAMS, written, f"ext.{EXT}").model_dump(exclude_none=True)
    return build_request(**{"query_id": str(uuid.uuid4()), **given, **more})


class Searcher:
    """Searches the config's index and reranks the hits, with no plugin. Safe to share between threads.

    Args:
        config: A rerank.yaml.
        reranker: A `Client` of a server, or a `Reranker`. By default the config's models, in this process.
    """

    def __init__(
        self,
        config: Config | str | os.PathLike[str] = "rerank.yaml",
        reranker: Client | Reranker | None = None,
    ) -> None:
        config = config if isinstance(config, Config) else load_config(config)
        self._cluster = Connection(config.require("opensearch"), config.path, timeout_s=10, retries=False)
        self._named, self._window = NamedQueries(self._cluster), config.pipeline.window
        self._queries = config.feature_set.queries
        self._fields = list(dict.fromkeys(read for _, read in config.fields_to_read))
        self._reranker, self._is_own = reranker or Reranker.from_config(config), reranker is None
        if isinstance(self._reranker, Reranker):
            self._reranker.warm_up()

    def search(self, body: Mapping[str, Any], **params: Any) -> dict[str, Any]:
        """Return OpenSearch's response to a body that may hold `ext.grpc_rerank`, as the pipeline would.

        `params` go to opensearch-py's `search`, whose errors are raised as they are.
        """
        body, ext = dict(body), dict(body.get("ext", {}))
        if (written := ext.pop(EXT, None)) is None:
            return self._search(body, params)
        if misplaced := params.keys() & {"from_", "size", "sort", "stored_fields"}:
            raise RerankError(
                f"Put `{misplaced.pop().rstrip('_')}` in the body of a search that is reranked."
            )
        if "filter_path" in params:
            raise RerankError("Reranking reads the whole response. Leave out `filter_path`.")
        body.pop("ext")
        body |= {"ext": ext} if ext else {}
        start, size = int(body.get("from", 0)), int(body.get("size", 10))
        about = read_params(written, offset=start, size=size)
        if reason := self._why_left_alone(body, params, start, size):
            reply, outcome = self._search(body, params), {"reranked": False, "reason": reason}
        else:
            if "pit" not in body:  # a shard's copies may score differently, and pages must join
                params.setdefault("preference", _preference(about))
            widened = body | {"from": 0, "size": max(self._window, start + size)}
            reply, request = self._search_with_features(widened, params, about)
            started = time.monotonic()
            outcome = self._rerank(reply["hits"], about, request, params.get("preference"))
            reply["hits"]["hits"] = reply["hits"]["hits"][start : start + size]
            reply["took"] += int(1000 * (time.monotonic() - started))
        reply.setdefault("ext", {})[EXT] = {"query_id": about.query_id, **outcome}
        return reply

    def _search_with_features(
        self, body: dict[str, Any], params: Mapping[str, Any], about: RankRequest
    ) -> tuple[dict[str, Any], RankRequest | None]:
        """A plain search brings its features along. For any other, or if that fails, there is no request."""
        if body.keys() <= _PLAIN_KEYS and params.keys() <= _PLAIN_PARAMS and "'_name'" not in repr(body):
            try:
                more = self._named.additions(self._queries, self._fields, about)
                reply = self._search(body | more, {**params, "params": dict(PRINT_SCORES)})
                self._cluster.check_whole(reply)
            except (TransportError, RerankError) as error:
                if getattr(error, "status_code", 400) not in (400, 500):  # which a feature's query can cause
                    raise
            else:
                if self._named.knows(hits := reply["hits"]["hits"]):
                    request = self._named.describe(hits[: self._window], self._queries, self._fields, about)
                    for hit in hits:
                        hit.pop("matched_queries", None)
                        hit.pop("fields", None)
                    return reply, request
        return self._search(body, params), None

    def request_for(self, hits: list[Hit], about: RankRequest, preference: str | None = None) -> RankRequest:
        """Fetch the hits' features in a second search, which leaves the caller's own search as it was."""
        found: dict[tuple[str, str], Hit] = {}
        if hits and (self._queries or self._fields):
            ids: dict[str, list[str]] = {}
            for hit in hits:
                ids.setdefault(hit["_index"], []).append(hit["_id"])
            each = [
                {"bool": {"filter": [{"term": {"_index": name}}, {"ids": {"values": ids[name]}}]}}
                for name in ids
            ]
            search = {"query": {"bool": {"should": each}}, "size": len(hits)}
            fetched = self._named.fetch(
                search, self._queries, self._fields, about, preference or _preference(about)
            )
            found = {(hit["_index"], hit["_id"]): hit for hit in fetched}
        # A document that was deleted in between has no features.
        described = [
            found.get((hit["_index"], hit["_id"]), {})
            | {key: hit[key] for key in ("_index", "_id", "_score")}
            for hit in hits
        ]
        return self._named.describe(described, self._queries, self._fields, about)

    def _rerank(
        self, hits: dict[str, Any], about: RankRequest, request: RankRequest | None, preference: str | None
    ) -> dict[str, Any]:
        window, code = hits["hits"][: self._window], "feature_error"
        try:
            request, code = request or self.request_for(window, about, preference), "bad_request"
            ranking = self._reranker.rank(request)
        except RerankError as error:
            _log.warning("The search %s was not reranked: %s", about.query_id, error)
            return {
                "reranked": False,
                "reason": f"{_CODES.get(type(error), code)}: see the application's log",
            }
        # As in the plugin, scores are lifted to the engine's at the window's end, so that they never rise.
        floor = np.float32(max(window[-1]["_score"], 0) if len(window) == self._window else 0)
        offset = max(floor - ranking.scores.min(initial=floor), np.float32(0))
        scores = np.maximum(ranking.scores + offset, floor).astype(str).astype(float).tolist()
        hits["hits"][: len(window)] = [
            window[at] | {"_score": score} for at, score in zip(ranking.order, scores, strict=True)
        ]
        hits["max_score"] = scores[0] if scores else None
        return _outcome(ranking, float(str(offset)))

    def _why_left_alone(
        self, body: Mapping[str, Any], params: Mapping[str, Any], start: int, size: int
    ) -> str | None:
        sort, stored = body.get("sort"), body.get("stored_fields")
        sort = sort[0] if isinstance(sort, list) and len(sort) == 1 else sort
        is_dfs = params.get("search_type") == "dfs_query_then_fetch"
        reasons = {
            "scroll: a scroll cannot be reranked": "scroll" in params,
            "search_after: page with from and size instead": "search_after" in body,
            "sorted: the search has its own sort": sort not in _BY_SCORE,
            "dfs: its scores are not those that training saw": is_dfs,
            "no_ids: with stored_fields: _none_, hits have no _id": stored in ("_none_", ["_none_"]),
            "size_zero: the search asks for no hits": size == 0,
            f"beyond_window: the page starts after the first {self._window} hits": start >= self._window,
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    def _search(self, body: dict[str, Any], params: Mapping[str, Any]) -> dict[str, Any]:
        index = None if "pit" in body else self._cluster.index
        return self._cluster.client.search(index=index, body=body, **params)

    def close(self) -> None:
        """Close the connection, and a reranker that this made."""
        self._cluster.client.close()
        if self._is_own:
            self._reranker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _preference(about: RankRequest) -> str:
    return f"{EXT}{zlib.crc32(ascii((about.user_id, about.query)).encode())}"


def _outcome(ranking: Ranking, offset: float) -> dict[str, Any]:
    optional = {"weights": dict(ranking.weights), "notes": list(ranking.notes)}
    return {
        "reranked": True,
        "arm": ranking.arm,
        "model": ranking.model,
        "model_version": ranking.model_version,
        "score_offset": offset,
        **{key: value for key, value in optional.items() if value},
    }
