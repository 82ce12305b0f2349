"""What each user did on their latest visit, in a table of fixed size."""

import zlib

import numpy as np

KINDS = ("new", "browsed", "clicked", "bought")
_SLOT_BITS, _TAG_BITS = 20, 14


class UserHistory:
    """A slot holds a kind and part of its user's hash. A user whose slot another has taken is new again."""

    def __init__(self, packed: bytes = b"") -> None:
        self._slots = np.frombuffer(zlib.decompress(packed), "<u2") if packed else np.zeros(0, "<u2")

    def of(self, user: int) -> str:
        held = int(self._slots[user % 2**_SLOT_BITS]) if len(self._slots) else 0
        return KINDS[held % 4 if held // 4 == (user >> _SLOT_BITS) % 2**_TAG_BITS else 0]

    def packed_with(self, users: np.ndarray, kinds: np.ndarray) -> bytes:
        """Return the table with these distinct users' kinds, which are positions in KINDS."""
        slots = self._slots.copy() if len(self._slots) else np.zeros(2**_SLOT_BITS, "<u2")
        slots[users % 2**_SLOT_BITS] = (users >> _SLOT_BITS) % 2**_TAG_BITS * 4 + kinds
        return zlib.compress(slots.tobytes(), 1)
