"""The `server` section of rerank.yaml."""

import ipaddress
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, Field, SecretStr, field_validator

SHORTEST_TOKEN = 16


class TlsConfig(BaseModel, extra="forbid", frozen=True):
    cert: Path = Field(description="The server's certificate chain, as PEM.")
    key: Path
    client_ca: Path | None = Field(None, description="Admit only callers with a certificate from this CA.")


class ServerConfig(BaseModel, extra="forbid", frozen=True, coerce_numbers_to_str=True):
    host: str = "127.0.0.1"
    grpc_port: int = Field(50051, ge=0, le=65535)
    http_port: int | None = Field(None, ge=0, le=65535, description="Without it, there is no HTTP.")
    workers: int = Field(1, ge=1, le=256, description="Processes that share the ports.")
    threads: int = Field(4, ge=1, le=1024, description="The most requests that a worker scores at once.")
    queue: int = Field(64, ge=0, le=100_000, description="How many more may wait; the rest are refused.")
    token: SecretStr | None = Field(None, description="Callers must send it as a bearer token.")
    tls: TlsConfig | None = None

    @field_validator("token")
    @classmethod
    def _fits_a_header(cls, token: SecretStr | None) -> SecretStr | None:
        text = "" if token is None else token.get_secret_value()
        if token is not None and (len(text) < SHORTEST_TOKEN or not all("!" <= each <= "~" for each in text)):
            raise ValueError(f"use at least {SHORTEST_TOKEN} ASCII characters, without spaces")
        return token

    @property
    def plain_token(self) -> str | None:
        return self.token.get_secret_value() if self.token else None

    @property
    def checks_callers(self) -> bool:
        return bool(self.token or (self.tls and self.tls.client_ca))

    def resolved(self, folder: Path) -> "ServerConfig":
        """Count the paths from `folder`."""
        if not self.tls:
            return self
        paths = {name: path and folder / path.expanduser() for name, path in self.tls}
        return self.model_copy(update={"tls": TlsConfig(**paths)})


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host.lower() == "localhost"


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
