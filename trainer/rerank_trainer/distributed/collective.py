"""Sums arrays across workers, with PyTorch's Gloo."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

# Workers wait this long for the slowest, which may still be reading its rows. Ray notices a dead one sooner.
_PATIENCE = timedelta(hours=12)


class PeerLostError(ConnectionError):
    """Another worker has gone in the middle of a sum."""


class Collective:
    """Construction waits for all workers. Each listens on `host` only, and `store` tells the others."""

    def __init__(self, store: dist.Store, rank: int, n_workers: int, host: str) -> None:
        gloo: Any = dist.ProcessGroupGloo

        def connect() -> Any:
            # Gloo's network thread spins on a lock that the sender holds. If waking lets it push the sender
            # off the core, each sum takes a whole time slice. Threads that are started here never do that.
            with suppress(AttributeError, OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            options = gloo._Options()
            options._devices, options._threads = [gloo.create_device(hostname=host)], 1
            options._timeout = _PATIENCE
            return gloo(store, rank, n_workers, options)

        self._store = store  # Gloo keeps no reference to its Python half
        with ThreadPoolExecutor(1) as pool, _losses():
            self._group = pool.submit(connect).result()

    @classmethod
    def on_ray(cls, name: str, rank: int, n_workers: int) -> "Collective":
        """`name` must be new to the cluster."""
        import ray

        collective = cls(store := _RayStore(name), rank, n_workers, ray.util.get_node_ip_address())
        collective.add(np.zeros(1, np.int32))  # after which everyone has read the addresses
        store.forget()
        return collective

    def add(self, array: np.ndarray) -> None:
        """Replace a contiguous array by its sum over all workers."""
        with _losses():
            self._group.allreduce([torch.from_numpy(array)]).wait()


@contextmanager
def _losses() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLostError(str(error)) from error


class _RayStore(dist.Store):
    """Workers meet in the cluster's own key store. PyTorch's would open a port on every interface."""

    def __init__(self, name: str) -> None:
        from ray.experimental import internal_kv

        super().__init__()
        self._name, self._keys, self._own = name, internal_kv, list[str]()

    def set(self, key: str, value: Any) -> None:
        self._keys._internal_kv_put(key, bytes(value), namespace=self._name)
        self._own.append(key)

    def get(self, key: str) -> bytes:
        while (value := self._keys._internal_kv_get(key, namespace=self._name)) is None:
            time.sleep(0.02)
        return value

    def wait(self, keys: list[str], timeout: object = None) -> None:
        for key in keys:
            self.get(key)

    def forget(self) -> None:
        for key in self._own:
            self._keys._internal_kv_del(key, namespace=self._name)
