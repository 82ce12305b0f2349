"""Random numbers as hashes of where they are used, so that they do not depend on the threads or workers."""

import numpy as np

from rerank_server.core.jit import inner_kernel

_STEP = np.uint64(0x9E3779B97F4A7C15)


@inner_kernel
def draw(seed: int, place: int) -> np.int64:
    """Return 63 random bits, which may seed further draws. This is SplitMix64's mixer."""
    bits = np.uint64(seed) + np.uint64(place + 1) * _STEP
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(1))


@inner_kernel
def shifted(seed: int, n_places: int) -> np.int64:
    """Return the seed that draws at each place what `seed` draws `n_places` later."""
    return np.int64(np.uint64(seed) + np.uint64(n_places) * _STEP)


@inner_kernel
def as_share(bits: int) -> np.float32:
    """Spread the low 24 bits evenly over 0 to 1."""
    return np.float32(bits & 0xFFFFFF) * np.float32(2.0**-24)
