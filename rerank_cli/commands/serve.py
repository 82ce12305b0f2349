"""`rerank serve`."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from rerank_cli.commands.judgments import DEFAULT_CONFIG
from rerank_cli.output import JsonFlag, print_json, say


def serve(
    *,
    config: Path | None = None,
    model: Path | None = None,
    host: str | None = None,
    grpc_port: Annotated[int | None, Parameter(validator=validators.Number(gte=0, lte=65535))] = None,
    threads: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=1024))] = 4,
    json: JsonFlag = False,
) -> None:
    """Serve models over gRPC, until SIGINT or SIGTERM.

    Args:
        config: The rerank.yaml whose models to serve.
        model: One model's folder or file, in place of the config's models.
        host: Address to listen on; by default the config's, or else 127.0.0.1.
        grpc_port: Port to listen on; by default the config's, or else 50051. 0 takes a free one.
        threads: How many requests are scored at once.
    """
    from rerank_server.config import Config, load_config
    from rerank_server.reranker import Reranker
    from rerank_server.transport.grpc_server import serving

    settings = Config() if model and not config else load_config(config or DEFAULT_CONFIG)
    reranker = Reranker(model or settings.load_models())
    port = settings.server.grpc_port if grpc_port is None else grpc_port
    with (
        suppress(KeyboardInterrupt),
        serving(reranker, host=host or settings.server.host, port=port, threads=threads) as address,
    ):
        if json:
            print_json({"grpc": address, "models": list(reranker.models)})
        else:
            say(f"Serving {', '.join(reranker.models)} over gRPC at {address}.")
        wait_for_signal()


def wait_for_signal() -> None:
    # A signal that lands on one of gRPC's threads does not wake an endless wait.
    while not threading.Event().wait(0.5):
        pass
