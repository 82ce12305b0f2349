"""Copies a SQLite log to OpenSearch, so that its experiments go on where they were."""

import itertools
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, get_args

from rerank_server.config import Config
from rerank_server.core.errors import RerankError
from rerank_server.experiments.assignment import Split, split_name
from rerank_server.experiments.replicas.records import Parcel
from rerank_server.experiments.replicas.spool import SHIPMENT_BYTES
from rerank_server.experiments.replicas.store import OpenSearchStore
from rerank_server.experiments.settings import SharedStoreConfig
from rerank_server.experiments.sqlite_store import SqliteStore, key_path
from rerank_server.experiments.store import Kind, Snapshot

_ADVICE = "Give a new events.store.index, and migrate before any replica starts."


def migrate_log(path: Path, config: Config, progress: Callable[[int], None]) -> dict[str, Any]:
    """A store that has another key or other phases is refused, since the two logs could not be joined."""
    if not isinstance(settings := config.log.store, SharedStoreConfig):
        raise RerankError(f"{config.path}, events.store: name the new store first, as {{index: rerank-log}}.")
    if not (path.is_file() and path.stat().st_size):
        raise RerankError(f"There is no event log at {path}. Give the file that events.store used to name.")
    with closing(SqliteStore(path)) as source, closing(config.open_store()) as target:
        assert isinstance(target, OpenSearchStore)
        # Read before the records, so that no policy has learned from a search that stays behind.
        snapshots = {name: source.snapshot(name) for name in source.snapshot_names()}
        _check_phases(snapshots, target, path)
        _copy_key(source, target, settings, snapshots)
        copied = {kind: _copy(source, target, kind, progress) for kind in get_args(Kind)}
        n_new = sum(
            not target.state.has_own(name) and target.state.publish(name, snapshot, moved=True)
            for name, snapshot in snapshots.items()
        )
    return {
        "store": target.title,
        "copied": copied | {"snapshots": {"n_read": len(snapshots), "n_new": n_new}},
    }


def _splits(snapshots: dict[str, Snapshot]) -> dict[str, Split]:
    found = {name: each.decoded(Split) for name, each in snapshots.items() if name.startswith(split_name(""))}
    return {name: split for name, split in found.items() if split}


def _check_phases(snapshots: dict[str, Snapshot], target: OpenSearchStore, path: Path) -> None:
    for name, ours in _splits(snapshots).items():
        if theirs := target.snapshot(name).decoded(Split):
            shorter, longer = (ours, theirs) if target.state.has_own(name) else (theirs, ours)
            if longer.phases[: len(shorter.phases)] != shorter.phases:
                raise RerankError(
                    f'The event log {target.title} has other phases of "{name.partition("/")[2]}" '
                    f"than {path} has. {_ADVICE}"
                )


def _copy_key(
    source: SqliteStore, target: OpenSearchStore, settings: SharedStoreConfig, snapshots: dict[str, Snapshot]
) -> None:
    if not (file := key_path(source.path)).exists():
        if any(split.phases[-1].parts.get("the log's key") for split in _splits(snapshots).values()):
            raise RerankError(f"{file} is missing, and users' hashes depend on it. Put it beside the log.")
        return  # the first logs had no key
    secret = source.secret()
    if settings.key:
        if settings.key.get_secret_value().encode() != secret:
            raise RerankError(
                f"events.store.key is not the key of {source.path}. Set it to the text in {file}."
            )
    elif target.state.agree_on_secret(secret) != secret:
        raise RerankError(f"The event log {target.title} has another key than {file}. {_ADVICE}")


def _copy(
    source: SqliteStore, target: OpenSearchStore, kind: Kind, progress: Callable[[int], None]
) -> dict[str, int]:
    n_read = n_new = 0
    for parcels in _shipments(source, kind):
        n_new += target.records.deliver(parcels)
        progress(n_records := sum(parcel.lines.count(b"\n") for parcel in parcels))
        n_read += n_records
    return {"n_read": n_read, "n_new": n_new}


def _shipments(source: SqliteStore, kind: Kind) -> Iterator[list[Parcel]]:
    """A serial is made of a write's place in its millisecond and its content, so each run gives the same."""
    parcels, size = [], 0
    for stored_ms, same_time in itertools.groupby(source.read(kind), lambda batch: batch.stored_ms):
        for at, (_, lines) in enumerate(same_time):
            if lines:
                parcels.append(Parcel(kind, stored_ms, at << 32 | zlib.crc32(lines), lines))
            if (size := size + len(lines)) >= SHIPMENT_BYTES:
                yield parcels
                parcels, size = [], 0
    if parcels:
        yield parcels
