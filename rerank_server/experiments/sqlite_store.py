"""The event store for one machine: a SQLite file that all workers share.

A row holds one write's records as JSON Lines. That costs a worker about a microsecond a record, and lets a
report hand whole rows to a parser.
"""

import os
import secrets
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, get_args

import msgspec

from rerank_server.core.events import Event
from rerank_server.experiments.store import (
    FOREVER_MS,
    FORMAT_VERSION,
    Batch,
    Impression,
    Kind,
    Loss,
    Snapshot,
    StoreError,
)

_APPLICATION_ID = int.from_bytes(b"RRnk")
_BUSY_SECONDS, _FIRST_PAGE_MS, _BATCHES_AT_ONCE = 10, 3_600_000, 200
_KEY_BYTES = 16
_SCHEMA = (
    *(
        f"CREATE TABLE {kind} (id INTEGER PRIMARY KEY, stored_ms INTEGER, lines BLOB)"
        for kind in get_args(Kind)
    ),
    *(f"CREATE INDEX {kind}_by_time ON {kind} (stored_ms)" for kind in get_args(Kind)),
    "CREATE TABLE first_pages (key INTEGER PRIMARY KEY, batch INTEGER)",
    "CREATE TABLE snapshots (name TEXT PRIMARY KEY, revision INTEGER, content BLOB)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_encode, _decode_impression = msgspec.json.Encoder().encode_lines, msgspec.json.Decoder(Impression).decode


def now_ms() -> int:
    return time.time_ns() // 10**6


class SqliteStore:
    """An `EventStore`. A new file is for its owner alone, since it holds users' queries."""

    def __init__(self, path: Path, clock: Callable[[], int] = now_ms) -> None:
        self.path, self._clock = path, clock
        # Readers have a connection of their own, so that a later page never waits for a commit.
        self._write_lock, self._read_lock = threading.Lock(), threading.Lock()
        with self._explained():
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                path.touch(0o600, exist_ok=False)
            self._writer, self._reader = (
                sqlite3.connect(path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False)
                for _ in range(2)
            )
            self._prepare()

    def _prepare(self) -> None:
        if not self._query("SELECT name FROM sqlite_schema"):
            with self._writing() as database:
                for statement in (
                    () if database.execute("SELECT 1 FROM sqlite_schema").fetchall() else _SCHEMA
                ):
                    database.execute(statement)
        if self._query("PRAGMA application_id") != [(_APPLICATION_ID,)]:
            raise StoreError(f"{self.path} is some other database. Name a new file in events.store.")
        if self._query("PRAGMA user_version")[0][0] > FORMAT_VERSION:
            raise StoreError(f"{self.path} was written by a later release. Upgrade rerank-server.")
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:  # this one statement does not wait its turn when workers start together
            try:
                self._writer.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        self._writer.execute("PRAGMA synchronous = FULL")
        self._writer.execute("PRAGMA secure_delete = ON")  # or expired queries would stay in free pages
        self._writer.execute(f"PRAGMA journal_size_limit = {2**26}")

    def secret(self) -> bytes:
        """It has a file of its own, so that a copy of the log gives no way to test guesses at an id."""
        path = key_path(self.path)
        with self._explained():
            if not path.exists():
                with self._writing():  # one worker at a time
                    if not path.exists():
                        _write_key(path)
            if len(secret := path.read_bytes().strip()) < 2 * _KEY_BYTES:
                raise StoreError(f"{path} is cut short. Restore it, or delete it to start a new phase.")
            return secret

    def add_impressions(self, impressions: Sequence[Impression]) -> None:
        keys = msgspec.json.encode([key for each in impressions for key in _keys(each)]).decode()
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
        return self._writer.execute(statement, (self._clock(), _encode(records))).lastrowid

    def first_page(self, key: int) -> Impression | None:
        found = self._query("SELECT lines FROM first_pages JOIN impressions ON id = batch WHERE key = ?", key)
        mark = b":%d," % key
        candidates = (
            _decode_impression(line)
            for (lines,) in found
            for line in lines.split(b"\n")[::-1]
            if mark in line
        )
        return next((each for each in candidates if key in _keys(each)), None)

    def read(self, kind: Kind, after_ms: int = -1, until_ms: int = FOREVER_MS) -> Iterator[Batch]:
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
            return self._clock() - 1

    def snapshot(self, name: str) -> Snapshot:
        found = self._query("SELECT revision, content FROM snapshots WHERE name = ?", name)
        return Snapshot(*found[0]) if found else Snapshot()

    def publish(self, name: str, content: bytes, replacing: int) -> bool:
        statement = (
            "INSERT INTO snapshots VALUES (?1, ?2 + 1, ?3) "
            "ON CONFLICT (name) DO UPDATE SET revision = ?2 + 1, content = ?3 WHERE revision = ?2"
        )
        with self._writing() as database:
            return bool(database.execute(statement, (name, replacing, content)).rowcount)

    def expire(self, before_ms: int) -> None:
        with self._writing() as database:
            database.execute(
                "DELETE FROM first_pages WHERE batch <= "
                "(SELECT id FROM impressions WHERE stored_ms < ? ORDER BY stored_ms DESC, id DESC LIMIT 1)",
                (max(before_ms, self._clock() - _FIRST_PAGE_MS),),
            )
        for kind in get_args(Kind):
            old = f"SELECT id FROM {kind} WHERE stored_ms < ? LIMIT {_BATCHES_AT_ONCE}"
            while self._query(old, before_ms):  # a little at a time, so that other writers get their turn
                with self._writing() as database:
                    database.execute(f"DELETE FROM {kind} WHERE id IN ({old})", (before_ms,))

    def close(self) -> None:
        with self._write_lock, self._read_lock:
            self._reader.close()
            self._writer.close()

    def _query(self, statement: str, *values: Any) -> list[Any]:
        with self._read_lock, self._explained():
            return self._reader.execute(statement, values).fetchall()

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._write_lock, self._explained(), self._writer:
            self._writer.execute("BEGIN IMMEDIATE")
            yield self._writer

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            cause = getattr(error, "strerror", None) or str(error).rstrip(".")
            raise StoreError(
                f"Cannot use the event log {self.path}: {cause}. Check the disk, and events.store."
            ) from error


def key_path(log: Path) -> Path:
    return log.with_name(f"{log.name}-key")


def _write_key(path: Path) -> None:
    draft = path.with_name(f"{path.name}.new")
    draft.touch(0o600)
    with draft.open("w") as file:
        print(secrets.token_hex(_KEY_BYTES), file=file, flush=True)
        os.fsync(file.fileno())
    draft.replace(path)


def _keys(impression: Impression) -> tuple[int, ...]:
    if impression.page_of or impression.left_out or impression.fallback:
        return ()
    return (impression.key, impression.user) if impression.anonymous else (impression.key,)
