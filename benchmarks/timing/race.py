"""Times two ways of doing one job, turn by turn, and lays out the results."""

import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Cell(NamedTuple):
    ours: float
    peer: float

    def __str__(self) -> str:
        value, unit = (self.ours, "s") if self.ours >= 1 else (1000 * self.ours, "ms")
        text = (
            f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}, {self.peer / self.ours:.1f}x"
        )
        return f"**{text}**" if round(self.peer / self.ours, 1) < 1 else text


class Row(NamedTuple):
    name: str
    peer: str
    size: str
    cells: dict[str, Cell]


def race(
    ours: Callable[[Any], object], peer: Callable[[Any], object], inputs: Iterable[Any], seconds: float
) -> Cell:
    """Return the median seconds of each. Both get each input, and they take turns at going first."""
    times: list[list[float]] = [[], []]
    for turn, given in enumerate(inputs):
        for side in (turn % 2, 1 - turn % 2):
            started = time.perf_counter()
            (ours, peer)[side](given)
            times[side].append(time.perf_counter() - started)
        if sum(map(sum, times)) > seconds:
            break
    return Cell(*np.median(times, axis=1))


def table(header: Sequence[str], interfaces: Sequence[str], rows: Iterable[Row]) -> str:
    lines, last = [[*header, *interfaces], ["---"] * (len(header) + len(interfaces))], ""
    for row in rows:
        cells = [str(row.cells.get(name, "")) for name in interfaces]
        print(row.name, row.size, *cells, sep=" | ", file=sys.stderr, flush=True)
        lines.append([*(("", "") if row.name == last else (row.name, row.peer)), row.size, *cells])
        last = row.name
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
