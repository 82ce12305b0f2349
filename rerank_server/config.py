"""rerank.yaml."""

import datetime
import os
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PrivateAttr, SecretStr, TypeAdapter
from ruamel.yaml import YAML, YAMLError

from rerank_server.core.errors import RerankError
from rerank_server.core.features.definitions import AnyDefinition
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.model import Model
from rerank_server.core.request import FieldKind
from rerank_server.core.server_settings import ServerConfig
from rerank_server.core.templates import QueryTemplate
from rerank_server.core.validation import validated
from rerank_server.scoring.first_stage import FIRST_STAGE
from rerank_server.scoring.scorer import Scorer
from rerank_server.scoring.sources import ModelSource, Surroundings, fields_read_by, load_models, load_scorers

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 2**20, 200_000, 64

Name = Annotated[str, Field(pattern=r"^[\w][\w.-]*$")]


class _Section(BaseModel, extra="forbid", frozen=True, coerce_numbers_to_str=True):
    pass


class AwsConfig(_Section):
    region: str
    service: Literal["es", "aoss"] = "es"


class OpenSearchConfig(_Section):
    url: str = Field("http://localhost:9200", pattern=r"^https?://[^/]+")
    index: str = Field(min_length=1)
    username: str | None = None
    password: SecretStr = SecretStr("")
    ca_cert: Path | None = Field(None, description="Certificates to trust, in place of the system's.")
    client_cert: Path | None = None
    client_key: Path | None = None
    aws: AwsConfig | None = Field(None, description="Sign requests with AWS SigV4.")


class PipelineConfig(_Section):
    name: Name | None = Field(None, description="INDEX-rerank by default.")
    window: int = Field(100, ge=1, le=1000, description="How many of the top hits are reranked.")
    timeout_ms: int = Field(200, ge=1, le=60_000, description="How long a search waits for the server.")
    server_address: str | None = Field(
        None, pattern=r"^\S+:\d+$", description="Where nodes reach the server; its own host:port by default."
    )


class Config(_Section):
    version: Literal[1] = 1
    opensearch: OpenSearchConfig | None = None
    first_stage: QueryTemplate | None = Field(None, description="The query that your application sends.")
    features: dict[Name, AnyDefinition] = {}
    models: dict[Name, ModelSource] = Field({}, description="The first one answers searches that name none.")
    pipeline: PipelineConfig = PipelineConfig()
    server: ServerConfig = ServerConfig()
    _path: Path = PrivateAttr(Path("rerank.yaml"))

    @property
    def path(self) -> Path:
        return self._path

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
        return [(where, read) for where, read in features + models if read]

    @property
    def surroundings(self) -> Surroundings:
        return Surroundings(self.path, self.feature_set, self.pipeline.window, self.first_stage)

    def load_models(self) -> dict[str, Model]:
        return load_models(self.require("models"), self.surroundings)

    def load_scorers(self) -> dict[str, Scorer]:
        return load_scorers(self.require("models"), self.surroundings)


def load_config(path: str | os.PathLike[str]) -> Config:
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
    config._path = path
    if FIRST_STAGE in config.models:
        raise RerankError(
            f"{path}, models.{FIRST_STAGE}: this name is built in, for the engine's own score. "
            "Choose another."
        )
    try:
        config.feature_set  # noqa: B018
    except RerankError as error:
        raise RerankError(f"{path}, {error}") from None
    return config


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
