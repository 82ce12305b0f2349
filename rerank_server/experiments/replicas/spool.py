"""Where a machine's records wait for the cluster, with what it needs to start while the cluster is down."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from rerank_server.experiments.replicas.records import WRITE_SECONDS, Parcel
from rerank_server.experiments.sqlite_file import SqliteFile
from rerank_server.experiments.store import Kind, Snapshot, StoreError

SHIPMENT_BYTES = 2**20
# A claim only saves work: what two workers both send is stored once.
_CLAIM_SECONDS = WRITE_SECONDS + 5


class Spool(SqliteFile):
    TITLE, SETTING, APPLICATION_ID = "spool", "events.store.spool", int.from_bytes(b"RRsp")
    SCHEMA = (
        "CREATE TABLE parcels (id INTEGER PRIMARY KEY AUTOINCREMENT, kind TEXT, stored_ms INT, lines BLOB)",
        "CREATE INDEX parcels_by_time ON parcels (stored_ms)",
        "CREATE TABLE claims (id INTEGER PRIMARY KEY, seconds REAL)",
        "CREATE TABLE kept (name TEXT PRIMARY KEY, revision INTEGER, content BLOB)",
        "CREATE TABLE own (id INTEGER, log TEXT, promised_ms INTEGER)",
    )

    def __init__(self, path: Path, log: str, max_bytes: int, clock: Callable[[], int]) -> None:
        super().__init__(path)
        self._max_bytes, self._clock = max_bytes, clock
        with self._writing() as database:
            database.execute(
                "INSERT INTO own SELECT ?, ?, -1 WHERE NOT EXISTS (SELECT 1 FROM own)",
                (secrets.randbits(31), log),
            )
            database.execute("DELETE FROM claims")  # their workers may have been killed
        ((self.id, owner),) = self._query("SELECT id, log FROM own")
        if owner != log:
            self.close()
            raise StoreError(f'{path} is the spool of the log "{owner}". Name a new file in {self.SETTING}.')

    def put(self, kind: Kind, lines: bytes) -> None:
        with self._writing() as database:
            (n_bytes,) = database.execute(
                "SELECT (page_count - freelist_count) * page_size "
                "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
            ).fetchone()
            if n_bytes + len(lines) > self._max_bytes:
                raise StoreError(
                    f"The spool {self.path} is full. Bring the event log's cluster back, "
                    "or raise events.store.max_spool_mb."
                )
            database.execute(
                "INSERT INTO parcels SELECT NULL, ?, max(?, promised_ms + 1), ? FROM own",
                (kind, self._clock(), lines),
            )

    def promise(self) -> int:
        """Return a time up to which nothing waits, and none will be stamped even if the clock goes back."""
        with self._writing() as database:
            database.execute("UPDATE own SET promised_ms = ?", (until_ms := self.sent_until_ms(),))
        return until_ms

    def sent_until_ms(self) -> int:
        ((oldest_ms, promised_ms),) = self._query(
            "SELECT (SELECT min(stored_ms) FROM parcels), promised_ms FROM own"
        )
        now_ms = self._clock()
        return int(max(promised_ms, min(now_ms, now_ms if oldest_ms is None else oldest_ms) - 1))

    def n_waiting(self) -> int:
        return int(self._query("SELECT count(*) FROM parcels")[0][0])

    @contextmanager
    def shipment(self) -> Iterator[list[Parcel]]:
        """Yield the oldest parcels that no other worker is sending. They leave if the block succeeds."""
        parcels = self._claim() if self._query("SELECT 1 FROM parcels LIMIT 1") else {}
        tables = ["claims"]
        try:
            yield list(parcels.values())
            tables.append("parcels")
        finally:
            if parcels:
                with self._writing() as database:
                    for table in tables:
                        database.executemany(f"DELETE FROM {table} WHERE id = ?", zip(parcels))

    def _claim(self) -> dict[int, Parcel]:
        statement = "SELECT * FROM parcels WHERE id NOT IN (SELECT id FROM claims) ORDER BY id"
        parcels, size, seconds = {}, 0, time.time()
        with self._writing() as database:
            database.execute("DELETE FROM claims WHERE abs(? - seconds) > ?", (seconds, _CLAIM_SECONDS))
            with closing(database.execute(statement)) as rows:
                for row, kind, stored_ms, lines in rows:
                    parcels[row] = Parcel(kind, stored_ms, self.id << 32 | row % 2**32, lines)
                    if (size := size + len(lines)) >= SHIPMENT_BYTES:
                        break
            database.executemany("INSERT INTO claims VALUES (?, ?)", ((row, seconds) for row in parcels))
        return parcels

    def expire(self, before_ms: int) -> None:
        with self._writing() as database:
            database.execute("DELETE FROM parcels WHERE stored_ms < ?", (before_ms,))

    def kept(self, name: str) -> Snapshot:
        found = self._query("SELECT revision, content FROM kept WHERE name = ?", name)
        return Snapshot(*found[0]) if found else Snapshot()

    def keep(self, name: str, snapshot: Snapshot, *, replaces: bool = True) -> None:
        with self._writing() as database:
            database.execute(
                f"INSERT OR {'REPLACE' if replaces else 'IGNORE'} INTO kept VALUES (?, ?, ?)",
                (name, *snapshot),
            )
