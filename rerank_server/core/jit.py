"""The one way that kernels are compiled."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compile with numba: no GIL, no checks on division, and cached on disk where a folder is writable.

    numba's cache notices edits to the kernel's own file only. Keep a kernel and all that it calls in one
    file, or delete `__pycache__` after editing a callee.
    """
    if function is None:
        return partial(kernel, **options)
    options = {"nogil": True, "error_model": "numpy", **options}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # a read-only install without a home folder
        return numba.njit(function, **options)
