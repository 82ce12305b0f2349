"""What `rerank serve` was asked for, in a form that a new process can be given."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rerank_server.core.server_settings import ServerConfig


@dataclass(frozen=True)
class Plan:
    """Serve `model`, a path or a hub name, or else the config's models."""

    config: Path | None
    model: str | None
    settings: ServerConfig


class Listening(NamedTuple):
    """`models` holds each model's version by name."""

    grpc: str
    http: str | None
    models: dict[str, str]
