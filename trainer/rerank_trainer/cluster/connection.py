"""Searches of the config's index, of which none fails silently."""

import json
import time
from collections.abc import Sequence
from typing import Any

from rerank_server.config import Config
from rerank_server.core.cluster import RETRY_PAUSES_SECONDS, TOO_MANY_REQUESTS, Connection, reason_of
from rerank_server.core.errors import RerankError

_STATUS_FIELDS = ("error", "status", "timed_out", "terminated_early", "_shards")


class Cluster(Connection):
    def __init__(self, config: Config) -> None:
        super().__init__(config.require("opensearch"), config.path)

    def search_each(self, searches: Sequence[dict[str, Any]], *, keep: Sequence[str]) -> list[dict[str, Any]]:
        """Run searches in one request, and return the `keep` parts of each reply, whole or not at all."""
        replies: dict[int, dict[str, Any]] = {}
        kept = ",".join(f"responses.{part}" for part in (*keep, *_STATUS_FIELDS))
        for pause in (*RETRY_PAUSES_SECONDS, 0):
            waiting = [at for at in range(len(searches)) if at not in replies or _was_rejected(replies[at])]
            if not waiting:
                break
            lines = "".join(f"{{}}\n{json.dumps(searches[at])}\n" for at in waiting)
            found = self.call(
                "POST", f"{self.index_path}/_msearch", lines, filter_path=kept, max_concurrent_searches="4"
            )
            replies.update(zip(waiting, found["responses"], strict=True))
            if any(map(_was_rejected, found["responses"])):
                time.sleep(pause)
        for reply in replies.values():
            self._check(reply)
        return [replies[at] for at in range(len(searches))]

    def _check(self, reply: dict[str, Any]) -> None:
        shards = reply.get("_shards", {})
        if "error" in reply:
            raise RerankError(
                f'A search of "{self.index}" failed: {reason_of(reply)}. '
                f"Check the queries in {self.config_path}, and the cluster."
            )
        if shards.get("failed") or shards.get("successful", 0) < shards.get("total", 0):
            cause = reason_of(shards["failures"][0]) if shards.get("failures") else "it is not available"
            raise RerankError(
                f'A shard of "{self.index}" failed, so results would be partial: {cause}. '
                "Mend it, and run again."
            )
        if reply.get("timed_out") or reply.get("terminated_early"):
            raise RerankError(
                f'A search of "{self.index}" stopped early, so its results are partial. '
                "Run again when the cluster is less busy."
            )


def _was_rejected(reply: dict[str, Any]) -> bool:
    failures = reply.get("_shards", {}).get("failures", ())
    return reply.get("status") == TOO_MANY_REQUESTS or "rejected_execution" in str(failures)
