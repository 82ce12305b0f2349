"""Joins a Ray cluster, or starts a private one on this machine."""

import logging
import os
import secrets
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any
from unittest.mock import patch
from urllib.parse import urlsplit

from rerank_server.core.cpus import usable_cpus
from rerank_server.core.errors import RerankError
from rerank_trainer.extras import require

if TYPE_CHECKING:
    from rerank_trainer.distributed.workers import Workers

_MOST_THREADS = 16
# One for the process, since Ray reads it only once.
_TOKEN = secrets.token_hex(32)


@contextmanager
def ray_workers(
    n_workers: int | None = None,
    address: str | None = None,
    *,
    n_threads: int | None = None,
    timeout_s: float = 120,
    note: Callable[[str], None] = lambda text: None,
) -> Iterator["Workers"]:
    """Yield workers for `RunOptions`. If this process is connected to Ray already, they are on that cluster.

    Args:
        n_workers: By default one for each node.
        address: "HOST:PORT" of a cluster's head, or "auto". Without it, a private Ray runs during the block.
        n_threads: Of each worker. By default the workers share the cores evenly.
        timeout_s: How long to wait for the cluster to have room, at the start and after a loss.
    """
    require("ray")
    n_threads = n_threads if n_threads and n_threads > 0 else None
    with ExitStack() as stack:
        if address is None:
            stack.enter_context(private_settings())
        import ray

        from rerank_trainer.distributed.workers import Workers

        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            if address is None:
                n_workers = n_workers or 1
                n_threads = n_threads or _fair_share([usable_cpus()], n_workers)
                _init("local", num_cpus=n_workers * n_threads, include_dashboard=False)
            else:
                _check_reachable(address)
                _init(address)
        nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        nodes = list(filter(None, nodes)) or [1]  # an autoscaler may have started none yet
        n_workers = n_workers or len(nodes)
        workers = Workers(n_workers, n_threads or _fair_share(nodes, n_workers), timeout_s, note)
        with workers.places():  # so that no work is begun that could never end
            pass
        yield workers


@contextmanager
def private_settings() -> Iterator[None]:
    """A Ray that is first imported and started in this block talks to this machine and this user alone."""
    settings = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this binds every port to loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # by default any other busy program would starve the workers
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or _TOKEN,
    }
    with patch.dict(os.environ, settings):
        from ray._private import ray_constants
        from ray._private.node import Node

        # With the dashboard and usage statistics off, this process would do one thing only: ask the clouds'
        # metadata addresses where it is running. Ray has no setting to leave it out.
        with patch.object(Node, "start_api_server"), patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
            yield


def _init(address: str, **options: Any) -> None:
    import ray

    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL, **options)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        reason = " ".join(str(error).split())[:300].rstrip(".")
        if address == "local":
            raise RerankError(f"Ray did not start: {reason}. Or leave out --ray-workers.") from error
        raise RerankError(
            f"Cannot join the Ray cluster at {address}: {reason}. Run this on one of its nodes, with the "
            "same versions of Python and Ray."
        ) from error
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # Ray's own would exit without saving a checkpoint


def _check_reachable(address: str) -> None:
    """Ray itself would try for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        if "://" in address or not parts.hostname or not parts.port:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except ValueError:
        raise RerankError(
            f'--ray-address is "{address}"; expected auto, or the HOST:PORT of the head, as given to '
            "`ray start --address`. From outside the cluster, use `ray job submit`."
        ) from None
    except OSError as error:
        raise RerankError(
            f"No Ray cluster answers at {address}: {error.strerror or error}. Check --ray-address."
        ) from error


def _fair_share(cores_by_node: list[int], n_workers: int) -> int:
    """Return the threads that each worker can have, since all go at the pace of the slowest.

    >>> _fair_share([8, 8], 2), _fair_share([8, 8], 3), _fair_share([2, 16], 2), _fair_share([2], 3)
    (8, 4, 8, 1)
    """
    fitting = (n for n in range(_MOST_THREADS, 0, -1) if sum(c // n for c in cores_by_node) >= n_workers)
    return next(fitting, 1)
