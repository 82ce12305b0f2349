"""The one way that kernels are compiled."""

import hashlib
import re
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
import numpy as np

_OWN_IMPORT = re.compile(r"^from (rerank_[\w.]+) import", re.MULTILINE)


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compile with numba: no GIL, no checks on division, and cached on disk where a folder is writable."""
    if function is None:
        return partial(kernel, **options)
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, **options}
    try:
        compiled = numba.njit(function, cache=True, **options)
    except RuntimeError:  # a read-only install without a home folder
        return numba.njit(function, **options)
    # numba watches the kernel's own file only, so after an upgrade it would run the old code of a callee.
    compiled._cache._cache_file._source_stamp = _fingerprint(function.__module__)
    return compiled


# Allocates nothing, and so counts no references: threads that share arrays would fight over the counters.
lean_kernel = partial(kernel, _nrt=False)
# Called by other kernels only. Without a Python wrapper it compiles in a fraction of the time.
inner_kernel = partial(lean_kernel, no_cpython_wrapper=True, forceinline=False)


def read_only(array: np.ndarray) -> np.ndarray:
    """A kernel compiles again for an array that cannot be written, and those from the wire cannot."""
    if array.flags.writeable:
        array = array.view()
        array.flags.writeable = False
    return array


@cache
def _fingerprint(module: str) -> str:
    """Hash a module's source with that of the project's modules that it imports."""
    source = Path(str(sys.modules[module].__file__)).read_text(encoding="utf-8")
    imported = [name for name in _OWN_IMPORT.findall(source) if name in sys.modules]
    return hashlib.sha256("".join([source, *map(_fingerprint, imported)]).encode()).hexdigest()
