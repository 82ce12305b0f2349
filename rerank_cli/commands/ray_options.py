"""The flags that spread a verb's work over Ray."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from rerank_cli.output import note

if TYPE_CHECKING:
    from rerank_trainer.distributed.log_shards import LogShards
    from rerank_trainer.distributed.workers import Workers


@Parameter(name="*", group="Ray (needs the ray extra)")
@dataclass(frozen=True, kw_only=True)
class RayOptions:
    """Without either of the first two, the work stays in this process.

    Attributes:
        ray_workers: Share the work among this many workers; with --ray-address, by default one for each node.
        ray_address: HOST:PORT of a Ray cluster's head, or auto. Without it, a private Ray starts here.
        ray_timeout: Seconds to wait for the cluster to have room, at the start and after a worker is lost.
    """

    ray_workers: Annotated[int | None, Parameter(validator=validators.Number(gte=1, lte=4096))] = None
    ray_address: str | None = None
    ray_timeout: Annotated[float, Parameter(validator=validators.Number(gt=0, lte=10**6))] = 120

    @contextmanager
    def workers(self, n_threads: int | None = None) -> "Iterator[Workers | None]":
        """Print results after the block. Inside it, stdout goes to stderr, since Ray reports losses there."""
        if self.ray_workers is None and self.ray_address is None:
            yield None
            return
        from rerank_trainer.distributed.connecting import ray_workers

        found = ray_workers(
            self.ray_workers, self.ray_address, n_threads=n_threads, timeout_s=self.ray_timeout, note=note
        )
        with redirect_stdout(sys.stderr), found as workers:
            yield workers


DEFAULT_RAY = RayOptions()


@contextmanager
def log_shards(workers: "Workers | None") -> "Iterator[LogShards | None]":
    """Logged features can be read inside the block. If it fails, they are kept for the next run."""
    if workers is None:
        yield None
        return
    from rerank_trainer.distributed.log_shards import LogShards

    yield (shards := LogShards(workers))
    shards.forget()
