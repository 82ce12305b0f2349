"""A bounded cache that is keyed by content, so that an edited text is never mistaken for its old self."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

KEY_BYTES = 16


def content_key(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:KEY_BYTES]


class ContentCache:
    """Forgets what was used longest ago. Safe to share between threads."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._entries: OrderedDict[bytes, Any] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def fetch(self, keys: Sequence[bytes], compute: Callable[[list[int]], Sequence[Any]]) -> list[Any]:
        """Return a value per key. `compute` gets the positions of the absent ones, each key once.

        If it stops early, the keys that it did not reach get None.
        """
        entries = self._entries
        with self._lock:
            found = {key: entries[key] for key in keys if key in entries}
            for key in found:
                entries.move_to_end(key)
        if absent := {key: at for at, key in enumerate(keys) if key not in found}:
            computed = dict(zip(absent, compute(list(absent.values())), strict=False))
            found |= computed
            with self._lock:
                entries.update(computed)
                while len(entries) > self._size:
                    entries.popitem(last=False)
        return list(map(found.get, keys))
