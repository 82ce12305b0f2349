"""Threads that run one kernel in step.

A tree has hundreds of steps of microseconds each, too short to hand out from Python. numba's own thread
pools abort under concurrent use or after a fork. So every thread runs the whole kernel on its own share
of the work, and they meet at barriers.
"""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rerank_server.core.jit import inner_kernel
from rerank_server.core.simd import address

# Each thread's counter has two cache lines to itself.
_SPACING = 16
_SPINS_BEFORE_YIELD = 100_000
_WORD = ir.IntType(64)


def new_barrier(n_threads: int) -> np.ndarray:
    return np.zeros((n_threads, _SPACING), np.int64)


@contextmanager
def team(n_threads: int) -> Iterator[Callable[..., None]]:
    """Yield a function that calls `job(thread, *args)` once on each thread, and waits for all."""
    # The caller's thread only starts the leader: Ctrl-C there cannot leave half a team waiting for the rest.
    with ThreadPoolExecutor(max(n_threads - 1, 1)) as others, ThreadPoolExecutor(1) as leader:

        def lead(job: Callable[..., None], args: tuple[Any, ...]) -> None:
            running = [others.submit(job, thread, *args) for thread in range(1, n_threads)]
            job(0, *args)
            for member in running:
                member.result()

        yield lambda job, *args: leader.submit(lead, job, args).result()


@inner_kernel
def wait_for_all(barrier: np.ndarray, thread: int) -> None:
    arrivals = barrier[thread, 0] + 1
    _publish(barrier, thread * _SPACING, arrivals)
    for other in range(len(barrier)):
        spins = 0
        while _observe(barrier, other * _SPACING) < arrivals:
            spins += 1
            if spins > _SPINS_BEFORE_YIELD:
                _yield_cpu()


@intrinsic
def _publish(_: Any, array: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store_atomic(args[2], address(context, builder, array, args[0], args[1], _WORD), "release", 8)

    return types.none(array, types.intp, types.int64), emit


@intrinsic
def _observe(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(
            address(context, builder, array, args[0], args[1], _WORD), "acquire", 8, typ=_WORD
        )

    return types.int64(array, types.intp), emit


@intrinsic
def _yield_cpu(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
        builder.call(
            cgutils.get_or_insert_function(builder.module, ir.FunctionType(ir.IntType(32), []), name), []
        )

    return types.none(), emit
