"""Lets a kernel add up whole numbers with the other workers of a run, without leaving the kernel.

A link is an int64 array that holds the address of a C function, which sums the first words of a buffer
across the workers. On one machine the address is 0.
"""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from rerank_server.core.jit import inner_kernel
from rerank_trainer.lambdamart.team import wait_for_all

_ADDRESS, _FIRST_MEMBER, _IS_BROKEN = range(3)


class Peers(NamedTuple):
    """A worker's place in a run.

    Attributes:
        n_threads: The most that a worker has.
        add: Replaces an array by its sum over all workers, once each has called it.
    """

    rank: int
    n_workers: int
    n_threads: int
    add: Callable[[np.ndarray], None]


class Link:
    """Must outlive the kernels that are given its `array`."""

    def __init__(self, peers: Peers | None, words: np.ndarray) -> None:
        self.array = array = np.zeros(3, np.int64)
        self._errors = errors = list[BaseException]()
        if peers is None:
            return

        def add(n_words: int) -> None:
            try:
                if not errors:
                    peers.add(words[:n_words])
            except BaseException as error:  # which cannot pass through a kernel
                errors.append(error)
                array[_IS_BROKEN] = True

        self._function = ctypes.CFUNCTYPE(None, ctypes.c_int64)(add)
        array[_ADDRESS] = ctypes.cast(self._function, ctypes.c_void_p).value or 0
        array[_FIRST_MEMBER] = peers.rank * peers.n_threads

    def check(self) -> None:
        """Raise what broke the link, if anything has."""
        for error in self._errors:
            raise error


@inner_kernel(forceinline=True)
def has_peers(link: np.ndarray) -> bool:
    return link[_ADDRESS] != 0


@inner_kernel(forceinline=True)
def own_row(link: np.ndarray, thread: int) -> int:
    """Return a thread's number among those of all workers."""
    return link[_FIRST_MEMBER] + thread


@inner_kernel
def add_up(thread: int, n_words: int, link: np.ndarray, barrier: np.ndarray) -> bool:
    """Sum the words that the threads have written across the workers, and return whether that worked."""
    wait_for_all(barrier, thread)
    if thread == 0:
        _call(link[_ADDRESS], n_words)
    wait_for_all(barrier, thread)
    return not link[_IS_BROKEN]


@inner_kernel
def gather(thread: int, table: np.ndarray, link: np.ndarray, words: np.ndarray, barrier: np.ndarray) -> bool:
    """Wait until an int64 table holds every thread's `own_row`, and return whether that worked."""
    wait_for_all(barrier, thread)
    if not has_peers(link):
        return True
    if thread == 0:
        width, first = table.shape[1], link[_FIRST_MEMBER]
        for at in range(table.size):  # the other workers add zeros, so the halves come back as they are
            value = table[at // width, at % width] if 0 <= at // width - first < len(barrier) else 0
            words[2 * at], words[2 * at + 1] = value >> 32, value
        _call(link[_ADDRESS], 2 * table.size)
        for at in range(table.size):
            high, low = np.int64(words[2 * at]), np.int64(words[2 * at + 1])
            table[at // width, at % width] = high << 32 | low & 0xFFFFFFFF
    wait_for_all(barrier, thread)
    return not link[_IS_BROKEN]


@intrinsic
def _call(_: Any, address: Any, argument: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        function = ir.FunctionType(ir.VoidType(), [ir.IntType(64)])
        builder.call(builder.inttoptr(args[0], function.as_pointer()), [args[1]])

    return types.none(types.int64, types.int64), emit
