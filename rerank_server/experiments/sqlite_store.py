"""The event store for one machine: a SQLite file that all workers share.

A row holds one write's records as JSON Lines. That costs a worker about a microsecond a record, and lets a
report hand whole rows to a parser.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import msgspec

from rerank_server.core.clock import now_ms
from rerank_server.core.events import Event
from rerank_server.experiments.chores import Chore
from rerank_server.experiments.sqlite_file import SqliteFile
from rerank_server.experiments.store import (
    EVERYTHING,
    FIRST_PAGE_MS,
    FOREVER_MS,
    SECRET_CHARACTERS,
    Batch,
    Impression,
    Kind,
    Loss,
    Only,
    Replica,
    Snapshot,
    StoreError,
    first_page_keys,
    new_secret,
)

_BATCHES_AT_ONCE = 200
_encode, _decode_impression = msgspec.json.Encoder().encode_lines, msgspec.json.Decoder(Impression).decode


class SqliteStore(SqliteFile):
    """An `EventStore`."""

    TITLE, SETTING, APPLICATION_ID = "event log", "events.store", int.from_bytes(b"RRnk")
    SCHEMA = (
        *(
            f"CREATE TABLE {kind} (id INTEGER PRIMARY KEY, stored_ms INTEGER, lines BLOB)"
            for kind in get_args(Kind)
        ),
        *(f"CREATE INDEX {kind}_by_time ON {kind} (stored_ms)" for kind in get_args(Kind)),
        "CREATE TABLE first_pages (key INTEGER PRIMARY KEY, batch INTEGER)",
        "CREATE TABLE snapshots (name TEXT PRIMARY KEY, revision INTEGER, content BLOB)",
    )

    def __init__(self, path: Path, clock: Callable[[], int] = now_ms) -> None:
        super().__init__(path)
        self.now_ms = clock

    def secret(self) -> bytes:
        """It has a file of its own, so that a copy of the log gives no way to test guesses at an id."""
        path = key_path(self.path)
        with self._explained():
            if not path.exists():
                with self._writing():  # one worker at a time
                    if not path.exists():
                        _write_key(path)
            if len(secret := path.read_bytes().strip()) < SECRET_CHARACTERS:
                raise StoreError(f"{path} is cut short. Restore it, or delete it to start a new phase.")
            return secret

    known_secret = secret

    def add_impressions(self, impressions: Sequence[Impression]) -> None:
        keys = msgspec.json.encode([key for each in impressions for key in first_page_keys(each)]).decode()
        with self._writing() as database:
            batch = self._insert("impressions", impressions)
            database.execute("REPLACE INTO first_pages SELECT value, ? FROM json_each(?)", (batch, keys))

    def add_events(self, events: Sequence[Event]) -> None:
        with self._writing():
            self._insert("events", events)

    def add_loss(self, loss: Loss) -> None:
        with self._writing():
            self._insert("losses", [loss])

    def _insert(self, kind: Kind, records: Sequence[Any]) -> int | None:
        statement = f"INSERT INTO {kind} (stored_ms, lines) VALUES (?, ?)"
        return self._writer.execute(statement, (self.now_ms(), _encode(records))).lastrowid

    def first_page(self, key: int) -> Impression | None:
        found = self._query("SELECT lines FROM first_pages JOIN impressions ON id = batch WHERE key = ?", key)
        mark = b":%d," % key
        candidates = (
            _decode_impression(line)
            for (lines,) in found
            for line in lines.split(b"\n")[::-1]
            if mark in line
        )
        return next((each for each in candidates if key in first_page_keys(each)), None)

    def read(
        self, kind: Kind, after_ms: int = -1, until_ms: int = FOREVER_MS, only: Only = EVERYTHING
    ) -> Iterator[Batch]:
        statement = (
            f"SELECT stored_ms, id, lines FROM {kind} WHERE stored_ms BETWEEN ?1 AND ?3 "
            f"AND (stored_ms > ?1 OR id > ?2) ORDER BY stored_ms, id LIMIT {_BATCHES_AT_ONCE}"
        )
        last = (after_ms, FOREVER_MS)
        while rows := self._query(statement, *last, until_ms):
            last = rows[-1][:2]
            yield from (Batch(stored_ms, lines) for stored_ms, _, lines in rows)

    def settled_ms(self) -> int:
        with self._writing():  # writers read the clock while they hold this lock
            return self.now_ms() - 1

    def sent_until_ms(self) -> int:
        return self.now_ms() - 1

    def snapshot(self, name: str) -> Snapshot:
        found = self._query("SELECT revision, content FROM snapshots WHERE name = ?", name)
        return Snapshot(*found[0]) if found else Snapshot()

    known_snapshot = snapshot

    def snapshot_names(self) -> list[str]:
        return [name for (name,) in self._query("SELECT name FROM snapshots ORDER BY name")]

    def publish(self, name: str, content: bytes, replacing: int) -> bool:
        statement = (
            "INSERT INTO snapshots VALUES (?1, ?2 + 1, ?3) "
            "ON CONFLICT (name) DO UPDATE SET revision = ?2 + 1, content = ?3 WHERE revision = ?2"
        )
        with self._writing() as database:
            return bool(database.execute(statement, (name, replacing, content)).rowcount)

    def leads(self, task: str) -> bool:
        return True

    def replicas(self) -> list[Replica]:
        return []

    def chores(self, settings: Callable[[], Mapping[str, str]]) -> list[Chore]:
        return []

    def expire(self, before_ms: int) -> None:
        with self._writing() as database:
            database.execute(
                "DELETE FROM first_pages WHERE batch <= "
                "(SELECT id FROM impressions WHERE stored_ms < ? ORDER BY stored_ms DESC, id DESC LIMIT 1)",
                (max(before_ms, self.now_ms() - FIRST_PAGE_MS),),
            )
        for kind in get_args(Kind):
            old = f"SELECT id FROM {kind} WHERE stored_ms < ? LIMIT {_BATCHES_AT_ONCE}"
            while self._query(old, before_ms):  # a little at a time, so that other writers get their turn
                with self._writing() as database:
                    database.execute(f"DELETE FROM {kind} WHERE id IN ({old})", (before_ms,))


def key_path(log: Path) -> Path:
    return log.with_name(f"{log.name}-key")


def _write_key(path: Path) -> None:
    draft = path.with_name(f"{path.name}.new")
    draft.touch(0o600)
    with draft.open("w") as file:
        print(new_secret().decode(), file=file, flush=True)
        os.fsync(file.fileno())
    draft.replace(path)
