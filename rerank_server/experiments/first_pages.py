"""Finds the first page of a search, so that its other pages get the same weights."""

import msgspec

from rerank_server.core.request import SEARCH_MS
from rerank_server.experiments.store import EventStore, Impression, StoreError

MAX_REMEMBERED = 20_000


class FirstPages:
    """By an impression's `key`, and also by its `user` if it is anonymous."""

    def __init__(self, store: EventStore) -> None:
        self._store = store
        self._recent: dict[int, Impression] = {}
        self._less_recent: dict[int, Impression] = {}

    def remember(self, impression: Impression) -> None:
        self._recent[impression.key] = small = msgspec.structs.replace(impression, query="")
        if small.anonymous:
            self._recent[small.user] = small
        if len(self._recent) > MAX_REMEMBERED // 2:
            self._less_recent, self._recent = self._recent, {}

    def remembered(self, key: int) -> Impression | None:
        """Return this worker's latest, without asking the store."""
        return self._recent.get(key) or self._less_recent.get(key)

    def forget(self, key: int) -> None:
        self._recent.pop(key, None)

    def find(self, key: int, time_ms: int) -> Impression | None:
        """Another worker may have served it, and this one may not have stored it yet."""
        try:
            stored = self._store.first_page(key)
        except StoreError:
            stored = None
        found = [
            each for each in (self.remembered(key), stored) if each and time_ms - each.time_ms < SEARCH_MS
        ]
        return max(found, key=lambda each: each.time_ms, default=None)
