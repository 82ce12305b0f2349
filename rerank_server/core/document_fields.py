"""The fields of Python documents, column by column. A model reads few of them, so each is made on demand."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.limits import MAX_FIELDS, MAX_NAME_CHARACTERS, MAX_VALUES, check_limit
from rerank_server.core.request import FieldKind, FieldValues
from rerank_server.core.tables import as_text, is_missing

MAX_DEPTH = 32
Key = tuple[str, FieldKind]
_PLAIN_NUMBERS, _LISTS = {int, float, bool}, (list, tuple, np.ndarray)


class DocumentFields(Mapping[Key, FieldValues]):
    """Every path that some document has is there as text, and as numbers too if it holds nothing else."""

    def __init__(self, documents: Sequence[Mapping[str, Any]]) -> None:
        self._documents = documents
        self._found: dict[Key, FieldValues | None] = {}

    def __getitem__(self, key: Key) -> FieldValues:
        if key not in self._found:
            self._found[key] = None if key[1] == "date" else self._column(*key)
        if (column := self._found[key]) is None:
            raise KeyError(key)
        return column

    def __iter__(self) -> Iterator[Key]:
        paths: dict[str, None] = {}
        for document in self._documents:
            _add_paths(document, "", 0, paths)
        check_limit(len(paths) * len(self._documents), 20 * MAX_VALUES, "pairs of a document and a field")
        keys: list[Key] = [(path, kind) for path in paths for kind in ("text", "number")]
        return filter(self.__contains__, keys)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def only(self, rows: list[int]) -> "DocumentFields":
        return DocumentFields([self._documents[row] for row in rows])

    def _column(self, path: str, kind: FieldKind) -> FieldValues | None:
        if (
            "." not in path
            and not path.isdecimal()
            and not any(path in document for document in self._documents)
        ):
            return None
        values = [document.get(path) for document in self._documents]
        types, counts = set(map(type, values)), np.ones(len(values), np.int32)
        if "." in path or not (types <= _PLAIN_NUMBERS or types == {str}):
            leaves = [list(_leaves(document, path, 0)) for document in self._documents]
            if not any(leaves):
                return None
            known = [[value for value in each if not is_missing(value)] for each in leaves]
            counts[:], values = list(map(len, known)), [value for each in known for value in each]
        elif float in types:
            counts[:], values = (
                [value == value for value in values],
                [value for value in values if value == value],
            )
        if kind == "text":
            return FieldValues(counts, list(map(as_text, values)))
        if not all(issubclass(each, numbers.Real | np.bool_) for each in set(map(type, values))):
            return None
        try:
            return FieldValues(counts, np.array(values, np.float64))
        except OverflowError:  # then it is read from its text
            return None


def values_at(document: Mapping[str, Any], path: str) -> list[Any]:
    return [value for value in _leaves(document, path, 0) if not is_missing(value)]


def _leaves(value: Any, path: str | None, depth: int) -> Iterator[Any]:
    """Yield the values at `path`, or at None those of the value itself. A key may hold dots."""
    _check_depth(depth, path or "")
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


def _add_paths(value: Any, path: str, depth: int, paths: dict[str, None]) -> None:
    _check_depth(depth, path)
    if isinstance(value, Mapping):
        check_limit(len(path), MAX_NAME_CHARACTERS, "characters in a field's path")
        for key, inner in value.items():
            _add_paths(inner, f"{path}.{key}" if path else str(key), depth + 1, paths)
    elif isinstance(value, _LISTS):
        for inner in value:
            _add_paths(inner, path, depth + 1, paths)
    elif path not in paths:
        paths[path] = None
        check_limit(2 * len(paths), MAX_FIELDS, "fields, counting each as text and as numbers")


def _check_depth(depth: int, path: str) -> None:
    if depth > MAX_DEPTH:
        raise RerankError(f'Field "{path[:100]}" is nested more than {MAX_DEPTH} deep.')
