"""Checks an installation from the config to a live score, and says how to mend what fails."""

from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from rerank_server.config import Config, load_config
from rerank_server.core import clock
from rerank_server.core.errors import RerankError
from rerank_server.reranker import Reranker
from rerank_server.scoring.scorer import Scorer
from rerank_trainer.cluster import pipeline
from rerank_trainer.cluster.checks import check_cluster, check_plugin, fields_in
from rerank_trainer.cluster.connection import PLUGIN_NAME, Cluster
from rerank_trainer.cluster.documents import log_requests
from rerank_trainer.cluster.searches import JudgedQuery, first_stage_search

N_QUERIES, TOLERANCE = 5, 1e-3


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "failed", "skipped"]
    detail: str


class Checkup:
    """Each step returns what it found, or raises an error that ends with the remedy."""

    _config: Config
    _cluster: Cluster
    _scorers: dict[str, Scorer]

    def __init__(
        self, path: Path, queries: Sequence[str] = (), context: dict[str, str] | None = None
    ) -> None:
        self._path, self._queries, self._context = path, list(queries), context or {}

    def run(self) -> Iterator[Finding]:
        """A step is skipped if one that it needs did not pass."""
        steps: dict[str, tuple[Callable[[], str], tuple[str, ...]]] = {
            "config": (self._load_config, ()),
            "models": (self._load_models, ("config",)),
            "cluster": (self._reach_cluster, ("config",)),
            "plugin": (self._find_plugin, ("cluster",)),
            "pipeline": (self._compare_pipeline, ("plugin", "models")),
            "server": (self._ask_server, ("pipeline",)),
            "scores": (self._compare_scores, ("server",)),
        }
        passed: set[str] = set()
        for name, (step, needs) in steps.items():
            if lacking := [need for need in needs if need not in passed]:
                yield Finding(name, "skipped", f"It needs {lacking[0]}.")
                continue
            try:
                yield Finding(name, "ok", step())
                passed.add(name)
            except RerankError as error:
                yield Finding(name, "failed", str(error))

    def _load_config(self) -> str:
        self._config = config = load_config(self._path)
        return f"{config.path} defines {len(config.features)} features."

    def _load_models(self) -> str:
        self._scorers = self._config.load_scorers()
        Reranker(self._scorers, self._config).close()  # which checks the weights and the arms
        return (
            ", ".join(f"{name} ({scorer.version})" for name, scorer in self._scorers.items())
            or "There are none."
        )

    def _reach_cluster(self) -> str:
        self._cluster = Cluster(self._config)
        found = check_cluster(self._cluster, self._config)
        return f'OpenSearch {found} has "{self._cluster.index}" and its fields.'

    def _find_plugin(self) -> str:
        check_plugin(self._cluster)
        ours = version("rerank-server")
        for node, (_, plugins) in (versions := self._cluster.nodes).items():
            if (found := plugins[PLUGIN_NAME]) != ours:
                raise RerankError(
                    f'Node "{node}" has version {found} of the plugin, and this is {ours}. '
                    "Run `rerank plugin build`, install the zip on every node, and restart them."
                )
        return (
            f"Version {ours} is on {'the one node' if len(versions) == 1 else f'all {len(versions)} nodes'}."
        )

    def _compare_pipeline(self) -> str:
        config, name = self._config, self._config.pipeline_name
        pipeline.check_deployable(self._cluster, config)
        steps = pipeline.deployment(config, address := pipeline.server_address(config))
        live = self._cluster.call("GET", "/_search/pipeline", ignore=404).get(name)
        settings = self._cluster.call("GET", "/_cluster/settings", flat_settings="true")["persistent"]
        wanted = steps["/_cluster/settings"]["persistent"]
        if live != steps[pipeline.pipeline_path(config)] or any(
            settings.get(key) != str(wanted[key]) for key in wanted
        ):
            fault = "differs from the config" if live else "does not exist"
            raise RerankError(f"The pipeline {name} {fault}. Run `rerank deploy`.")
        return f"{name} matches the config, and calls {address}."

    def _ask_server(self) -> str:
        for name, scorer in self._scorers.items() or [("first_stage", None)]:
            outcome = pipeline.try_search(self._cluster, self._config, name)
            if not outcome["reranked"]:
                raise RerankError(
                    f"A search was not reranked ({outcome['reason']}). Check that `rerank serve` runs "
                    f"with this config at {pipeline.server_address(self._config)}, and run `rerank deploy`."
                )
            if scorer and outcome["model_version"] != scorer.version:
                raise RerankError(f'The server holds another version of "{name}". Run `rerank deploy`.')
        return "It answers through the pipeline, with these models."

    def _compare_scores(self) -> str:
        config, now_ms, n_scores = self._config, clock.now_ms(), 0
        queries = [
            JudgedQuery(text, text, {}, now_ms, self._context)
            for text in self._queries or self._sample_queries()
        ]
        logging = pipeline.logging_pipeline(
            config.feature_set, config.pipeline.window, [read for _, read in config.fields_to_read]
        )
        requests = log_requests(
            self._cluster, [first_stage_search(config, each, pipeline=logging) for each in queries]
        )
        for name, scorer in self._scorers.items():
            searches = [first_stage_search(config, each, pipeline=config.pipeline_name) for each in queries]
            for search in searches:
                search["ext"]["grpc_rerank"]["model"] = name
            replies = self._cluster.search_each(searches, keep=["ext", "hits.hits._id", "hits.hits._score"])
            for request, reply in zip(requests, replies, strict=True):
                outcome, offline = reply["ext"]["grpc_rerank"], scorer.score(request)
                if not outcome["reranked"] or set(outcome.get("notes", ())) - set(offline.notes):
                    why = outcome.get("reason") or outcome["notes"][0]
                    raise RerankError(
                        f'"{request.query}" was not fully reranked ({why}). Try a higher pipeline.timeout_ms.'
                    )
                live = {
                    hit["_id"]: hit["_score"] - outcome["score_offset"]
                    for hit in reply.get("hits", {}).get("hits", ())
                }
                gaps = np.abs(
                    [
                        live.get(doc_id, np.inf) - score
                        for doc_id, score in zip(request.ids, offline.values, strict=True)
                    ]
                )
                if gaps.max(initial=0) > TOLERANCE:
                    raise RerankError(
                        f'For "{request.query}", "{name}" gives {request.ids[int(gaps.argmax())]} another '
                        "score live than here. If the index is being written to, check again. Otherwise run "
                        "`rerank deploy`."
                    )
                n_scores += len(gaps)
        if self._scorers and not n_scores:
            raise RerankError("No query had a hit, so nothing was compared. Give one with --query.")
        return f"{n_scores:,} live scores equal the offline ones."

    def _sample_queries(self) -> list[str]:
        """Return the first words of a few documents."""
        fields = list(fields_in(self._config.require("first_stage"))) or ["*"]
        search = {"size": N_QUERIES, "_source": False, "fields": fields, "search_pipeline": "_none"}
        (reply,) = self._cluster.search_each([search], keep=["hits.hits.fields"])
        found = [
            hit["fields"].get(fields[0]) or next(iter(hit["fields"].values()))
            for hit in reply.get("hits", {}).get("hits", ())
        ]
        return [" ".join(str(values[0]).split()[:3])[:40] for values in found]
