from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ReloadRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReloadResponse(_message.Message):
    __slots__ = ("model_versions",)
    class ModelVersionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODEL_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    model_versions: _containers.ScalarMap[str, str]
    def __init__(self, model_versions: _Optional[_Mapping[str, str]] = ...) -> None: ...

class RerankRequest(_message.Message):
    __slots__ = ("query", "query_id", "user_id", "context", "time_ms", "model", "arm", "weights", "offset", "size", "ids", "first_stage_scores", "columns", "matrix", "fields", "documents_json", "opensearch_majors", "explain")
    class ContextEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class WeightsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    QUERY_FIELD_NUMBER: _ClassVar[int]
    QUERY_ID_FIELD_NUMBER: _ClassVar[int]
    USER_ID_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    TIME_MS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ARM_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    FIRST_STAGE_SCORES_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    MATRIX_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    DOCUMENTS_JSON_FIELD_NUMBER: _ClassVar[int]
    OPENSEARCH_MAJORS_FIELD_NUMBER: _ClassVar[int]
    EXPLAIN_FIELD_NUMBER: _ClassVar[int]
    query: str
    query_id: str
    user_id: str
    context: _containers.ScalarMap[str, str]
    time_ms: int
    model: str
    arm: str
    weights: _containers.ScalarMap[str, float]
    offset: int
    size: int
    ids: _containers.RepeatedScalarFieldContainer[str]
    first_stage_scores: bytes
    columns: _containers.RepeatedScalarFieldContainer[str]
    matrix: bytes
    fields: _containers.RepeatedCompositeFieldContainer[Field]
    documents_json: bytes
    opensearch_majors: _containers.RepeatedScalarFieldContainer[int]
    explain: bool
    def __init__(self, query: _Optional[str] = ..., query_id: _Optional[str] = ..., user_id: _Optional[str] = ..., context: _Optional[_Mapping[str, str]] = ..., time_ms: _Optional[int] = ..., model: _Optional[str] = ..., arm: _Optional[str] = ..., weights: _Optional[_Mapping[str, float]] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ..., ids: _Optional[_Iterable[str]] = ..., first_stage_scores: _Optional[bytes] = ..., columns: _Optional[_Iterable[str]] = ..., matrix: _Optional[bytes] = ..., fields: _Optional[_Iterable[_Union[Field, _Mapping]]] = ..., documents_json: _Optional[bytes] = ..., opensearch_majors: _Optional[_Iterable[int]] = ..., explain: _Optional[bool] = ...) -> None: ...

class Field(_message.Message):
    __slots__ = ("path", "kind", "counts", "numbers", "texts")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[Field.Kind]
        KIND_NUMBER: _ClassVar[Field.Kind]
        KIND_DATE: _ClassVar[Field.Kind]
        KIND_TEXT: _ClassVar[Field.Kind]
    KIND_UNSPECIFIED: Field.Kind
    KIND_NUMBER: Field.Kind
    KIND_DATE: Field.Kind
    KIND_TEXT: Field.Kind
    PATH_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    path: str
    kind: Field.Kind
    counts: bytes
    numbers: bytes
    texts: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, path: _Optional[str] = ..., kind: _Optional[_Union[Field.Kind, str]] = ..., counts: _Optional[bytes] = ..., numbers: _Optional[bytes] = ..., texts: _Optional[_Iterable[str]] = ...) -> None: ...

class RerankResponse(_message.Message):
    __slots__ = ("order", "scores", "query_id", "arm", "model", "model_version", "explanation", "notes", "weights", "parts", "worker")
    class WeightsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ORDER_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    QUERY_ID_FIELD_NUMBER: _ClassVar[int]
    ARM_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    EXPLANATION_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    order: bytes
    scores: bytes
    query_id: str
    arm: str
    model: str
    model_version: str
    explanation: Explanation
    notes: _containers.RepeatedScalarFieldContainer[str]
    weights: _containers.ScalarMap[str, float]
    parts: Explanation
    worker: int
    def __init__(self, order: _Optional[bytes] = ..., scores: _Optional[bytes] = ..., query_id: _Optional[str] = ..., arm: _Optional[str] = ..., model: _Optional[str] = ..., model_version: _Optional[str] = ..., explanation: _Optional[_Union[Explanation, _Mapping]] = ..., notes: _Optional[_Iterable[str]] = ..., weights: _Optional[_Mapping[str, float]] = ..., parts: _Optional[_Union[Explanation, _Mapping]] = ..., worker: _Optional[int] = ...) -> None: ...

class Explanation(_message.Message):
    __slots__ = ("features", "values", "contributions", "base")
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTIONS_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    features: _containers.RepeatedScalarFieldContainer[str]
    values: bytes
    contributions: bytes
    base: float
    def __init__(self, features: _Optional[_Iterable[str]] = ..., values: _Optional[bytes] = ..., contributions: _Optional[bytes] = ..., base: _Optional[float] = ...) -> None: ...

class SendEventsRequest(_message.Message):
    __slots__ = ("events_json",)
    EVENTS_JSON_FIELD_NUMBER: _ClassVar[int]
    events_json: bytes
    def __init__(self, events_json: _Optional[bytes] = ...) -> None: ...

class SendFallbacksRequest(_message.Message):
    __slots__ = ("fallbacks", "n_lost")
    FALLBACKS_FIELD_NUMBER: _ClassVar[int]
    N_LOST_FIELD_NUMBER: _ClassVar[int]
    fallbacks: _containers.RepeatedCompositeFieldContainer[Fallback]
    n_lost: int
    def __init__(self, fallbacks: _Optional[_Iterable[_Union[Fallback, _Mapping]]] = ..., n_lost: _Optional[int] = ...) -> None: ...

class Fallback(_message.Message):
    __slots__ = ("request", "reason", "waited_ms", "age_ms")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    WAITED_MS_FIELD_NUMBER: _ClassVar[int]
    AGE_MS_FIELD_NUMBER: _ClassVar[int]
    request: RerankRequest
    reason: str
    waited_ms: float
    age_ms: int
    def __init__(self, request: _Optional[_Union[RerankRequest, _Mapping]] = ..., reason: _Optional[str] = ..., waited_ms: _Optional[float] = ..., age_ms: _Optional[int] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("n_stored",)
    N_STORED_FIELD_NUMBER: _ClassVar[int]
    n_stored: int
    def __init__(self, n_stored: _Optional[int] = ...) -> None: ...
