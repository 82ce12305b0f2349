"""Requests and rankings to and from their protobuf messages."""

import math
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np

from rerank_server.api.v1 import rerank_pb2 as pb
from rerank_server.core.clock import now_ms
from rerank_server.core.document_fields import DocumentFields, to_json
from rerank_server.core.errors import RerankError
from rerank_server.core.events import Fallback, check_count
from rerank_server.core.limits import MAX_CANDIDATES, MAX_FEATURES, MAX_FIELDS, check_limit
from rerank_server.core.request import Explanation, FieldKind, Fields, FieldValues, Ranking, RankRequest

_THIS_WORKER = 1 + secrets.randbits(63)  # process ids repeat between containers
_KINDS: dict[int, FieldKind] = {
    pb.Field.KIND_NUMBER: "number",
    pb.Field.KIND_DATE: "date",
    pb.Field.KIND_TEXT: "text",
}


def decode_request(
    message: pb.RerankRequest, deadline: float = math.inf, documents: list[dict[str, Any]] | None = None
) -> RankRequest:
    """Check every length here, since kernels read these arrays without checks.

    `documents` are the message's `documents_json`, which the caller has screened and parsed.
    """
    n_candidates, names, matrix = len(ids := message.ids), message.columns, message.matrix
    check_limit(n_candidates, MAX_CANDIDATES, "candidates")
    check_limit(len(names), MAX_FEATURES, "columns")
    columns = tuple(names[:])  # a slice copies in one call
    width = len(columns) or len(matrix) // (4 * max(n_candidates, 1))
    scores = message.first_stage_scores
    return RankRequest(
        query=message.query,
        ids=ids,
        time_ms=message.time_ms if message.HasField("time_ms") else now_ms(),
        matrix=_unpack("matrix", matrix, "<f4", n_candidates * width).reshape(n_candidates, width),
        columns=columns,
        fields=_decode_fields(message.fields, documents, n_candidates),
        whole_documents=documents is not None,
        opensearch_majors=message.opensearch_majors,
        first_stage_scores=_unpack("first_stage_scores", scores, "<f4", n_candidates) if scores else None,
        context=message.context,
        user_id=message.user_id,
        query_id=message.query_id,
        model=message.model,
        arm=message.arm,
        weights=message.weights,
        offset=message.offset,
        size=message.size,
        explain=message.explain,
        deadline=deadline,
    )


def _decode_fields(
    fields: Sequence[pb.Field], documents: list[dict[str, Any]] | None, n_candidates: int
) -> Fields:
    if documents is None:
        check_limit(n_fields := len(fields), MAX_FIELDS, "fields")
        return dict(_decode_field(field, n_candidates) for field in fields) if n_fields else {}
    if fields or len(documents) != n_candidates:
        raise RerankError("With documents_json, a request needs one document for each id, and no fields.")
    return DocumentFields(documents)


def _decode_field(field: pb.Field, n_candidates: int) -> tuple[tuple[str, FieldKind], FieldValues]:
    name = f'field "{field.path[:100]}"'
    if field.kind not in _KINDS:
        raise RerankError(f"The request's {name} has no kind.")
    counts = _unpack(f"{name} counts", field.counts, "<i4", n_candidates)
    listed = counts.tolist()  # numpy's reductions take longer on a window's few values
    is_text, n_values = field.kind == pb.Field.KIND_TEXT, sum(listed)
    if min(listed, default=0) < 0 or (is_text and len(field.texts) != n_values):
        raise RerankError(f"The request's {name} has counts that do not fit its values.")
    values = field.texts[:] if is_text else _unpack(name, field.numbers, "<f8", n_values)
    return (field.path, _KINDS[field.kind]), FieldValues(counts, values)


def _unpack(name: str, packed: bytes, dtype: str, length: int) -> np.ndarray:
    if len(packed) != (expected := length * int(dtype[-1])):
        raise RerankError(f"The request's {name} holds {len(packed)} bytes; expected {expected}.")
    return np.frombuffer(packed, dtype)


def _pack(array: object, dtype: str) -> bytes:
    return np.asarray(array, dtype).tobytes()


def encode_request(request: RankRequest) -> pb.RerankRequest:
    kinds = {kind: number for number, kind in _KINDS.items()}
    scores = request.first_stage_scores
    message = pb.RerankRequest(
        query=request.query,
        ids=request.ids,
        time_ms=request.time_ms,
        matrix=_pack(request.matrix, "<f4"),
        columns=request.columns,
        opensearch_majors=request.opensearch_majors,
        first_stage_scores=b"" if scores is None else _pack(scores, "<f4"),
        context=request.context,
        user_id=request.user_id,
        query_id=request.query_id,
        model=request.model,
        arm=request.arm,
        weights=request.weights,
        offset=request.offset,
        size=request.size,
        explain=request.explain,
    )
    if isinstance(request.fields, DocumentFields):
        message.documents_json = to_json(request.fields.documents)
        return message
    for (path, kind), (counts, values) in request.fields.items():
        content = {"texts": values} if kind == "text" else {"numbers": _pack(values, "<f8")}
        message.fields.add(path=path, kind=kinds[kind], counts=_pack(counts, "<i4"), **content)
    return message


def encode_ranking(ranking: Ranking) -> pb.RerankResponse:
    message = pb.RerankResponse(
        order=_pack(ranking.order, "<i4"),
        scores=_pack(ranking.scores, "<f4"),
        query_id=ranking.query_id,
        arm=ranking.arm,
        model=ranking.model,
        model_version=ranking.model_version,
        notes=ranking.notes,
        worker=_THIS_WORKER,
    )
    if ranking.weights:
        message.weights.update(ranking.weights)
    if ranking.explanation:
        _encode_explanation(ranking.explanation, message.explanation)
    if ranking.parts:
        _encode_explanation(ranking.parts, message.parts)
    return message


def _encode_explanation(explanation: Explanation, message: pb.Explanation) -> None:
    message.features.extend(explanation.features)
    message.values = _pack(explanation.values, "<f4")
    message.contributions = _pack(explanation.contributions, "<f4")
    message.base = explanation.base


def decode_ranking(message: pb.RerankResponse, candidate_ids: Sequence[str]) -> Ranking:
    def explanation(sent: pb.Explanation) -> Explanation:
        shape = (len(candidate_ids), len(sent.features))
        values, contributions = (
            np.frombuffer(part, "<f4").reshape(shape) for part in (sent.values, sent.contributions)
        )
        return Explanation(tuple(sent.features), values, contributions, sent.base)

    return Ranking(
        order=np.frombuffer(message.order, "<i4"),
        scores=np.frombuffer(message.scores, "<f4"),
        candidate_ids=candidate_ids,
        query_id=message.query_id,
        arm=message.arm,
        model=message.model,
        model_version=message.model_version,
        explanation=explanation(message.explanation) if message.HasField("explanation") else None,
        weights=dict(message.weights) if message.weights else {},
        parts=explanation(message.parts) if message.HasField("parts") else None,
        notes=tuple(message.notes),
    )


def decode_fallbacks(message: pb.SendFallbacksRequest) -> list[Fallback]:
    check_count(len(message.fallbacks))
    return [
        Fallback(decode_request(each.request), each.reason[:100], each.waited_ms, each.age_ms)
        for each in message.fallbacks
    ]
