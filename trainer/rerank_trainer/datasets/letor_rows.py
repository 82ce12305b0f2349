"""Parse a LETOR or libsvm file into rows, a block at a time on several threads."""

import codecs
import io
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_trainer.datasets import letor_kernel as scanner
from rerank_trainer.datasets.input_files import decode, open_bytes

BLOCK_BYTES = 4 << 20
N_THREADS = min(os.cpu_count() or 1, 8)
# A matrix may have this many cells whatever the file holds; a larger one has to be at least 1% full.
FREE_CELLS = 1 << 28

_TOKEN = re.compile(rb"[^\x00- #]*")
_ADVICE = {
    scanner.BAD_ENTRY: 'is not an entry. A row looks like "2 qid:7 1:0.5 2:13 # comment"',
    scanner.INDEX_TOO_LARGE: f"is past the limit of {scanner.MAX_INDEX:,} features. Number them from 1",
    scanner.REPEATED_INDEX: "repeats a feature of its row. Keep one of the two",
}


@dataclass(frozen=True)
class LetorRows:
    """A file's rows in its own order. A row without a qid or a comment has an empty one.

    Attributes:
        first_index: The file's number for column 0 of `features`: 0 or 1.
        n_entries: The values that the file spells out.
        header: The lines that hold only a comment.
    """

    features: np.ndarray
    first_index: int
    n_entries: int
    labels: np.ndarray
    lines: np.ndarray
    qids: np.ndarray
    comments: list[str]
    header: list[str]


@dataclass(frozen=True)
class _Block:
    n_lines: int
    lines: np.ndarray
    labels: np.ndarray
    qids: bytes
    comments: bytes
    header: bytes
    used_indexes: np.ndarray
    ends: np.ndarray
    indexes: np.ndarray
    values: np.ndarray


class _BadTokenError(Exception):
    """Raised by a block, which does not know the number of its first line."""

    def __init__(self, text: bytes, position: int, advice: str) -> None:
        super().__init__(f'"{decode(_token(text, position)[:40])}" {advice}.')
        self.line = len(text[: position + 1].splitlines())


def read_rows(path: Path) -> LetorRows:
    blocks: deque[_Block] = deque()
    with ThreadPoolExecutor(N_THREADS) as pool:
        try:
            for scanned in _scan_ahead(path, pool):
                blocks.append(scanned.result())
        except _BadTokenError as error:
            line = sum(block.n_lines for block in blocks) + error.line
            raise RerankError(f"{path}, line {line}: {error}") from None
        if not (n_rows := sum(len(block.labels) for block in blocks)):
            raise RerankError(f"{path} has no rows. Check the step that wrote it.")
        used = np.concatenate([block.used_indexes for block in blocks])
        first, last = int(used.min(initial=1)), int(used.max(initial=0))
        n_entries = sum(len(block.values) for block in blocks)
        if n_rows * last > max(FREE_CELLS, 100 * n_entries):
            raise RerankError(
                f"{path}: {n_rows:,} rows of {last:,} features, under 1% of them present, are too sparse to "
                "hold as a matrix. Number the features from 1 without gaps."
            )
        lines_before = np.cumsum([0, *(block.n_lines for block in blocks)])
        rows = LetorRows(
            features=np.zeros((n_rows, last + 1 - first), np.float32),
            first_index=first,
            n_entries=n_entries,
            labels=np.concatenate([block.labels for block in blocks]),
            lines=np.concatenate([block.lines + lines_before[n] for n, block in enumerate(blocks)]),
            qids=np.array(_texts(block.qids for block in blocks), dtype=object),
            comments=_texts(block.comments for block in blocks),
            header=_texts(block.header for block in blocks),
        )
        # Each block is let go as its rows are written, so the blocks and the matrix are never both whole.
        row, writes = 0, []
        while blocks:
            block = blocks.popleft()
            writes.append(
                pool.submit(
                    scanner.scatter, block.ends, block.indexes, block.values, first, rows.features[row:]
                )
            )
            row += len(block.labels)
        for write in writes:
            write.result()
    return rows


def _scan_ahead(path: Path, pool: ThreadPoolExecutor) -> Iterator[Future[_Block]]:
    """Yield the blocks in order, reading only as far ahead as the threads can scan."""
    pending: deque[Future[_Block]] = deque()
    with open_bytes(path) as stream:
        marked = stream.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        stream.seek(0)
        source = io.BytesIO(decode(stream.read()).encode()) if marked else stream
        while text := source.read(BLOCK_BYTES):
            text += source.readline()
            pending.append(pool.submit(_scan, text if text.endswith(b"\n") else text + b"\n"))
            if len(pending) > N_THREADS:
                yield pending.popleft()
    yield from pending


def _scan(text: bytes) -> _Block:
    # Sized for the shortest possible lines and entries. Pages that are never written cost no memory.
    most = len(text) // 2 + 1
    rows, labels = np.empty((most, 7), np.int64), np.empty(most)
    indexes, values = np.empty(most, np.uint16), np.empty(most, np.float32)
    deferred, line_of_index = np.empty((most, 2), np.int64), np.zeros(scanner.MAX_INDEX + 1, np.int64)
    status, stop, n_lines, n_rows, n_entries, n_deferred = scanner.scan(
        np.frombuffer(text, np.uint8), rows, labels, indexes, values, deferred, line_of_index
    )
    if status != scanner.OK:
        raise _BadTokenError(text, stop, _ADVICE[status])
    rows = rows[:n_rows]
    is_comment = rows[:, scanner.START] == rows[:, scanner.COMMENT_START]
    header, rows, labels = rows[is_comment], rows[~is_comment], labels[:n_rows][~is_comment]
    for row in np.flatnonzero(np.isnan(labels)):
        labels[row] = _float(text, rows[row, scanner.START])
        if not np.isfinite(labels[row]):
            raise _BadTokenError(text, rows[row, scanner.START], "is no label. Remove the unjudged rows")
    with np.errstate(over="ignore"):
        values[deferred[:n_deferred, 0]] = [_float(text, at) for at in deferred[:n_deferred, 1].tolist()]
    return _Block(
        n_lines=n_lines,
        lines=rows[:, scanner.LINE].copy(),
        labels=labels,
        qids=_spans(text, rows[:, scanner.QID_START], rows[:, scanner.QID_END]),
        comments=_spans(text, rows[:, scanner.COMMENT_START] + 1, rows[:, scanner.END]),
        header=_spans(text, header[:, scanner.COMMENT_START] + 1, header[:, scanner.END]),
        used_indexes=np.flatnonzero(line_of_index),
        ends=rows[:, scanner.ENTRIES_END].copy(),
        indexes=indexes[:n_entries].copy(),
        values=values[:n_entries].copy(),
    )


def _token(text: bytes, position: int) -> bytes:
    return match[0] if (match := _TOKEN.match(text, position)) else b""


def _float(text: bytes, position: int) -> float:
    token = _token(text, position)
    try:
        return np.nan if token.lower() in (b"none", b"null") else float(token)  # hello-ltr; LETOR 4.0
    except ValueError:
        advice = "is not a number. Write one like 0.25, or nan for a missing value"
        raise _BadTokenError(text, position, advice) from None


def _spans(text: bytes, starts: np.ndarray, ends: np.ndarray) -> bytes:
    """Return one span a line: cutting them apart later is quicker than slicing each in Python."""
    out = np.empty(len(text), np.uint8)
    return out[: scanner.copy_spans(np.frombuffer(text, np.uint8), starts.copy(), ends.copy(), out)].tobytes()


def _texts(parts: Iterable[bytes]) -> list[str]:
    return decode(b"".join(parts)).split("\n")[:-1]
