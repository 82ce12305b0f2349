"""Snapshots and the key that hides users' ids, in OpenSearch. Reads by id do not wait for a refresh."""

import hashlib
import os
from functools import partial
from typing import Any

import msgspec

from rerank_server.experiments.replicas.indexes import Indexes
from rerank_server.experiments.store import Snapshot

# The key has an index of its own, so that a role or a copy can have the log without it.
STATE, KEY = "state", "key"


class _Entry(msgspec.Struct):
    """`tag` is new with each write. A `moved` one came from a SQLite log, and no server has replaced it."""

    name: str
    tag: str
    content: bytes = b""
    moved: bool = False


class _Found(msgspec.Struct):
    revision: int = msgspec.field(name="_version")
    entry: _Entry = msgspec.field(name="_source")


class State:
    def __init__(self, indexes: Indexes) -> None:
        self._indexes = indexes
        self._known: dict[str, tuple[str, Snapshot]] = {}

    def snapshot(self, name: str) -> Snapshot:
        """A policy can take megabytes, so one that is known is not fetched again."""
        if known := self._known.get(name):
            found = self._get(STATE, name, _source_excludes="content")
            if found and found.entry.tag == known[0]:
                return known[1]
        if not (found := self._get(STATE, name)):
            return Snapshot()
        self._known[name] = found.entry.tag, (snapshot := Snapshot(found.revision, found.entry.content))
        return snapshot

    def publish(self, name: str, snapshot: Snapshot, *, moved: bool = False) -> bool:
        """The engine takes a revision only if it is above the one that it has."""
        entry = _Entry(name, os.urandom(8).hex(), snapshot.content, moved)
        return self._put(STATE, entry, version=snapshot.revision, version_type="external")

    def has_own(self, name: str) -> bool:
        """Whether a server has published it here."""
        found = self._get(STATE, name, _source_excludes="content")
        return bool(found and not found.entry.moved)

    def secret(self) -> bytes | None:
        found = self._get(KEY, KEY)
        return found.entry.content if found else None

    def agree_on_secret(self, proposal: bytes) -> bytes:
        """Return the first that any writer proposed."""
        while not (secret := self.secret()):
            self._put(KEY, _Entry(KEY, "", proposal), op_type="create")
        return secret

    def _get(self, part: str, name: str, **params: Any) -> _Found | None:
        path = f"/{self._indexes.name(part)}/_doc/{_id(name)}"
        found = self._indexes.call("GET", path, schema=_Found, allowed=(404,), **params)
        return None if found == 404 else found

    def _put(self, part: str, entry: _Entry, **params: Any) -> bool:
        create = partial(self._indexes.create, part, 1, {"name": {"type": "keyword", "ignore_above": 8000}})
        return self._indexes.put(part, _id(entry.name), entry, create, **params)


def _id(name: str) -> str:
    """Ids are short and go in a path, and names may be anything."""
    return hashlib.sha256(name.encode()).hexdigest()
