"""`rerank serve`."""

import gc
import signal
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rerank_cli.commands.judgments import DEFAULT_CONFIG
from rerank_cli.commands.server_access import server_settings
from rerank_cli.output import JsonFlag, print_json, say
from rerank_server.core.errors import RerankError

if TYPE_CHECKING:
    pass


def serve(
    *,
    config: Path | None = None,
    model: str | None = None,
    releases: str | None = None,
    host: str | None = None,
    grpc_port: int | None = None,
    http_port: int | None = None,
    workers: int | None = None,
    threads: int | None = None,
    json: JsonFlag = False,
) -> None:
    """Serve models until SIGINT or SIGTERM. SIGHUP loads the config and the models again.

    An option that is left out comes from the config's `server` section.

    Args:
        config: The rerank.yaml whose models to serve.
        model: One model's folder, file or hub name, in place of the config's models.
        releases: Follow the config and models that `rerank deploy` publishes to this folder or URL.
        host: Address to listen on; by default 127.0.0.1. Any other needs a token or mutual TLS.
        grpc_port: By default 50051. 0 takes a free one.
        http_port: Also serve HTTP, on this port.
        workers: Processes that share the ports; by default 1.
        threads: How many requests a worker scores at once; by default 4.
    """
    gc.disable()  # imports leave little garbage, and looking for it delays the start
    from rerank_server.core.shelf import Shelf
    from rerank_server.transport.access import check_exposure
    from rerank_server.transport.logs import log_as_json
    from rerank_server.transport.mirror import Mirror
    from rerank_server.transport.plan import Plan

    if releases and (config or model):
        raise RerankError("--releases brings its own config and models. Leave out --config and --model.")
    config = config or (None if model else DEFAULT_CONFIG)
    flags = {
        "host": host,
        "grpc_port": grpc_port,
        "http_port": http_port,
        "workers": workers,
        "threads": threads,
    }
    log_as_json()
    if releases:
        mirror = Mirror(Shelf(releases), Path.cwd())
        _, settings = mirror.first_usable(lambda fetched: server_settings(fetched, flags, mirror.home))
        plan = Plan(None, None, settings, mirror)
    else:
        plan = Plan(config, model, server_settings(config, flags))
    check_exposure(plan.settings)
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if plan.settings.workers > 1:
        from rerank_server.transport.supervisor import Supervisor

        start: Any = Supervisor
    else:
        from rerank_server.transport.worker import Worker

        start = Worker
    gc.freeze()
    gc.enable()
    server = start(plan)

    def reload() -> None:
        with suppress(RerankError):  # the log has it
            server.reload()

    with suppress(KeyboardInterrupt), server.running() as (grpc, http, models):
        if hasattr(signal, "SIGHUP"):
            signal.signal(signal.SIGHUP, lambda *_: threading.Thread(target=reload, daemon=True).start())
        if json:
            print_json({"grpc": grpc, "http": http, "models": list(models)})
        else:
            say(f"Serving {', '.join(models)} over gRPC at {grpc}{f', and at {http}' if http else ''}.")
        wait_for_signal()


def wait_for_signal() -> None:
    # A signal that lands on one of gRPC's threads does not wake an endless wait.
    while not threading.Event().wait(0.5):
        pass
