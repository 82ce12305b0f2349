"""A real Ray cluster of two nodes on this machine, on loopback."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rerank_trainer.distributed.connecting import private_settings


@contextmanager
def two_nodes(object_store_megabytes: int = 200) -> Iterator[Any]:
    """Yield the cluster, with this process connected. Each node has one CPU and its own object store."""
    with private_settings():
        import ray
        from ray.cluster_utils import Cluster

        cluster, node = Cluster(), {"num_cpus": 1, "object_store_memory": object_store_megabytes * 2**20}
        try:
            cluster.add_node(include_dashboard=False, no_monitor=True, **node)
            cluster.add_node(**node)
            ray.init(cluster.address, log_to_driver=False, logging_level=logging.CRITICAL)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def killing(cluster: Any, title: str, after: int) -> tuple[Callable[[int], None], list[int]]:
    """Return a progress function that kills the second node's worker once, and the rounds at which it did."""
    counts, killed = [], []

    def progress(n_rounds: int) -> None:
        counts.append(n_rounds)
        if sum(counts) >= after and not killed:
            (victim,) = processes_of(next(iter(cluster.worker_nodes)), title)
            victim.kill()
            killed.append(sum(counts))

    return progress, killed


def processes_of(node: Any, title: str) -> list[Any]:
    """Return a node's workers whose title holds this text."""
    import psutil  # which comes with Ray

    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    found = []
    for child in raylet.children(recursive=True):
        try:
            if title in " ".join(child.cmdline()):
                found.append(child)
        except psutil.Error:
            continue
    return found
