"""Open a user's file, gzipped or not, and tell its kind from its first bytes."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from rerank_server.core.errors import RerankError

Kind = Literal["parquet", "excel", "json", "letor", "trec", "delimited"]

_FIRST_LINE = re.compile(r"(?:\A|[\r\n])[ \t]*([^#\s][^\r\n]*)")
_TEXT_KINDS: dict[Kind, str] = {
    "json": r'\{\s*("|\}|$)|\[\s*([\[\]{]|$)',
    "letor": r"[-+.\d]\S*\s+(?i:qid:|\d+:)",
    "trec": r"[^\s,;]+\s+(Q?0|[\d.]+)\s+\S+\s+[-+]?[\d.]+(\s+#.*|\s*)$",
}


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

    return UnicodeDammit(data, user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup or ""


def kind_of(path: Path) -> Kind:
    """Tell the format by content, since suffixes mislead: WANDS's .csv files hold tabs, and .txt is anything."""
    head = read_bytes(path, 1 << 20)
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return "excel"
    if not (first := _FIRST_LINE.search(decode(head))):
        if len(head) == 1 << 20:  # only a LETOR header has a megabyte of comments
            return "letor"
        raise RerankError(f"{path} is empty. Check the step that wrote it.")
    return next((kind for kind, shape in _TEXT_KINDS.items() if re.match(shape, first[1])), "delimited")
