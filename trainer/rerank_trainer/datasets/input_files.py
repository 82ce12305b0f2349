"""Open a user's file, gzipped or not, and tell its kind from its first bytes."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Literal

from rerank_server.core.errors import RerankError

Kind = Literal["parquet", "excel", "json", "letor", "trec", "delimited"]

_HEAD_BYTES = 1 << 20
_LINE = re.compile(r"(?:\A|[\r\n])[ \t]*([^#\s][^\r\n]*)")  # neither blank nor a comment
_JSON = re.compile(r'\{\s*("|\}|$)|\[\s*([\[\]{]|$)')
_LETOR = re.compile(r"[-+.\d]\S*\s+(qid:|\d+:)", re.IGNORECASE)
_TREC = re.compile(r"[^\s,;]+\s+(Q0|[\d.]+)\s+\S+\s+[-+]?[\d.]+(\s+#.*|\s*)$")


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedIOBase]:
    """Yield the file's content as a stream. Failures to read it, in the block too, become user errors."""
    try:
        if path.is_fifo():
            raise RerankError(f"{path} is a pipe, which can be read only once. Save it to a file first.")
        with path.open("rb") as stream:
            yield gzip.GzipFile(fileobj=stream) if stream.peek(2).startswith(b"\x1f\x8b") else stream
    except (OSError, EOFError, zlib.error) as error:
        raise RerankError(f"{path}: cannot read: {getattr(error, 'strerror', None) or error}.") from error


def read_bytes(path: Path, limit: int = -1) -> bytes:
    with open_bytes(path) as stream:
        return stream.read(limit)


def decode(data: bytes) -> str:
    """Return the text of UTF-8, of any Unicode form with a byte-order mark, or else of Windows-1252."""
    from bs4.dammit import UnicodeDammit

    return (data and UnicodeDammit(data, user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup) or ""


def kind_of(path: Path) -> Kind:
    """Tell the format by content, since suffixes mislead: a .txt file may hold any of them."""
    head = read_bytes(path, _HEAD_BYTES)
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return "excel"
    if not (lines := [match[1] for match in islice(_LINE.finditer(decode(head)), 10)]):
        if len(head) == _HEAD_BYTES:  # only a LETOR header has a megabyte of comments
            return "letor"
        raise RerankError(f"{path} is empty. Check the step that wrote it.")
    if _JSON.match(lines[0]) or re.search(r"\.(nd)?jsonl?(\.gz)?$", path.name.lower()):
        return "json"
    # One line proves little: the title "Round 2 of 3" has the shape of qrels.
    if sum(bool(_LETOR.match(line)) for line in lines) >= len(lines) / 2 and not _is_table(lines):
        return "letor"
    if _TREC.match(lines[0]) and sum(bool(_TREC.match(line)) for line in lines) >= len(lines) / 2:
        return "trec"
    return "delimited"


def _is_table(lines: list[str]) -> bool:
    """Tell a header above rows like "3<TAB>qid:7<TAB>p1" from a stray line above LETOR rows."""
    return not _LETOR.match(lines[0]) and lines[0].count("\t") == lines[-1].count("\t") > 0
