"""A search pipeline of stock processors, which calls the server's HTTP API through ml-commons."""

import ipaddress
import json
import math
import re
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from rerank_server.config import Config
from rerank_server.core.errors import RerankError
from rerank_server.core.features.definitions import FirstStageFeature, QueryFeature
from rerank_server.transport.http_score import SCORE_PATH
from rerank_trainer.cluster.checks import check_cluster
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.pipeline import pipeline_path

_ML, _TRUSTED = "/_plugins/_ml", "plugins.ml_commons.trusted_connector_endpoints_regex"
_PRIVATE = "plugins.ml_commons.connector.private_ip_enabled"
_SCORE_FIELD, _PAGE_SIZE = "rerank_score", 10


def connector(config: Config, token: str | None) -> dict[str, Any]:
    """Both parameters are JSON values, so nothing that a user typed can leave its place in the body."""
    seconds = math.ceil(config.pipeline.timeout_ms / 1000)
    action = {
        "action_type": "predict",
        "method": "POST",
        "url": _url(config),
        "headers": {"Authorization": "Bearer ${credential.token}"},
        "request_body": '{"params": ${parameters.params}, "documents": ${parameters.documents}}',
    }
    return {
        "name": config.pipeline_name,
        "version": 1,
        "protocol": "http",
        "credential": {"token": token or "none"},
        "client_config": {"max_connection": 64, "connection_timeout": seconds, "read_timeout": seconds},
        "actions": [action],
    }


def stock_pipeline(config: Config, model_id: str) -> dict[str, Any]:
    inference = {
        "model_id": model_id,
        "input_map": [{"documents": "$", "params": "_request.ext.ml_inference.params"}],
        "output_map": [{_SCORE_FIELD: "scores", "rerank_query_id": "query_id", "rerank_arm": "arm"}],
        "ignore_failure": True,
    }
    by_field = {"target_field": _SCORE_FIELD, "remove_target_field": True}
    return {
        "request_processors": [
            {"oversample": {"sample_factor": max(config.pipeline.window / _PAGE_SIZE, 1.0)}}
        ],
        "response_processors": [
            {"ml_inference": inference},
            {"rerank": {"by_field": by_field, "ignore_failure": True}},
            {"truncate_hits": {}},
        ],
    }


def deploy_stock(cluster: Cluster, config: Config, token: str | None) -> str:
    """Create a connector, a model and the pipeline, and remove the old ones. Return the model's id."""
    _check_features(config)
    check_cluster(cluster, config)
    for plugin in ("opensearch-ml", "opensearch-neural-search"):
        if lacking := cluster.nodes_without(plugin):
            raise RerankError(
                f'Node "{lacking[0]}" lacks the {plugin} plugin, which pipeline.http_url needs. '
                "Use our own plugin or `Searcher` instead."
            )
    _allow(cluster, _url(config))
    old = cluster.call("GET", "/_search/pipeline", ignore=404).get(config.pipeline_name, {})
    connector_id = cluster.call("POST", f"{_ML}/connectors/_create", connector(config, token))["connector_id"]
    model = {"name": config.pipeline_name, "function_name": "remote", "connector_id": connector_id}
    model_id = cluster.call("POST", f"{_ML}/models/_register", model, deploy="true")["model_id"]
    made = json.dumps({"rerank_model": model_id, "rerank_connector": connector_id})
    cluster.call("PUT", pipeline_path(config), {"description": made, **stock_pipeline(config, model_id)})
    with suppress(ValueError, KeyError, TypeError):  # another's pipeline, or parts that are gone already
        replaced = json.loads(old["description"])
        cluster.call("POST", f"{_ML}/models/{replaced['rerank_model']}/_undeploy")
        cluster.call("DELETE", f"{_ML}/models/{replaced['rerank_model']}")
        cluster.call("DELETE", f"{_ML}/connectors/{replaced['rerank_connector']}")
    return model_id


def _url(config: Config) -> str:
    return f"{(config.pipeline.http_url or '').rstrip('/')}{SCORE_PATH}"


def _check_features(config: Config) -> None:
    for name, model in config.load_models().items():
        for feature, definition in model.features.definitions.items():
            if isinstance(definition, QueryFeature | FirstStageFeature):
                raise RerankError(
                    f'{config.path}, models.{name}: stock processors send only _source, and "{feature}" is a '
                    "score from the engine. Train without such features, or use `Searcher` or our plugin."
                )


def _allow(cluster: Cluster, url: str) -> None:
    """Setting the list of trusted endpoints replaces it, so ours is added to what it holds."""
    found = cluster.call("GET", "/_cluster/settings", include_defaults="true", flat_settings="true")
    current = {**found.get("defaults", {}), **found.get("persistent", {}), **found.get("transient", {})}
    if isinstance(before := current.get(_TRUSTED, []), str):  # the engine gives a list as it was written
        before = (
            json.loads(before)
            if before.startswith('["')
            else [*filter(None, map(str.strip, before.split(",")))]
        )
    trusted = list(dict.fromkeys([*before, f"^{re.escape(url)}$"]))
    if str(current.get(_PRIVATE)).lower() != "true" and _is_private(urlsplit(url).hostname or ""):
        raise RerankError(
            f"{url} is a private address, which ml-commons calls only if the cluster setting {_PRIVATE} "
            "is true. That opens all private addresses to every trusted connector, so set it yourself."
        )
    cluster.call("PUT", "/_cluster/settings", {"persistent": {_TRUSTED: trusted}})


def _is_private(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_private
    return host == "localhost"
