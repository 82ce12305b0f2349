"""The search pipeline, for serving and for logging. Both read features through the same request processor."""

import re
import time
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from rerank_server.config import Config
from rerank_server.core.errors import RerankError
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.server_settings import join_address
from rerank_server.scoring.first_stage import FIRST_STAGE
from rerank_trainer.cluster.checks import check_cluster, check_plugin
from rerank_trainer.cluster.connection import Cluster


def _pipeline(
    features: FeatureSet, fields: Iterable[tuple[str, str]], window: int, response_options: dict[str, Any]
) -> dict[str, Any]:
    request_options = {
        "window": window,
        "queries": [
            {"column": column, "template": template} for column, template in features.queries.items()
        ],
        "fields": [{"path": path, "kind": kind} for path, kind in dict.fromkeys(fields)],
    }
    return {
        "request_processors": [{"grpc_rerank": request_options}],
        "response_processors": [{"grpc_rerank": response_options}],
    }


def logging_pipeline(
    features: FeatureSet, window: int, fields: Iterable[tuple[str, str]] = ()
) -> dict[str, Any]:
    """`fields` are read beside those of the features."""
    return _pipeline(features, [*features.fields, *fields], window, {"log": True})


def deployment(config: Config, address: str) -> dict[str, Any]:
    """Return the body to PUT at each path. `address` may hold several, with commas between them."""
    # Each pipeline has its own address setting, so that deploying one never redirects another.
    server = re.sub(r"[^A-Za-z0-9-]", lambda match: f"_{ord(match[0]):x}", config.pipeline_name)
    options = {"server": server, "timeout_ms": config.pipeline.timeout_ms}
    settings: dict[str, Any] = {f"grpc_rerank.servers.{server}.address": address}
    if (workers := config.server.workers) > 1:
        # The plugin dials again until each connection has a worker of its own.
        settings[f"grpc_rerank.servers.{server}.connections"] = workers
    return {
        "/_cluster/settings": {"persistent": settings},
        pipeline_path(config): _pipeline(
            config.feature_set, [read for _, read in config.fields_to_read], config.pipeline.window, options
        ),
    }


def pipeline_path(config: Config) -> str:
    return f"/_search/pipeline/{quote(config.pipeline_name)}"


def server_address(config: Config) -> str:
    host, port = config.server.host, config.server.grpc_port
    if not config.pipeline.server_address and (host in ("0.0.0.0", "::") or not port):
        raise RerankError(
            f"{config.path}: set pipeline.server_address to the host:port at which nodes reach the server."
        )
    return ",".join(config.pipeline.server_address or [join_address(host, port)])


def check_deployable(cluster: Cluster, config: Config) -> dict[str, str]:
    """Return the versions of the learned models, once they and the config are found to fit the cluster."""
    if models := config.load_models():
        config.require("features")
    version = check_cluster(cluster, config)
    check_plugin(cluster)
    for name, model in models.items():
        trained_on = model.facts.get("opensearch_version", version)
        if trained_on.partition(".")[0] != version.partition(".")[0]:
            raise RerankError(
                f"{config.path}, models.{name}: it was trained on OpenSearch {trained_on}, whose scores "
                f"differ from {version}'s. Train it on this cluster."
            )
    return {name: model.version for name, model in models.items()}


def deploy(cluster: Cluster, config: Config, address: str) -> None:
    """Point the nodes at a server that already has the config. Nothing changes if a check fails."""
    check_deployable(cluster, config)
    for path, body in deployment(config, address).items():
        cluster.call("PUT", path, body)


def try_search(cluster: Cluster, config: Config, model: str | None = None) -> dict[str, Any]:
    """Return what the plugin says of a search. A new connection may take a moment, so it has a few tries.

    The search names its model, which keeps it out of any experiment.
    """
    search = {
        "_source": False,
        "search_pipeline": config.pipeline_name,
        "ext": {"grpc_rerank": {"query": "trial", "model": model or next(iter(config.models), FIRST_STAGE)}},
    }
    for pause_seconds in (0, 0.2, 0.5, 1):
        time.sleep(pause_seconds)
        outcome: dict[str, Any] = cluster.search_each([search], keep=["ext"])[0]["ext"]["grpc_rerank"]
        if outcome["reranked"]:
            break
    return outcome
