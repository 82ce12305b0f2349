"""Read a behaviour log from files or from a cluster's indexes."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from rerank_server.core.errors import RerankError
from rerank_trainer.clicks.formats import records_in
from rerank_trainer.clicks.log import ClickLog
from rerank_trainer.datasets.input_files import decode, kind_of, open_bytes, read_bytes
from rerank_trainer.datasets.table_files import read_json

if TYPE_CHECKING:
    from rerank_trainer.cluster.connection import Cluster

_BLOCK_BYTES = 1 << 20
_JSON_LINES = re.compile(rb"(?!\s*\[)(.*\n){0,2}\{.*\}[ \r]*\n")


def read_click_files(
    paths: Sequence[Path], progress: Callable[[int], None] = lambda n_bytes: None
) -> ClickLog:
    """Read UBI's or Metarank's JSON, gzipped or not. docs/clicks.md lists the shapes."""
    return ClickLog.of((str(path), records_in(_documents(path, progress))) for path in map(Path, paths))


def read_click_indexes(cluster: "Cluster", indexes: Sequence[str]) -> ClickLog:
    """Read all of the UBI queries and events in `indexes`."""
    from rerank_trainer.cluster.scan import scan

    def documents(index: str) -> Iterator[tuple[str, Any]]:
        for hit in scan(cluster, index, {"_source": {"excludes": ["query"]}}):  # the search body is large
            yield f'document "{hit["_id"]}"', hit

    return ClickLog.of((index, records_in(documents(index))) for index in indexes)


def _documents(path: Path, progress: Callable[[int], None]) -> Iterator[tuple[str, Any]]:
    if _JSON_LINES.match(read_bytes(path, _BLOCK_BYTES)):
        return _lines(path, progress)
    if kind_of(path) != "json":
        raise RerankError(f"{path} is not JSON. Export UBI's or Metarank's events as JSON Lines.")
    documents, lines = read_json(path, None)
    progress(path.stat().st_size)
    places = (f"line {lines[n]}" if lines else f"record {n + 1}" for n in range(len(documents)))
    return zip(places, documents, strict=True)


def _lines(path: Path, progress: Callable[[int], None]) -> Iterator[tuple[str, Any]]:
    """Stream the file. A line that is not JSON gives None, since logs are often cut off mid-line."""
    number, n_bytes, parse = 0, 0, msgspec.json.Decoder().decode
    with open_bytes(path) as stream:
        while block := stream.read(_BLOCK_BYTES) + stream.readline():
            before, n_bytes = n_bytes, os.lseek(stream.fileno(), 0, os.SEEK_CUR)  # on disk, even if gzipped
            progress(n_bytes - before)
            for line in decode(block).removesuffix("\n").split("\n"):
                number += 1
                try:
                    yield f"line {number}", parse(line)
                except (msgspec.DecodeError, RecursionError):
                    if line.strip():
                        yield f"line {number}", None
