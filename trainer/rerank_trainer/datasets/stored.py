"""Rows that stay in their files, and the ways to go through rows whether they are stored or in memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

# Works like `itertools.starmap`, and may do so on other machines.
Starmap = Callable[[Callable[..., Any], Iterable[tuple[Any, ...]]], Iterator[Any]]

# 32 MB of floats.
PIECE_CELLS = 2**23


class Piece(Protocol):
    """Some rows of a file, few enough to hold."""

    @property
    def n_rows(self) -> int: ...

    def read(self) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class Stored:
    """Stands in for an array. Choosing rows reads nothing, and `np.asarray` reads them all.

    Attributes:
        rows: Which rows these are, counted through all of the pieces.
        row_shape: (n_features,), or () for a column.
        identity: A hash of the pieces' content.
        sums: `row_sums` of these rows, where known.
        columns: Those to keep of a piece; None for all.
    """

    pieces: Sequence[Piece]
    rows: np.ndarray
    row_shape: tuple[int, ...] = ()
    identity: str = ""
    sums: np.ndarray | None = None
    columns: tuple[int, ...] | None = None
    starmap: Starmap = itertools.starmap

    @classmethod
    def of(cls, pieces: Sequence[Piece], **rest: Any) -> "Stored":
        n_rows = sum(piece.n_rows for piece in pieces)
        return cls(pieces, np.arange(n_rows, dtype=np.int32 if n_rows < 2**31 else np.int64), **rest)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.row_shape)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Stored":
        return replace(self, rows=self.rows[chosen], sums=None if self.sums is None else self.sums[chosen])

    def with_columns(self, chosen: Sequence[int]) -> "Stored":
        own = self.columns or range(self.row_shape[0])
        sums = self.sums if sorted(chosen) == list(range(len(own))) else None
        return replace(self, columns=tuple(own[at] for at in chosen), row_shape=(len(chosen),), sums=sums)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(by_row(self, np.asarray), dtype)

    def tolist(self) -> list[Any]:
        return np.asarray(self).tolist()

    def __getstate__(self) -> dict[str, Any]:
        """A worker reads for itself."""
        return vars(self) | {"starmap": itertools.starmap}


Rows = np.ndarray | Stored


def by_piece(rows: Rows, function: Callable[[np.ndarray], Any]) -> Iterator[tuple[slice | np.ndarray, Any]]:
    """Yield places in `rows`, and what the function makes of the rows there. An array is one piece."""
    if isinstance(rows, np.ndarray):
        yield slice(0, len(rows)), function(rows)
        return
    order = None if (rows.rows[1:] >= rows.rows[:-1]).all() else np.argsort(rows.rows, kind="stable")
    starts = np.cumsum([0, *(piece.n_rows for piece in rows.pieces)]).astype(rows.rows.dtype)
    cuts = np.searchsorted(rows.rows, starts, sorter=order).tolist()
    places = {
        at: slice(first, stop) if order is None else order[first:stop]
        for at, (first, stop) in enumerate(itertools.pairwise(cuts))
        if stop > first
    }
    jobs = (
        (rows.pieces[at], rows.rows[own] - starts[at], rows.columns, function) for at, own in places.items()
    )
    yield from zip(places.values(), rows.starmap(_apply, jobs), strict=True)


def _apply(piece: Piece, rows: np.ndarray, columns: Any, function: Callable[[np.ndarray], Any]) -> Any:
    values = piece.read()
    if not np.array_equal(rows, np.arange(piece.n_rows)):
        values = values[rows]
    return function(values if columns is None else values.take(columns, axis=1))


def by_row(rows: Rows, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return `function(rows)`, for a function that gives each row a result of its own."""
    if isinstance(rows, np.ndarray):
        return function(rows)
    results = None
    for places, found in by_piece(rows, function):
        if results is None:
            results = np.empty((len(rows), *found.shape[1:]), found.dtype)
        results[places] = found
    return function(np.empty(rows.shape, np.float32)) if results is None else results


def sampled_rows(n_rows: int, most: int = 100_000) -> np.ndarray:
    """Return some row numbers in order, the same every time."""
    return np.sort(np.random.default_rng(0).choice(n_rows, min(n_rows, most), replace=False))


def column_of(features: Rows, at: int) -> np.ndarray:
    return by_row(features, lambda matrix: matrix[:, at])


def row_sums(features: Rows) -> np.ndarray:
    """Return the uint32 sum of each row's bits."""
    if isinstance(features, Stored) and features.sums is not None:
        return features.sums
    return by_row(features, lambda matrix: np.einsum("ij->i", matrix.view(np.uint32)))
