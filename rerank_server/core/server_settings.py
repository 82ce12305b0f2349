"""The `server` section of rerank.yaml."""

from pydantic import BaseModel, Field


class ServerConfig(BaseModel, extra="forbid", frozen=True, coerce_numbers_to_str=True):
    host: str = "127.0.0.1"
    grpc_port: int = Field(50051, ge=0, le=65535)
    http_port: int | None = Field(None, ge=0, le=65535, description="Without it, there is no HTTP.")
    workers: int = Field(1, ge=1, le=256, description="Processes that share the ports.")
    threads: int = Field(4, ge=1, le=1024, description="How many requests a worker scores at once.")
