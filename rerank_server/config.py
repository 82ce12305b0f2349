"""rerank.yaml."""

import datetime
import os
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PrivateAttr, TypeAdapter
from ruamel.yaml import YAML, YAMLError

from rerank_server.core.clock import now_ms
from rerank_server.core.cluster_settings import OpenSearchConfig
from rerank_server.core.errors import RerankError, suggest
from rerank_server.core.features.definitions import AnyDefinition
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.model import Model
from rerank_server.core.phrases import OTHER_TYPE, Phrases
from rerank_server.core.request import FieldKind
from rerank_server.core.server_settings import ServerConfig
from rerank_server.core.settings import Name, Section, Weights
from rerank_server.core.templates import QueryTemplate
from rerank_server.core.validation import validated
from rerank_server.experiments.settings import EventsConfig, ExperimentConfig, SharedStoreConfig
from rerank_server.experiments.sqlite_store import SqliteStore
from rerank_server.experiments.store import EventStore
from rerank_server.objectives.settings import ObjectivesConfig
from rerank_server.scoring.first_stage import FIRST_STAGE
from rerank_server.scoring.scorer import Scorer
from rerank_server.scoring.sources import ModelSource, Surroundings, fields_read_by, load_models, load_scorers

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 2**20, 200_000, 64
Address = Annotated[str, Field(pattern=r"^[^\s,]+:\d+$")]


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


class PipelineConfig(Section):
    name: Name | None = Field(None, description="INDEX-rerank by default.")
    window: int = Field(100, ge=1, le=1000, description="How many of the top hits are reranked.")
    timeout_ms: int = Field(200, ge=1, le=60_000, description="How long a search waits for the server.")
    server_address: (
        Annotated[
            list[Address],
            Field(min_length=1),
            BeforeValidator(_as_list, json_schema_input_type=str | list[str]),
        ]
        | None
    ) = Field(None, description="Where nodes reach the server, or several; its own host:port by default.")
    http_url: str | None = Field(
        None,
        pattern=r"^https?://[^/@\s]+(/\S*)?$",
        description="Deploy stock processors that call this URL, in place of the plugin.",
    )


class Config(Section):
    version: Literal[1] = 1
    opensearch: OpenSearchConfig | None = None
    first_stage: QueryTemplate | None = Field(None, description="The query that your application sends.")
    features: dict[Name, AnyDefinition] = Field({})
    models: dict[Name, ModelSource] = Field({}, description="The first one answers searches that name none.")
    query_types: dict[Name, Phrases] = Field({}, description="Kinds of query, by the phrases that mark them.")
    objectives: ObjectivesConfig = ObjectivesConfig()
    weights: Weights | None = Field(None, description="For every search, when there is no experiment.")
    events: EventsConfig | None = Field(None, description="An experiment has the defaults without it.")
    experiment: ExperimentConfig | None = None
    pipeline: PipelineConfig = PipelineConfig()
    releases: str | None = Field(None, min_length=1, description="A folder or URL that replicas follow.")
    server: ServerConfig = ServerConfig()
    _path: Path = PrivateAttr(Path("rerank.yaml"))
    _site: Path | None = PrivateAttr(None)

    @property
    def path(self) -> Path:
        return self._path

    @property
    def site(self) -> Path:
        """The config's path as the event log and certificates count from it: a release has only models."""
        return self._site or self._path

    @cached_property
    def feature_set(self) -> FeatureSet:
        return FeatureSet(self.features, self.path.parent)

    @property
    def pipeline_name(self) -> str:
        index = re.sub(r"[^\w.-]+", "-", self.require("opensearch").index).strip("-")
        return self.pipeline.name or f"{index}-rerank"

    def require(self, section: str) -> Any:
        if not (value := getattr(self, section)):
            raise RerankError(f"{self.path}: this needs the `{section}` section. Add it.")
        return value

    def resolve(self, path: Path) -> Path:
        """Paths count from the config's folder."""
        return self.path.parent / path.expanduser()

    @property
    def fields_to_read(self) -> list[tuple[str, tuple[str, FieldKind]]]:
        """The document fields that the shard must send, each after the key that asks for it."""
        features = [
            (f"features.{name}", read) for name, kind in self.features.items() for read in kind.all_reads()
        ]
        models = [
            (f"models.{name}", read)
            for name, each in self.models.items()
            for read in fields_read_by(each, self.path.parent)
        ]
        return [(where, read) for where, read in features + models + self.objectives.fields_to_read if read]

    @property
    def log(self) -> EventsConfig:
        return self.events or EventsConfig()

    def open_store(self, clock: Callable[[], int] | None = None) -> EventStore:
        """`clock` is a simulation's."""
        if isinstance(store := self.log.store, Path):
            return SqliteStore(self.site.parent / store.expanduser(), clock or now_ms)
        from rerank_server.core.cluster import Connection  # which takes a while to import
        from rerank_server.experiments.replicas.store import OpenSearchStore

        spool = self.site.parent / (store.spool or Path(f"{store.index}.spool")).expanduser()
        return OpenSearchStore(Connection(store.cluster(self.opensearch), self.site), store, spool, clock)

    @property
    def surroundings(self) -> Surroundings:
        return Surroundings(self.path, self.feature_set, self.pipeline.window, self.first_stage)

    def load_models(self) -> dict[str, Model]:
        return load_models(self._model_sources, self.surroundings)

    def load_scorers(self) -> dict[str, Scorer]:
        return load_scorers(self._model_sources, self.surroundings)

    @property
    def _model_sources(self) -> dict[str, ModelSource]:
        """Weights can blend the engine's own score, with no model."""
        return self.models if self.weights or self.events or self.experiment else self.require("models")


def load_config(path: str | os.PathLike[str], site: Path | None = None) -> Config:
    path = Path(path)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise RerankError(f"{path}: a config may hold at most {MAX_BYTES // 2**20} MiB.")
        parser = YAML(typ="safe", pure=True)
        parser.max_depth = MAX_DEPTH
        written = parser.load(path.read_bytes())
    except OSError as error:
        raise RerankError(
            f"{path}: cannot read the config: {error.strerror}. Name it with --config."
        ) from error
    except (YAMLError, TypeError, ValueError, RecursionError) as error:
        if isinstance(error, RerankError):
            raise
        raise RerankError(_describe_yaml_error(path, error)) from None
    config = validated(
        TypeAdapter(Config), _plain(written or {}, f"{path}, ", iter(range(MAX_VALUES)), 0), str(path)
    )
    config._path, config._site = path, site
    if FIRST_STAGE in config.models:
        raise RerankError(
            f"{path}, models.{FIRST_STAGE}: this name is built in, for the engine's own score. "
            "Choose another."
        )
    try:
        config.feature_set  # noqa: B018
    except RerankError as error:
        raise RerankError(f"{path}, {error}") from None
    for key, problem in _loose_ends(config):
        raise RerankError(f"{path}, {key}: {problem}")
    return config


def _loose_ends(config: Config) -> Iterator[tuple[str, str]]:
    """Yield each key that names what another section lacks. Weights wait for the models, which have heads."""
    models, types = [*config.models, FIRST_STAGE], [*config.query_types, OTHER_TYPE]
    if config.weights and config.experiment:
        yield "weights", "an experiment's arms have weights of their own. Move these to an arm."
    if config.events and config.events.ubi_index and not config.opensearch:
        yield "events.ubi_index", "this needs the `opensearch` section. Add it."
    if isinstance(store := config.log.store, SharedStoreConfig):
        if not (config.opensearch or "url" in store.model_fields_set):
            yield "events.store", "this needs a `url`, or the `opensearch` section. Add one."
        read = {
            "events.ubi_index": config.log.ubi_index,
            "opensearch.index": config.opensearch and config.opensearch.index,
        }
        for key, patterns in read.items() if "url" not in store.model_fields_set else ():
            if any(fnmatchcase(f"{store.index}_events", each) for each in str(patterns or "").split(",")):
                yield "events.store.index", f"{key} would read the log's own indexes. Choose another name."
    for name in freshness.by_query_type if (freshness := config.objectives.freshness) else ():
        if config.query_types and name not in types:
            yield f"objectives.freshness.by_query_type.{name}", f"no such query type. {suggest(name, types)}"
    for name, arm in config.experiment.arms.items() if config.experiment else ():
        if arm.model and arm.model not in models:
            yield (
                f"experiment.arms.{name}.model",
                f'no model is named "{arm.model}". {suggest(arm.model, models)}',
            )
        if arm.bandit and len(arm.bandit.choices_over(config.objectives.names)) < 2:
            yield (
                f"experiment.arms.{name}.bandit",
                "there is nothing to choose. Add `choices` or `objectives`.",
            )


def _describe_yaml_error(path: Path, error: Exception) -> str:
    """Never quotes the line, which may hold a secret."""
    mark = getattr(error, "problem_mark", None)
    problem = str(getattr(error, "problem", None) or getattr(error, "reason", error)).partition(
        " with value "
    )[0]
    where = f"{path}, line {mark.line + 1}" if mark else path
    advice = 'Check the indents, and put quotes around "{{query}}" and "${NAME}".'
    return f"{where}: this is not valid YAML: {problem}. {advice}"


def _plain(value: Any, where: str, budget: Iterator[int], depth: int) -> Any:
    """Return JSON values, with `${NAME}` read from the environment. The budget stops runaway aliases."""

    def variable(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise RerankError(f"{where[:-1]}: the environment variable {match[1]} is not set.")
        return os.environ[match[1]]

    if next(budget, None) is None or depth > MAX_DEPTH:
        raise RerankError(f"{where[:200]} is past the limit of {MAX_VALUES} values or {MAX_DEPTH} levels.")
    if isinstance(value, dict):
        if not all(isinstance(key, str | int) for key in value):
            raise RerankError(f'{where[:-1]}: a key here is not text. Put quotes around "{{{{query}}}}".')
        return {
            str(key): _plain(inner, f"{where}{key}.", budget, depth + 1)
            for key, inner in value.items()
            if inner is not None or depth
        }
    if isinstance(value, list):
        return [_plain(inner, where, budget, depth + 1) for inner in value]
    if isinstance(value, str):
        return re.sub(r"\$\{(\w+)\}", variable, value)
    return value.isoformat() if isinstance(value, datetime.date) else value
