"""Searches of the config's index, of which none fails silently."""

import json
import time
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rerank_server.config import Config
from rerank_server.core.cluster import RETRY_PAUSES_SECONDS, TOO_MANY_REQUESTS, Connection

if TYPE_CHECKING:
    from rerank_server.search.named_queries import NamedQueries

PLUGIN_NAME = "grpc-rerank"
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
            self.check_whole(reply)
        return [replies[at] for at in range(len(searches))]

    @cached_property
    def nodes(self) -> dict[str, tuple[str, dict[str, str]]]:
        """By name, each node's version and its plugins' versions."""
        kept = "nodes.*.name,nodes.*.version,nodes.*.plugins.name,nodes.*.plugins.version"
        return {
            node["name"]: (
                node["version"].removesuffix("-SNAPSHOT"),
                {plugin["name"]: plugin.get("version", "") for plugin in node.get("plugins", ())},
            )
            for node in self.call("GET", "/_nodes/plugins", filter_path=kept)["nodes"].values()
        }

    def nodes_without(self, plugin: str = PLUGIN_NAME) -> list[str]:
        return [name for name, (_, plugins) in self.nodes.items() if plugin not in plugins]

    @cached_property
    def named_queries(self) -> "NamedQueries":
        from rerank_server.search.named_queries import NamedQueries

        return NamedQueries(self)


def _was_rejected(reply: dict[str, Any]) -> bool:
    failures = reply.get("_shards", {}).get("failures", ())
    return reply.get("status") == TOO_MANY_REQUESTS or "rejected_execution" in str(failures)
