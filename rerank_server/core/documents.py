"""Builds a request from Python documents, for callers without the plugin."""

import numbers
from collections.abc import Iterable, Mapping
from types import NoneType
from typing import Any

import numpy as np

from rerank_server.core.clock import now_ms
from rerank_server.core.document_fields import DocumentFields
from rerank_server.core.errors import RerankError
from rerank_server.core.request import READY_MADE, RankRequest
from rerank_server.core.tables import (
    N_CODES,
    as_matrix,
    as_numbers,
    as_text,
    column_names,
    has_categorical_type,
    is_missing,
)


def build_request(
    query: str,
    documents: Iterable[Mapping[str, Any]] | None = None,
    *,
    features: Any = None,
    context: Mapping[str, Any] | None = None,
    time_ms: int | None = None,
    user_id: str = "",
    query_id: str = "",
    model: str = "",
    arm: str = "",
    weights: Mapping[str, float] | None = None,
    offset: int = 0,
    size: int = 0,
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
        arm: An arm of the experiment, in place of the user's own.
        weights: The objectives' weights, in place of the config's.
        offset, size: The page that the user will see, for the log. No size means all of the documents.
        explain: Whether to return each feature's value and contribution.
    """
    if hasattr(documents, "columns"):
        raise RerankError("`documents` is a data frame. Pass its rows as dicts, or pass it as `features`.")
    documents = None if documents is None else list(documents)
    if not all(issubclass(kind, Mapping) for kind in set(map(type, documents or ()))):
        raise RerankError('Each document must be a dict, such as {"id": "p1", "score": 7.2, "price": 19}.')
    if not (0 <= offset < 2**31 and 0 <= size < 2**31):
        raise RerankError(f"`offset` is {offset} and `size` is {size}; expected whole numbers from 0.")
    columns, matrix, texts = _ready_made(features, len(documents or ()))
    documents = [{}] * len(matrix) if documents is None else documents
    if {len(matrix), *map(len, texts.values())} != {len(documents)}:
        raise RerankError(f"The features need one row for each of the {len(documents)} documents.")
    scores = None
    if any("score" in document for document in documents):
        scores = as_numbers([document.get("score") for document in documents], 'Column "score"')
        if scores.ndim != 1:
            raise RerankError("A document's `score` must be one number.")
    ids = [document.get("id", position) for position, document in enumerate(documents)]
    whole = documents
    if texts:
        whole = [{**each, **{path: texts[path][at] for path in texts}} for at, each in enumerate(documents)]
    with np.errstate(over="ignore"):
        return RankRequest(
            query=as_text(query),
            ids=ids if set(map(type, ids)) == {str} and "".join(ids).isascii() else list(map(as_text, ids)),
            time_ms=now_ms() if time_ms is None else int(time_ms),
            matrix=matrix.astype(np.float32, copy=False),
            columns=columns,
            fields=DocumentFields(whole),
            whole_documents=True,
            first_stage_scores=None if scores is None else scores.astype(np.float32),
            context={
                as_text(key): as_text(value)
                for key, value in (context or {}).items()
                if not is_missing(value)
            },
            user_id="" if user_id is None else as_text(user_id),
            query_id="" if query_id is None else as_text(query_id),
            model=model or "",
            arm=arm or "",
            weights=_weights(weights or {}),
            offset=offset,
            size=size,
            explain=explain,
        )


def _weights(weights: Any) -> dict[str, float]:
    if not (
        isinstance(weights, Mapping) and all(isinstance(each, numbers.Real) for each in weights.values())
    ):
        raise RerankError(
            '`weights` must be numbers by objective, such as {"relevance": 0.7, "freshness": 0.3}.'
        )
    return {as_text(name): float(weight) for name, weight in weights.items()}


def _ready_made(features: Any, n_documents: int) -> tuple[tuple[str, ...], np.ndarray, dict[str, list[Any]]]:
    """Return the columns of numbers, their matrix, and the other columns by their paths as fields.

    Only the model knows whether text stands for a category or a number, so it travels as it is.
    """
    if (names := column_names(features)) is None:
        return (), np.empty((n_documents, 0)) if features is None else as_matrix(features), {}
    arrays = {name: array for name in names if (array := _as_floats(features[name])) is not None}
    texts = {READY_MADE + name: list(features[name]) for name in names if name not in arrays}
    return tuple(arrays), as_matrix(arrays) if arrays else np.empty((len(features[names[0]]), 0)), texts


def _as_floats(column: Any) -> np.ndarray | None:
    """Return None unless float32 can stand for the values."""
    if type(column) is list and set(map(type, column)) <= {float, NoneType}:
        return np.array(column, np.float64)
    if (values := np.asarray(column)).dtype.kind in "iu":  # large or negative ids may be categories
        return values if ((values >= 0) & (values < N_CODES)).all() else None
    return values if values.dtype.kind in "fb" and not has_categorical_type(column) else None
