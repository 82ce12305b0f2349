"""The log's indexes, and the calls to their cluster.

Every write names an alias that it requires, so the cluster never makes up an index with a guessed mapping.
"""

import re
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import msgspec
from opensearchpy import exceptions

from rerank_server.core.cluster import Connection, reason_of
from rerank_server.experiments.store import FORMAT_VERSION, StoreError, UnreachableError

TIMEOUT_SECONDS = 5
WHOLE_SEARCH: dict[str, Any] = {
    "search_pipeline": "_none",
    "allow_partial_search_results": "false",
    "preference": "_primary",  # under segment replication, a refresh shows new writes there alone
}
# An index is visible a moment before its shards serve, as when another replica has just made it.
_SHARD_START_SECONDS, _PAUSE_SECONDS = 3, 0.05
_MARK = "rerank_log_format"


class Indexes:
    """A `part`, such as `events`, is the alias PREFIX_events over indexes named PREFIX_events-SUFFIX."""

    def __init__(self, cluster: Connection) -> None:
        # Below the library's transport, which would repeat calls without a pause and parse replies slowly.
        self._http = cluster.client.transport.get_connection()
        self._prefix, self._setting = cluster.index, f"events.store in {cluster.config_path}"
        self.title = f'"{cluster.index}" at {cluster.url}'

    def name(self, part: str, suffix: object = "") -> str:
        return f"{self._prefix}_{part}-{suffix}".rstrip("-")

    def call(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        schema: Any = dict[str, Any],
        allowed: Collection[int] = (),
        timeout_s: float = TIMEOUT_SECONDS,
        **params: object,
    ) -> Any:
        """Return the reply as `schema`, or the status if it is an `allowed` one. Bytes are JSON Lines."""
        headers = {"content-type": "application/x-ndjson"} if isinstance(body, bytes) else None
        content = body if body is None or headers else msgspec.json.encode(body)
        send = partial(self._http.perform_request, method, path, params, content, timeout_s, allowed, headers)
        is_read = method == "GET" or path.endswith("/_search")  # the engine lets a write wait by itself
        try:
            status, _, text = _once_started(send, min(timeout_s, _SHARD_START_SECONDS)) if is_read else send()
            return status if status in allowed else msgspec.json.decode(text, type=schema)
        except exceptions.SSLError as error:
            raise self.failure(f"TLS failed: {str(error.info)[:200]}") from None
        except exceptions.ConnectionError:
            raise self.failure("the cluster does not answer", UnreachableError) from None
        except exceptions.TransportError as error:
            status = int(error.status_code)
            kind = UnreachableError if status == 429 or status >= 500 else StoreError
            reason = reason_of(error.info) if error.info else "no reason was given"
            raise self.failure(f"the cluster answered {status}: {reason}", kind) from None
        except msgspec.DecodeError:
            raise self.failure("the reply is not what OpenSearch would give") from None

    def failure(self, cause: str, kind: type[StoreError] = StoreError) -> StoreError:
        return kind(f"Cannot use the event log {self.title}: {cause}. Check the cluster and {self._setting}.")

    def existing(self, *parts: str) -> list[str]:
        """Return these parts' indexes in order. One that only has the name of ours is an error."""
        patterns = ",".join(f"{self.name(part)}*" for part in parts)
        found = self.call("GET", f"/{patterns}/_mapping", expand_wildcards="open,closed")
        ours = re.compile(rf"({'|'.join(re.escape(self.name(part)) for part in parts)})(-[\d.]+)?")
        for name in (names := sorted(filter(ours.fullmatch, found))):
            if not (version := found[name]["mappings"].get("_meta", {}).get(_MARK)):
                raise StoreError(f'"{name}" is some other index. Give another index for {self._setting}.')
            if version > FORMAT_VERSION:
                raise StoreError(f'"{name}" was written by a later release. Upgrade rerank-server.')
        return names

    def create(
        self, part: str, suffix: object, fields: Mapping[str, Any], *aliases: str, shards: int = 1
    ) -> None:
        """Make an index, unless another writer has just done so."""
        if (name := self.name(part, suffix)) in self.existing(part):
            return
        body = {
            # With an interval of its own, an index keeps refreshing while nobody searches it.
            "settings": {"number_of_shards": shards, "auto_expand_replicas": "0-1", "refresh_interval": "1s"},
            "mappings": {"_meta": {_MARK: FORMAT_VERSION}, "dynamic": False, "properties": fields},
            "aliases": {alias: {} for alias in (self.name(part), *aliases)},
        }
        try:
            self.call("PUT", f"/{name}", body, timeout_s=3 * TIMEOUT_SECONDS)
        except StoreError as error:
            if isinstance(error, UnreachableError) or name not in self.existing(part):
                raise

    def put(self, part: str, name: str, document: Any, create: Callable[[], None], **params: Any) -> bool:
        """Write to a part that has one index. Return false if `params` set a condition that fails."""
        path, params = f"/{self.name(part)}/_doc/{name}", {"require_alias": "true", **params}
        if (reply := self.call("PUT", path, document, allowed=(404, 409), **params)) == 404:
            create()
            reply = self.call("PUT", path, document, allowed=(409,), **params)
        return bool(reply != 409)

    def refresh(self, index: str) -> None:
        """Make all that has been written searchable."""
        reply = self.call("POST", f"/{index}/_refresh", timeout_s=6 * TIMEOUT_SECONDS, allowed=(404,))
        if reply != 404 and reply["_shards"]["failed"]:
            raise self.failure(f'a shard of "{index}" failed', UnreachableError)

    def close(self) -> None:
        self._http.close()


def _once_started(read: Callable[[], Any], seconds: float) -> Any:
    end = time.monotonic() + seconds
    while True:
        try:
            return read()
        except exceptions.TransportError as error:
            if error.status_code != 503 or time.monotonic() + _PAUSE_SECONDS > end:
                raise
        time.sleep(_PAUSE_SECONDS)
