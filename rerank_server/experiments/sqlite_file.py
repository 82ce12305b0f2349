"""A SQLite file that one machine's workers share, and that survives a crash."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rerank_server.experiments.store import FORMAT_VERSION, StoreError

_BUSY_SECONDS = 10


class SqliteFile:
    """A new file is for its owner alone, since it holds users' queries."""

    TITLE: str
    SETTING: str
    APPLICATION_ID: int
    SCHEMA: Sequence[str]

    def __init__(self, path: Path) -> None:
        self.path = path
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
                if not database.execute("SELECT 1 FROM sqlite_schema").fetchall():
                    for statement in self.SCHEMA:
                        database.execute(statement)
                    database.execute(f"PRAGMA application_id = {self.APPLICATION_ID}")
                    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        if self._query("PRAGMA application_id") != [(self.APPLICATION_ID,)]:
            raise StoreError(f"{self.path} is some other database. Name a new file in {self.SETTING}.")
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
                f"Cannot use the {self.TITLE} {self.path}: {cause}. Check the disk, and {self.SETTING}."
            ) from error
