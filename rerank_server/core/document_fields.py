"""The fields of Python documents, column by column. A model reads few of them, so each is made on demand."""

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, repeat
from types import NoneType
from typing import Any

import msgspec
import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.request import READY_MADE, FieldKind, FieldValues
from rerank_server.core.tables import as_text, is_missing

MAX_DEPTH = 32
Key = tuple[str, FieldKind]
_PLAIN_NUMBERS, _LISTS = {int, float, bool}, (list, tuple, set, np.ndarray)
_SCALARS, _NUMBERS = {*_PLAIN_NUMBERS, str, NoneType}, (numbers.Real, np.bool_, NoneType)


class DocumentFields(Mapping[Key, FieldValues]):
    """Every path that some document has is there as text, and as numbers too if it holds nothing else.

    Iterating gives only the columns that have been asked for.
    """

    def __init__(self, documents: Sequence[Mapping[str, Any]]) -> None:
        self.documents, self._are_dicts = documents, set(map(type, documents)) == {dict}
        self._keys: set[Any] = set().union(*documents)
        self._found: dict[Key, FieldValues | None] = {}

    def get(self, key: Key, default: Any = None) -> Any:
        if key not in self._found:
            self._found[key] = None if key[1] == "date" else self._column(*key)
        return self._found[key] or default

    def __getitem__(self, key: Key) -> FieldValues:
        if (column := self.get(key)) is None:
            raise KeyError(key)
        return column

    def __iter__(self) -> Iterator[Key]:
        return (key for key, column in self._found.items() if column)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def only(self, rows: list[int]) -> "DocumentFields":
        return DocumentFields([self.documents[row] for row in rows])

    def plain_numbers(self, keys: Sequence[str]) -> np.ndarray | None:
        """Return float64[n_keys, n_documents] in one go, or None if some value is not a single number."""
        if any(type(key) is not str or key.startswith(READY_MADE) for key in self._keys):
            return None
        values = [document.get(key) for key in keys for document in self.documents]
        if not set(map(type, values)) <= {*_PLAIN_NUMBERS, NoneType}:
            return None
        try:
            matrix = np.array(values, np.float64).reshape(len(keys), -1)
        except OverflowError:
            return None
        matrix[np.isinf(matrix)] = np.nan
        return matrix

    def _column(self, path: str, kind: FieldKind) -> FieldValues | None:
        if (found := self._leaves_at(path)) is None:
            return None
        counts, values, types = found
        if kind == "text":
            if types <= {str} and "".join(values).isascii():
                return FieldValues(counts, values)
            is_known = [not is_missing(each) and each not in (math.inf, -math.inf) for each in values]
            texts = [as_text(each) for each, known in zip(values, is_known, strict=True) if known]
            return FieldValues(_counts_of_kept(counts, np.array(is_known, bool)), texts)
        if not types <= _SCALARS:
            types = set(map(type, values := [None if is_missing(each) else each for each in values]))
        if not all(issubclass(each, _NUMBERS) for each in types - _PLAIN_NUMBERS):
            return None
        try:
            return _finite(counts, np.array(values, np.float64))
        except OverflowError:  # then it is read from its text
            return None

    def _leaves_at(self, path: str) -> tuple[np.ndarray, list[Any], set[type]] | None:
        """Return each document's number of values, the values and their types. None if none has the path."""
        if path not in self._keys and "." not in path and not path.isdecimal():
            return None
        if self._are_dicts and (plain := _plain_leaves(self.documents, path)):
            return plain if plain[1] else None
        counts, values = flattened([list(_leaves(document, path, 0)) for document in self.documents])
        return (counts, values, set(map(type, values))) if values else None


def flattened(lists: Sequence[Sequence[Any]]) -> tuple[np.ndarray, list[Any]]:
    """Return each list's length, and all of their values."""
    return np.array(list(map(len, lists)), np.int32), list(chain.from_iterable(lists))


def _finite(counts: np.ndarray, values: np.ndarray) -> FieldValues:
    """Infinity is missing too, since neither JSON nor an index can hold it."""
    if np.count_nonzero(is_finite := np.isfinite(values)) == len(values):
        return FieldValues(counts, values)
    return FieldValues(_counts_of_kept(counts, is_finite), values[is_finite])


def _counts_of_kept(counts: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    if len(counts) == len(is_kept) == np.count_nonzero(counts):
        return is_kept.astype(np.int32)
    owners = np.repeat(np.arange(len(counts)), counts)
    return np.bincount(owners[is_kept], minlength=len(counts)).astype(np.int32)


def _plain_leaves(documents: Sequence[Any], path: str) -> tuple[np.ndarray, list[Any], set[type]] | None:
    """Do `_leaves` a level at a time, for all documents. None means that the path or a value is unusual."""
    parents, steps = documents, path.split(".")
    for at, step in enumerate(steps):
        joined = [".".join(steps[at:end]) for end in range(at + 2, len(steps) + 1)]
        if step.isdecimal() or (joined and any(key in parent for key in joined for parent in parents)):
            return None
        types = set(map(type, values := list(map(dict.get, parents, repeat(step)))))
        if joined and not types <= {dict, NoneType}:
            return None
        if joined:
            parents = [value or {} for value in values]
    if types == {NoneType} and not any(step in parent for parent in parents):
        values = []
    if types <= _SCALARS:
        return np.ones(len(parents), np.int32), values, types
    lists: list[Any] = (
        values if types == {list} else [each if type(each) is list else [each] for each in values]
    )
    counts, values = flattened(lists)
    return (counts, values, types) if (types := set(map(type, values))) <= _SCALARS else None


def to_json(value: Any) -> bytes:
    """Spell documents or events so that a server reads from them what this process would."""
    try:
        try:
            return _ENCODER.encode(value)
        except (UnicodeError, TypeError):  # half of a surrogate pair, or an unusual key
            return _ENCODER.encode(_with_clean_texts(value))
    except RecursionError:
        raise RerankError(f"A field is nested more than {MAX_DEPTH} deep.") from None


def _as_builtin(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, _LISTS):
        return value.tolist() if isinstance(value, np.ndarray) and value.dtype.kind in "fiub" else list(value)
    if is_missing(value):
        return None
    if isinstance(value, np.number | np.bool_):
        return value.item()
    return float(value) if isinstance(value, float) else as_text(value)


def _with_clean_texts(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {as_text(key): _with_clean_texts(inner) for key, inner in value.items()}
    if isinstance(value, _LISTS):
        return list(map(_with_clean_texts, value))
    return as_text(value) if isinstance(value, str) else value


_ENCODER = msgspec.json.Encoder(enc_hook=_as_builtin)


def values_at(document: Mapping[str, Any], path: str) -> list[Any]:
    return [value for value in _leaves(document, path, 0) if not is_missing(value)]


def _leaves(value: Any, path: str | None, depth: int) -> Iterator[Any]:
    """Yield the values at `path`, or at None those of the value itself. A key may hold dots."""
    if depth > MAX_DEPTH:
        raise RerankError(f'Field "{(path or "")[:100]}" is nested more than {MAX_DEPTH} deep.')
    if isinstance(value, _LISTS):
        for inner in value:
            if path is None and type(inner) in _PLAIN_NUMBERS:
                yield inner
            else:
                yield from _leaves(inner, path, depth + 1)
    elif not isinstance(value, Mapping):
        yield from [value] if path is None else ()
    elif path is not None:
        key = None
        for step in path.split("."):
            key = step if key is None else f"{key}.{step}"
            if (
                found := key if key in value else int(key) if key.isdecimal() else None
            ) is not None and found in value:
                yield from _leaves(value[found], path[len(key) + 1 :] or None, depth + 1)
