"""The `opensearch` section of rerank.yaml."""

from pathlib import Path
from typing import Literal

from pydantic import Field, SecretStr

from rerank_server.core.settings import Section


class AwsConfig(Section):
    region: str
    service: Literal["es", "aoss"] = "es"


class OpenSearchConfig(Section):
    url: str = Field("http://localhost:9200", pattern=r"^https?://[^/]+")
    index: str = Field(min_length=1)
    username: str | None = None
    password: SecretStr = SecretStr("")
    ca_cert: Path | None = Field(None, description="Certificates to trust, in place of the system's.")
    client_cert: Path | None = None
    client_key: Path | None = None
    aws: AwsConfig | None = Field(None, description="Sign requests with AWS SigV4.")
