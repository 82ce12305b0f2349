"""Results go to stdout, progress to stderr, and users' text is never read as markup."""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import Console

JsonFlag = Annotated[bool, Parameter(name="--json", negative="", help="Print one JSON object.")]

stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)

_CONTROL_CHARACTERS = {code: " " for code in (*range(32), *range(127, 160)) if chr(code) != "\n"}


def printable(text: object) -> str:
    """Blank the control characters, with which a query or a title could drive the terminal."""
    return str(text).translate(_CONTROL_CHARACTERS)


def say(text: str) -> None:
    """Print a line of the result."""
    stdout.print(printable(text), soft_wrap=True)


def note(text: str) -> None:
    """Print a line of progress."""
    stderr.print(printable(text), soft_wrap=True)


@contextmanager
def warnings_as_notes() -> Iterator[None]:
    """Show a warning without the file and line that raised it."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
        yield


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, allow_nan=False), flush=True)


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, numeric_from: int | None = 1
) -> None:
    """Print a table whose columns from `numeric_from` on are aligned right."""
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for position, title in enumerate(header):
        numeric = numeric_from is not None and position >= numeric_from
        table.add_column(printable(title), justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    stdout.print(table)


@contextmanager
def progress_bar(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Show a bar with the time left, and yield the function that advances it."""
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=stderr, refresh_per_second=4) as progress:
        task = progress.add_task(description, total=total)
        yield lambda n_done: progress.advance(task, n_done)
