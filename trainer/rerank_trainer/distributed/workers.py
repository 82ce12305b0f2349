"""A number of workers on a Ray cluster, and independent tasks on them."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from rerank_server.core.errors import RerankError
from rerank_trainer.distributed.errors import WorkerError

# How often a piece of work is begun again after its worker is lost.
N_RETRIES = 3

_open = deque[object](maxlen=1)


@dataclass(frozen=True)
class Workers:
    """Made by `ray_workers`. `note` tells the user of a loss."""

    n_workers: int
    n_threads: int
    timeout_s: float
    note: Callable[[str], None]

    def share(self, value: object) -> Any:
        """Send a value once. What is returned stands for it among the arguments of `starmap`."""
        return ray.put(value)

    def starmap(self, function: Callable[..., Any], jobs: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        """Yield `function(*job)` for each job in order, with as many running as there are workers."""
        task, waiting, begun = _call.options(num_cpus=self.n_threads), iter(jobs), deque[Any]()
        try:
            while True:
                running = ray.wait(list(begun), num_returns=len(begun), timeout=0)[1] if begun else []
                # Results that wait behind a slow one take memory, so there is a limit to them too.
                room = min(self.n_workers - len(running), 4 * self.n_workers - len(begun))
                new = [task.remote(function, *job) for job in itertools.islice(waiting, room)]
                begun += new
                if not begun:
                    return
                if begun[0] in running + new:
                    self._wait(running + new)
                else:
                    with plain_errors():
                        result = ray.get(begun.popleft())
                    yield result
        finally:
            for unfinished in begun if ray.is_initialized() else ():
                ray.cancel(unfinished)

    def _wait(self, tasks: list[Any]) -> None:
        """Ray itself would wait for ever for a node that has room."""
        had_room_at = time.monotonic()
        while not ray.wait(tasks, timeout=1)[0]:
            if any(
                node["Alive"] and node["Resources"].get("CPU", 0) >= self.n_threads for node in ray.nodes()
            ):
                had_room_at = time.monotonic()
            elif time.monotonic() - had_room_at > self.timeout_s:
                raise self.no_room()

    @contextmanager
    def places(self) -> Iterator[PlacementGroup]:
        """Reserve room for all workers at once, on as many nodes as there are."""
        group = placement_group([{"CPU": self.n_threads}] * self.n_workers, "SPREAD")
        try:
            if not group.wait(min(self.timeout_s, 5)):
                self.note(f"Waiting for room for {self.n_workers} Ray workers.")
                if self.timeout_s <= 5 or not group.wait(self.timeout_s - 5):
                    raise self.no_room()
            yield group
        finally:
            remove_placement_group(group)

    def no_room(self) -> WorkerError:
        return WorkerError(
            f"After {self.timeout_s:g} s, the Ray cluster has no room for {self.n_workers} workers of "
            f"{self.n_threads} CPU each. It has {ray.cluster_resources().get('CPU', 0):g} CPU in all. "
            "Add nodes, lower --ray-workers or --threads, or raise --ray-timeout."
        )


@ray.remote(max_retries=N_RETRIES)
def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def keep_open(user: object) -> None:
    """Text models stay loaded while something uses them. This spares a worker's next task the loading."""
    _open.append(user)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Let a worker's message through as it is, and put Ray's own failures in a sentence."""
    try:
        yield
    except RayError as error:
        cause = error.cause if isinstance(error, RayTaskError) else error
        raise (cause if isinstance(cause, RerankError) else failure(cause)) from None


def failure(error: BaseException) -> WorkerError:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    if missing := [line for line in lines if "No module named" in line]:
        return WorkerError(
            f"A Ray worker failed: {missing[-1]}. Install this release with the ray extra on every node."
        )
    return WorkerError(
        f"A Ray worker failed: {type(error).__name__}: {lines[0][:300].rstrip('.')}. "
        "Check the nodes' memory and Ray's logs, and run again."
    )
