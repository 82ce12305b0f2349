"""Builds a request from Python documents, for callers without the plugin."""

import datetime
import json
import numbers
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.request import FieldKind, FieldValues, RankRequest
from rerank_server.core.tables import as_matrix, column_names

MAX_DEPTH = 32


def as_text(value: Any) -> str:
    """Spell a scalar as JSON would, without the quotes."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, datetime.date):
        return value.isoformat()
    return json.dumps(value) if isinstance(value, bool) else str(value)


def build_request(
    query: str,
    documents: Sequence[Mapping[str, Any]] | None = None,
    *,
    features: Any = None,
    context: Mapping[str, Any] | None = None,
    time_ms: int | None = None,
    user_id: str = "",
    query_id: str = "",
    model: str = "",
    explain: bool = False,
) -> RankRequest:
    """Describe one search's candidates.

    Args:
        query: What the user typed.
        documents: Each holds its fields, its `id` and the first stage's `score`.
        features: Values computed elsewhere, a row per candidate: named columns (a dict or a data
            frame), or an array of all the model's features in its order.
        context: Facts about the request, for context features.
        time_ms: The moment from which ages are measured; now by default.
        model: A model's name; the first one by default.
        explain: Whether to return each feature's value and contribution.
    """
    matrix = np.empty((len(documents or ()), 0)) if features is None else as_matrix(features)
    documents = [{}] * len(matrix) if documents is None else documents
    if len(documents) != len(matrix):
        raise RerankError(f"There are {len(documents)} documents but {len(matrix)} rows of features.")
    if not all(isinstance(document, Mapping) for document in documents):
        raise RerankError('Each document must be a dict, such as {"id": "p1", "score": 7.2, "price": 19}.')
    scores = None
    if any("score" in document for document in documents):
        scores = as_matrix({"score": [document.get("score") for document in documents]}, categorical=())[:, 0]
    with np.errstate(over="ignore"):
        return RankRequest(
            query=query,
            ids=[as_text(document.get("id", position)) for position, document in enumerate(documents)],
            time_ms=time.time_ns() // 10**6 if time_ms is None else time_ms,
            matrix=matrix.astype(np.float32, copy=False),
            columns=column_names(features) or (),
            fields=_fields(documents),
            whole_documents=True,
            first_stage_scores=None if scores is None else scores.astype(np.float32),
            context={key: as_text(value) for key, value in (context or {}).items() if value is not None},
            user_id=as_text(user_id),
            query_id=query_id,
            model=model,
            explain=explain,
        )


def _fields(documents: Sequence[Mapping[str, Any]]) -> dict[tuple[str, FieldKind], FieldValues]:
    owners: dict[str, list[int]] = defaultdict(list)
    values: dict[str, list[Any]] = defaultdict(list)
    for position, document in enumerate(documents):
        for path, value in _leaves(document, "", 0):
            found = values[path]
            if value is not None and value == value:
                owners[path].append(position)
                found.append(value)
    fields: dict[tuple[str, FieldKind], FieldValues] = {}
    for path, found in values.items():
        counts = np.bincount(np.array(owners[path], np.int64), minlength=len(documents)).astype(np.int32)
        fields[path, "text"] = FieldValues(counts, [as_text(value) for value in found])
        if all(isinstance(value, numbers.Real | np.bool_) for value in found):
            fields[path, "number"] = FieldValues(counts, np.array(found, np.float64))
    return fields


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > MAX_DEPTH:
        raise RerankError(f'Field "{path[:100]}" is nested more than {MAX_DEPTH} deep.')
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _leaves(inner, f"{path}.{key}" if path else str(key), depth + 1)
    elif isinstance(value, list | tuple | np.ndarray):
        for inner in value:
            yield from _leaves(inner, path, depth + 1)
    else:
        yield path, value
