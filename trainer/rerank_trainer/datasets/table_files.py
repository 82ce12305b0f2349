"""Load delimited text, JSON records, Parquet or a spreadsheet as a `Table`."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import polars as pl

from rerank_server.core.errors import RerankError, suggest
from rerank_trainer.datasets.columns import fold
from rerank_trainer.datasets.input_files import decode, kind_of, read_bytes
from rerank_trainer.datasets.tables import Table, TableOptions

Row = tuple[int, Sequence[str]]  # a position in the file, and the cells there

HEADER_WITHIN = 30  # rows, not counting empty ones
_SEPARATORS = {"\t": "TSV", ",": "CSV", ";": "CSV", "|": "CSV"}


def read_table(path: Path, options: TableOptions) -> Table:
    match kind_of(path):
        case "parquet":
            return _parquet(path)
        case "excel":
            return _spreadsheet(path, options)
        case "json":
            return records_table(path, *read_json(path, options.encoding))
        case _:
            return _delimited(path, options)


def read_text(path: Path, encoding: str | None) -> str:
    data = read_bytes(path)
    try:
        return data.decode(encoding) if encoding else decode(data)
    except (LookupError, UnicodeError) as error:
        raise RerankError(f"{path}: {error}. Check --encoding.") from error


def read_json(path: Path, encoding: str | None) -> tuple[list[Any], list[int] | None]:
    """Return the file's values, or its one array's items, and their lines if they stand in a sequence.

    Numbers stay text, so that an id is spelled as in the file.
    """
    text = read_text(path, encoding)
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
    values, lines, start, end, line = [], [], 0, 0, 1
    visible = re.compile(r"\S")
    while found := visible.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise RerankError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from error
        except RecursionError as error:
            raise RerankError(f"{path}, line {line}: the JSON is nested too deeply.") from error
        values.append(value)
        lines.append(line)
    return (values[0], None) if len(values) == 1 and isinstance(values[0], list) else (values, lines)


def json_text(value: object) -> str | None:
    """Return a JSON value as a cell. Half an emoji, which JSON allows and UTF-8 does not, becomes "?"."""
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value)
    return text if text.isascii() else text.encode(errors="replace").decode()


def text_frame(rows: Sequence[Sequence[str | None]], names: Sequence[str]) -> pl.DataFrame:
    return pl.DataFrame(
        {name: pl.Series([row[n] for row in rows], dtype=pl.String) for n, name in enumerate(names)}
    )


def records_table(path: Path, records: list[Any], lines: list[int] | None) -> Table:
    positions, unit = pl.Series(lines or range(1, len(records) + 1)), "line" if lines else "record"
    for position, record in zip(positions, records, strict=True):
        if not isinstance(record, dict):
            raise RerankError(f"{path}, {unit} {position}: expected an object with one key per column.")
    keys = dict.fromkeys(chain.from_iterable(records))
    if len(keys) > 20_000:
        raise RerankError(f"{path}: the records have {len(keys):,} different keys; expected one per column.")
    columns = {str(json_text(key)): _json_column([record.get(key) for record in records]) for key in keys}
    return Table(path, "JSON records", pl.DataFrame(columns), positions, unit)


def _json_column(values: list[object]) -> pl.Series:
    if any(isinstance(value, list | dict) for value in values):
        return pl.Series(values, dtype=pl.Object)  # an error only if the column is used
    return pl.Series(map(json_text, values), dtype=pl.String)


def _parquet(path: Path) -> Table:
    data = read_bytes(path)
    try:
        frame, metadata = pl.read_parquet(io.BytesIO(data)), pl.read_parquet_metadata(io.BytesIO(data))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise RerankError(f"{path} is not a whole Parquet file: {error}. Copy or write it again.") from error
    return Table(
        path, "Parquet", frame, pl.int_range(1, frame.height + 1, eager=True), "row", metadata=metadata
    )


def _spreadsheet(path: Path, options: TableOptions) -> Table:
    import fastexcel

    sheets: dict[str, list[Row]] = {}
    try:
        book = fastexcel.read_excel(read_bytes(path))
        if options.sheet and options.sheet not in book.sheet_names:
            raise RerankError(
                f'{path}: no sheet is called "{options.sheet}". {suggest(options.sheet, book.sheet_names)}'
            )
        for name in [options.sheet] if options.sheet else book.sheet_names:
            cells = (
                book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string").to_polars().fill_null("")
            )
            sheets[name] = [(n, row) for n, row in enumerate(cells.iter_rows(), 1) if "".join(row).strip()]
    except fastexcel.FastExcelError as error:
        raise RerankError(f"{path} is not a readable spreadsheet: {str(error).splitlines()[0]}.") from error
    known = {name: _find_header(rows[:HEADER_WITHIN], options)[0][0] for name, rows in sheets.items() if rows}
    best = [name for name in known if min(known[name], 3) == min(max(known.values()), 3)]
    if not best:
        raise RerankError(f"{path} is empty. Check the step that wrote it.")
    if len(best) > 1:
        raise RerankError(
            f'{path}: sheets "{best[0]}" and "{best[1]}" could both be meant. Choose with --sheet.'
        )
    unit = f'sheet "{best[0]}", row'
    return Table(path, "spreadsheet", *_below_header(f"{path}, {unit}", iter(sheets[best[0]]), options), unit)


def _delimited(path: Path, options: TableOptions) -> Table:
    text = read_text(path, options.encoding)
    if text[:1000].count("\0") > 3:
        raise RerankError(f"{path} is not text in a known format. If it is UTF-16, add --encoding utf-16-le.")

    def fit(separator: str) -> tuple[int, int]:
        rows = _split(path, text[:100_000], delimiter=separator)
        return _find_header(list(islice(rows, HEADER_WITHIN)), options)[0]

    separator = max(_SEPARATORS, key=fit)
    try:
        # Space after a comma would hide an opening quote. `strict` keeps a stray quote from eating rows.
        rows = _split(path, text, delimiter=separator, skipinitialspace=True, strict=True)
        frame, lines = _below_header(f"{path}, line", rows, options)
    except _QuoteError:
        if separator != "\t":
            raise
        rows = _split(path, text, delimiter=separator, quoting=csv.QUOTE_NONE)  # most TSV has no quoting
        frame, lines = _below_header(f"{path}, line", rows, options)
    return Table(path, _SEPARATORS[separator], frame, lines, separator=separator)


class _QuoteError(RerankError):
    pass


def _split(path: Path, text: str, **dialect: Any) -> Iterator[Row]:
    """Yield the rows that are not empty, each with the line on which it starts."""
    reader = csv.reader(io.StringIO(text, newline=""), **dialect)
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line and dialect.get("strict") and _spans_rows(cells, dialect["delimiter"]):
                raise csv.Error("a quote runs on into the next rows")
            if "".join(cells).strip():
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise _QuoteError(
            f"{path}, line {line}: cannot split the row ({error}). "
            "Put a cell that holds quotes inside quotes, and double its own."
        ) from error


def _spans_rows(cells: list[str], separator: str) -> bool:
    """Tell whether two stray quotes in unquoted TSV have made one cell of the rows between them."""
    return separator == "\t" and any(re.search(r"\t[^\t\r\n]*[\r\n]", cell) for cell in cells)


def _find_header(rows: Sequence[Row], options: TableOptions) -> tuple[tuple[int, int], int]:
    """Return how well the likeliest header fits (its known names and its width), and its index."""
    if not rows:
        return (0, 0), 0
    widths = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    usual, names = Counter(widths).most_common(1)[0][0], options.header_names
    known = [len(names.intersection(map(fold, cells))) for _, cells in rows]
    # One known name proves little: it may be a query, or a title.
    best = max(range(len(rows)), key=lambda n: (known[n] if known[n] > 1 else 0, widths[n] >= usual))
    return (known[best] if widths[best] > 1 else 0, usual), best


def _below_header(where: str, rows: Iterator[Row], options: TableOptions) -> tuple[pl.DataFrame, pl.Series]:
    if not (top := list(islice(rows, HEADER_WITHIN))):
        raise RerankError(f"{where} 1: the table is empty. Check the step that wrote it.")
    at = _find_header(top, options)[1]
    header = top[at][1]
    names, width = _distinct(header), len(header)
    frames, positions, batch = [], [], []
    for position, cells in chain(top[at + 1 :], rows):
        if len(cells) != width:
            if cells[0].startswith("# ") and len(cells) < width:
                continue
            if "".join(cells[width:]).strip():
                raise RerankError(
                    f"{where} {position}: the row has {len(cells)} cells and the header {width}. "
                    "Put quotes around a cell that holds the separator."
                )
            cells = [*cells, *[""] * width][:width]
        elif cells == header:  # files joined end to end
            continue
        positions.append(position)
        batch.append(cells)
        if len(batch) * width > 100_000:  # Python's strings are several times the size of a column's
            frames.append(text_frame(batch, names))
            batch = []
    frames.append(text_frame(batch, names))
    return pl.concat(frames), pl.Series(positions, dtype=pl.Int64)


def _distinct(header: Iterable[str]) -> list[str]:
    """Prime repeated names. They still fold alike, so a repeated grade column is seen to be ambiguous."""
    names: dict[str, None] = {}
    for cell in header:
        name = cell.strip()
        while name in names:
            name += "'"
        names[name] = None
    return list(names)
