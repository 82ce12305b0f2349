"""What `rerank serve` was asked for, in a form that a new process can be given."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rerank_server.core.server_settings import ServerConfig
from rerank_server.transport.mirror import Mirror


@dataclass(frozen=True)
class Plan:
    """Serve `model`, a path or a hub name, or what the `mirror` fetches, or else the config's models."""

    config: Path | None
    model: str | None
    settings: ServerConfig
    mirror: Mirror | None = None


class Listening(NamedTuple):
    """`models` holds each model's version by name."""

    grpc: str
    http: str | None
    models: dict[str, str]
