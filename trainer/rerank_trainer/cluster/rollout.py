"""Changes a live pipeline and its servers in an order at which no search falls back."""

import copy
import time
from collections.abc import Callable
from typing import Any

from rerank_server.client import NoAnswerError
from rerank_server.config import Config
from rerank_server.core.errors import RerankError
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.pipeline import check_deployable, deployment, pipeline_path, server_address

# Searches that began under the old pipeline are given this long to reach the old models.
SETTLE_SECONDS = 2


def roll_out(cluster: Cluster, config: Config, reload: Callable[[str], dict[str, str]]) -> dict[str, str]:
    """Send the old and the new features, reload each server, and then stop sending the old ones.

    Returns:
        Why each server that may still have other models does. Until none is left, both sets are sent.
    """
    expected, address = check_deployable(cluster, config), server_address(config)
    steps, path = deployment(config, address), pipeline_path(config)
    old = cluster.call("GET", "/_search/pipeline", ignore=404).get(config.pipeline_name)
    final = steps[path]
    if old and (bridge := _sending_both(old, final)) != old:
        cluster.call("PUT", path, bridge)
        time.sleep(SETTLE_SECONDS)
    behind = {}
    for server in address.split(","):
        try:
            served = reload(server)
        except NoAnswerError as error:
            behind[server] = str(error)
        except RerankError as error:
            raise RerankError(f"The server at {server} keeps its old models. {error}") from None
        else:
            if other := [name for name, version in expected.items() if served.get(name) != version]:
                behind[server] = f'The server at {server} has other files for "{other[0]}". Copy these to it.'
    if old and behind:
        steps[path] = _sending_both(final, old)
    for step, body in steps.items():
        cluster.call("PUT", step, body)
    return behind


def _sending_both(pipeline: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """Return `pipeline`, with the queries and fields of `other` too."""
    joined = copy.deepcopy(pipeline)
    ours, theirs = _window_settings(joined), _window_settings(other)
    for part, keys in (("queries", ["column"]), ("fields", ["path", "kind"])):
        known = [[entry[key] for key in keys] for entry in ours.get(part, ())]
        if added := [entry for entry in theirs.get(part, ()) if [entry[key] for key in keys] not in known]:
            ours[part] = [*ours.get(part, ()), *added]
    return joined


def _window_settings(pipeline: dict[str, Any]) -> dict[str, Any]:
    steps = pipeline.get("request_processors", ())
    return next((step["grpc_rerank"] for step in steps if "grpc_rerank" in step), {})
