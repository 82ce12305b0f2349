"""The server's settings as the verbs see them, and how they call a server."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cyclopts import Parameter

if TYPE_CHECKING:
    from rerank_server.client import Client
    from rerank_server.core.server_settings import ServerConfig

TOKEN_VARIABLE = "RERANK_TOKEN"


@Parameter(name="*", group="Calling a server that has TLS")
@dataclass(frozen=True, kw_only=True)
class ServerAccess:
    """The token comes from the config, or RERANK_TOKEN.

    Attributes:
        server_ca_cert: Authorities to trust; by default the usual public ones.
        client_cert: A certificate and its key, for mutual TLS.
    """

    server_ca_cert: Path | None = None
    client_cert: tuple[Path, Path] | None = None

    def client(self, config: Path, address: str, timeout_ms: float = 5000) -> "Client":
        from rerank_server.client import Client

        settings = server_settings(config, {})
        token, tls = settings.plain_token, self.server_ca_cert or bool(settings.tls)
        return Client(address, timeout_ms=timeout_ms, token=token, tls=tls, client_cert=self.client_cert)


DEFAULT_ACCESS = ServerAccess()


def server_settings(config: Path | None, flags: dict[str, Any], home: Path | None = None) -> "ServerConfig":
    """Flags win over the config, and the config's token over the environment's."""
    from pydantic import TypeAdapter

    from rerank_server.config import load_config
    from rerank_server.core.server_settings import ServerConfig
    from rerank_server.core.validation import validated

    written = dict(load_config(config).server.resolved(home or config.parent)) if config else {}
    written["token"] = written.get("token") or os.environ.get(TOKEN_VARIABLE) or None
    given = {name: value for name, value in flags.items() if value is not None}
    return validated(TypeAdapter(ServerConfig), written | given, "The server's options")
