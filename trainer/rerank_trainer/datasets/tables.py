"""A table's cells as text or numbers, and where in the file each row came from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from rerank_server.core.errors import RerankError
from rerank_server.core.parsing import parse_date
from rerank_trainer.datasets.columns import KNOWN_NAMES, Role, find_column, fold
from rerank_trainer.datasets.dataset import LABEL_PREFIX

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "-", "?")
TRUTH = {"true": 1.0, "false": 0.0}

_WITH_POINT = r"^[-+]?([1-9]\d{0,2}(,\d{3})+|\d*)(\.\d*)?(e[-+]?\d+)?$"
_WITH_COMMA = r"^[-+]?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?(e[-+]?\d+)?$"

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["valid", "validation", "val", "vali", "dev"], "valid"),
    **dict.fromkeys(["test", "testing"], "test"),
}


@dataclass(frozen=True)
class TableOptions:
    """What the user says about a table. Whatever is None or empty is worked out from the file."""

    query_column: str | None = None
    query_id_column: str | None = None
    doc_column: str | None = None
    grade_columns: tuple[str, ...] = ()
    sheet: str | None = None
    encoding: str | None = None
    decimal_comma: bool | None = None

    @property
    def header_names(self) -> frozenset[str]:
        """The folded names by which a header row is told from the titles above it."""
        named = (self.query_column, self.query_id_column, self.doc_column, *self.grade_columns)
        return KNOWN_NAMES | {fold(name) for name in named if name}


@dataclass(frozen=True)
class Table:
    """The rows below a file's header.

    Attributes:
        positions: Each row's line or row number in the file, from 1.
        unit: What `positions` counts.
        separator: Of delimited text.
        metadata: Of a Parquet file.
    """

    path: Path
    format: str
    frame: pl.DataFrame
    positions: pl.Series
    unit: str = "line"
    separator: str | None = None
    metadata: dict[str, str] = field(default_factory=dict)

    def where(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.positions[row]}"

    def find(self, role: Role, named: str | None = None) -> str | None:
        return find_column(self.path, self.frame.columns, role, named)

    def text(self, name: str) -> pl.Series:
        """Return a column without the space around its cells. An empty cell is null."""
        column = self.frame.get_column(name)
        if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
            raise RerankError(
                f'{self.path}: column "{name}" is neither text nor numbers. Give each cell one value.'
            )
        if column.dtype.is_float():
            column = column.fill_nan(None)
        column = column.cast(pl.String).str.strip_chars()
        if self.separator:  # the apostrophe that keeps a spreadsheet from running the cell as a formula
            column = column.str.replace(r"^'('*[-=+@])", "${1}")
        return column.replace("", None)

    def ids(self, name: str) -> pl.Series:
        """Return a column as text, undoing the "7.0" that pandas makes of every id when one is missing."""
        ids = self.text(name)
        return ids.str.strip_suffix(".0") if ids.str.contains(r"^(0|[1-9]\d*)\.0$").all() else ids

    def splits(self, name: str) -> pl.Series:
        """Return a column as "train", "valid" or "test"."""
        names = self.text(name).str.to_lowercase()
        self.refuse(~names.is_in(list(_SPLITS)), name, "expected train, valid or test. Or rename the column")
        return names.replace(_SPLITS)

    def times_ms(self, name: str) -> pl.Series:
        """Return a column of dates as milliseconds since 1970. 01/02/2024 could be either month."""
        texts = self.text(name)
        known = texts.drop_nulls().unique()
        times = texts.replace_strict(
            known, pl.Series(map(parse_date, known), dtype=pl.Float64), return_dtype=pl.Float64
        )
        self.refuse(
            ~times.is_between(1e11, 1e14),
            name,
            "expected a date such as 2024-03-01T09:30:00Z, or milliseconds since 1970",
        )
        return times.cast(pl.Int64)

    def numbers(self, name: str, *, decimal_comma: bool) -> tuple[pl.Series, pl.Series]:
        """Return a column as Float64, and the text of its cells that are neither numbers nor missing."""
        column = self.frame.get_column(name)
        if column.dtype.is_numeric():
            return column.cast(pl.Float64).fill_nan(None), pl.repeat(
                None, len(column), dtype=pl.String, eager=True
            )
        cell, text = pl.col("cell"), pl.col("text")
        shape, groups = (_WITH_COMMA, ".") if decimal_comma else (_WITH_POINT, ",")
        plain = cell.str.replace_all(groups, "", literal=True).str.replace(",", ".", literal=True)
        number = pl.when(cell.str.contains(shape)).then(plain).otherwise(cell).cast(pl.Float64, strict=False)
        frame = pl.DataFrame({"text": self.text(name)}).with_columns(cell=_tidy_number(text))
        frame = frame.with_columns(number=number.fill_nan(None))
        other = pl.when(pl.col("number").is_null() & ~cell.is_in(MISSING)).then(text)
        return frame["number"], frame.select(other).to_series()

    def label_columns(self, *main: str) -> list[str]:
        """Return the columns named label.NAME, but for the `main` ones."""
        return [
            name for name in self.frame.columns if name.lower().startswith(LABEL_PREFIX) and name not in main
        ]

    def further_labels(self, names: Sequence[str], *, decimal_comma: bool) -> list[pl.Series]:
        labels = []
        for name in names:
            numbers, words = self.numbers(name, decimal_comma=decimal_comma)
            truth = words.str.to_lowercase().replace_strict(TRUTH, default=None, return_dtype=pl.Float64)
            bad = (words.is_not_null() & truth.is_null()) | numbers.is_infinite()
            self.refuse(bad, name, "expected a number, or an empty cell where it is unknown")
            labels.append(numbers.fill_null(truth).alias(name.lower()))
        return labels

    def uses_decimal_comma(self, names: Sequence[str], stated: bool | None) -> bool:
        """Tell from the columns' numbers whether "1,250" is about one or over a thousand."""
        if stated is not None:
            return stated
        doubt, has_point = None, False
        for name in names:
            if self.frame.get_column(name).dtype != pl.String:
                continue
            cells = self.text(name).to_frame("cell").select(_tidy_number(pl.col("cell"))).to_series()
            point, comma = cells.str.contains(_WITH_POINT), cells.str.contains(_WITH_COMMA)
            if (comma & ~point).any():
                return True
            has_point |= (point & ~comma).any()
            if len(rows := (point & comma & cells.str.contains(",")).arg_true()):
                doubt = doubt or f'{self.where(rows[0])}: "{cells[rows[0]]}"'
        if doubt and not has_point and self.separator != ";":
            raise RerankError(
                f"{doubt} could have a decimal comma or a thousands separator. "
                "Say which with --decimal-comma or --no-decimal-comma."
            )
        return bool(doubt) and not has_point

    def refuse(self, bad: pl.Series, name: str, advice: str) -> None:
        """Stop at the first row where `bad` is true, and show its cell of column `name`."""
        if len(rows := bad.arg_true()):
            cell = self.text(name)[rows[0]]
            shown = "empty" if cell is None else f'"{cell[:60]}"'
            raise RerankError(f"{self.where(rows[0])}: {name} is {shown}; {advice}.")


def _tidy_number(text: pl.Expr) -> pl.Expr:
    """Undo typography: the minus sign, and the spaces or apostrophes that group thousands."""
    grouped = text.str.contains(r"^[-+−]?\d{1,3}([\s'’]\d{3})+([.,]\d*)?$")
    text = pl.when(grouped).then(text.str.replace_all(r"[\s'’]", "")).otherwise(text)
    return text.str.to_lowercase().str.replace("−", "-", literal=True)
