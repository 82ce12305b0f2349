"""Opens Parquet files as a dataset whose features and document ids stay on disk."""

import hashlib
import itertools
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from rerank_server.core.errors import RerankError
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.feature_table import rows_of_table
from rerank_trainer.datasets.file_header import KEY
from rerank_trainer.datasets.stored import PIECE_CELLS, Starmap, Stored, row_sums
from rerank_trainer.datasets.table_rows import TableRows, matrix_of
from rerank_trainer.datasets.tables import Table, TableOptions

# A smaller file is held in memory, where each pass over it is quicker.
STREAMED_CELLS = 2**28


@dataclass(frozen=True)
class Span:
    """Some rows of a Parquet file."""

    path: Path
    first: int
    n_rows: int

    def table(self, columns: Sequence[str] | None = None) -> Table:
        with _reading(self.path):
            rows = pl.scan_parquet(self.path, glob=False).slice(self.first, self.n_rows)
            frame = (rows.select(pl.selectors.by_name(columns)) if columns else rows).collect()
            metadata = {} if columns else pl.read_parquet_metadata(self.path)
        positions = pl.int_range(self.first + 1, self.first + frame.height + 1, eager=True)
        return Table(self.path, "Parquet", frame, positions, "row", metadata=metadata)


@dataclass(frozen=True)
class FeaturePiece(Span):
    columns: tuple[str, ...]
    checksum: int

    def read(self) -> np.ndarray:
        matrix = matrix_of(self.table(self.columns).frame)
        if zlib.crc32(matrix.data) != self.checksum:
            raise RerankError(
                f"{self.path} has changed since it was opened, or differs between machines. "
                "Run again, and leave the file alone until the end."
            )
        return matrix


@dataclass(frozen=True)
class _IdPiece(Span):
    column: str
    is_ours: bool

    def read(self) -> np.ndarray:
        table = self.table([self.column])
        ids = (
            table.frame.to_series().cast(pl.String) if self.is_ours else table.ids(self.column).fill_null("")
        )
        return ids.to_numpy()


class _Scanned(NamedTuple):
    """All that is kept of a span. `rows.qid` and `rows.queries` have one entry for each of its queries."""

    rows: TableRows
    query_of_row: np.ndarray
    sums: np.ndarray
    features: FeaturePiece
    doc_ids: _IdPiece | None

    @property
    def layout(self) -> object:
        rows = self.rows
        optional = [*rows.numbers, *rows.further_labels, rows.queries is None, self.doc_ids is None]
        return self.features.columns, optional, rows.facts["provenance"].get("features")


def is_large(path: Path) -> bool:
    return sum(n_rows * n_columns for n_rows, n_columns in _shapes(path).values()) > STREAMED_CELLS


def _shapes(path: Path) -> dict[Path, tuple[int, int]]:
    """Return the rows and columns of a file, or of a folder's files in the order of their names."""
    files, shapes = [path], {}
    if path.is_dir():  # Spark and Hive mark their own files with a first character
        found = filter(Path.is_file, sorted(path.rglob("*.parquet")))
        files = [file for file in found if not any(p[0] in "._" for p in file.relative_to(path).parts)]
        if not files:
            raise RerankError(f"{path} is a folder without .parquet files. Name a feature file.")
    for file in files:
        with _reading(file):
            rows = pl.scan_parquet(file, glob=False)
            shapes[file.absolute()] = rows.select(pl.len()).collect().item(), len(rows.collect_schema())
    return shapes


def _spans(path: Path) -> list[Span]:
    spans = []
    for file, (n_rows, n_columns) in _shapes(path).items():
        step = max(PIECE_CELLS // 2 // max(n_columns, 16), 1)  # reading holds the cells at least twice
        spans += [Span(file, first, min(step, n_rows - first)) for first in range(0, n_rows, step)]
    if not spans:
        raise RerankError(f"{path} has no rows. Check the step that wrote it.")
    return spans


def stream_parquet(path: Path, options: TableOptions, starmap: Starmap = itertools.starmap) -> RankingDataset:
    """Read the files once, for the labels and the queries. A query's rows may lie anywhere in them."""
    spans, numbers, texts = _spans(path), dict[str, int](), dict[int, str]()
    scans = starmap(_scan, ((span, options) for span in spans))
    first, pieces, id_pieces, n_read = next(scans), [], [], 0
    # Joining the pieces' own arrays at the end would leave the heap twice as large, for good.
    columns = [np.empty(sum(span.n_rows for span in spans), each.dtype) for each in _by_row(first)]
    for scan in itertools.chain([first], scans):
        if scan.layout != first.layout:
            raise RerankError(
                f"{scan.features.path} has other columns or feature definitions than "
                f"{first.features.path}. Keep the files of one table in a folder."
            )
        own = [numbers.setdefault(query_id, len(numbers)) for query_id in scan.rows.qid]
        for number, text in zip(own, () if scan.rows.queries is None else scan.rows.queries, strict=False):
            texts.setdefault(number, text)
        renumbered = scan._replace(query_of_row=np.array(own)[scan.query_of_row])
        for column, values in zip(columns, _by_row(renumbered), strict=True):
            column[n_read : n_read + len(values)] = values
        n_read += scan.features.n_rows
        if scan.features.first == 0:
            _merge_provenance(first.rows.facts["provenance"], scan.rows.facts["provenance"])
        pieces.append(scan.features)
        id_pieces += [scan.doc_ids] if scan.doc_ids else []

    rows, (labels, qid, sums, *rest) = first.rows, columns
    features = Stored.of(
        pieces,
        row_shape=(len(rows.feature_names),),
        identity=hashlib.sha256(repr([piece.checksum for piece in pieces]).encode()).hexdigest(),
        sums=sums,
        starmap=starmap,
    )
    dataset = RankingDataset.from_rows(
        features,
        labels,
        qid,
        rows.feature_names,
        doc_ids=Stored(id_pieces, features.rows, starmap=starmap) if id_pieces else None,
        further_labels=dict(zip(rows.further_labels, rest[len(rows.numbers) :], strict=True)),
        **dict(zip(rows.numbers, rest, strict=False)),
        **rows.facts,
    )
    queries = np.array(list(texts.values()), object) if texts else None
    return replace(dataset, query_ids=np.array(list(numbers), object), queries=queries)


def _scan(span: Span, options: TableOptions) -> _Scanned:
    table = span.table()
    rows = rows_of_table(table, options)
    if worded := [name for name in rows.features.columns if table.frame.schema[name] == pl.String]:
        for name in worded:
            if rows.features[name].count():
                raise RerankError(
                    f'{span.path}: column "{name}" holds numbers as text, which cannot be streamed. '
                    "Store it as numbers, or read the file whole with --no-stream."
                )
        names = [name for name in rows.feature_names if name not in worded]  # texts that are all empty here
        rows = rows._replace(features=rows.features.drop(worded), feature_names=names)
    if not rows.feature_names:
        raise RerankError(f"{span.path} has judgments but no features. Log them with `rerank features`.")
    matrix, place, firsts = matrix_of(rows.features), vars(span), rows.qid.arg_unique()
    ids = rows.qid.gather(firsts)
    return _Scanned(
        rows._replace(
            features=pl.DataFrame(),
            qid=ids,
            queries=None if rows.queries is None else rows.queries.gather(firsts),
            doc_ids=None,
        ),
        rows.qid.replace_strict(ids, pl.int_range(len(ids), eager=True)).to_numpy(),
        row_sums(matrix),
        FeaturePiece(**place, columns=tuple(rows.features.columns), checksum=zlib.crc32(matrix.data)),
        None
        if rows.doc_ids is None
        else _IdPiece(**place, column=rows.doc_ids.name, is_ours=KEY in table.metadata),
    )


def _by_row(scan: _Scanned) -> list[np.ndarray]:
    rows = scan.rows
    return [rows.labels, scan.query_of_row, scan.sums, *rows.numbers.values(), *rows.further_labels.values()]


def _merge_provenance(known: dict[str, object], more: dict[str, object]) -> None:
    """Each file knows the parts, times and contexts of its own queries."""
    for key, value in more.items():
        if isinstance(own := known.setdefault(key, value), dict) and isinstance(value, dict):
            own |= value


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise RerankError(
            f"{path}: there is no such file. It must stay in place while it is streamed, and on a Ray "
            "cluster every node needs it at this path. Put it on shared storage, or add --no-stream."
        ) from None
    except (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        reason = str(error).splitlines()[0]
        raise RerankError(f"{path} is not a whole Parquet file: {reason}. Copy or write it again.") from error
