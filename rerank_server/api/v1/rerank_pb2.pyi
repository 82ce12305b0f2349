from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RerankRequest(_message.Message):
    __slots__ = ("query", "query_id", "user_id", "context", "time_ms", "model", "ids", "first_stage_scores", "columns", "matrix", "fields", "whole_documents", "explain")
    class ContextEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    QUERY_FIELD_NUMBER: _ClassVar[int]
    QUERY_ID_FIELD_NUMBER: _ClassVar[int]
    USER_ID_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    TIME_MS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    FIRST_STAGE_SCORES_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    MATRIX_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    WHOLE_DOCUMENTS_FIELD_NUMBER: _ClassVar[int]
    EXPLAIN_FIELD_NUMBER: _ClassVar[int]
    query: str
    query_id: str
    user_id: str
    context: _containers.ScalarMap[str, str]
    time_ms: int
    model: str
    ids: _containers.RepeatedScalarFieldContainer[str]
    first_stage_scores: bytes
    columns: _containers.RepeatedScalarFieldContainer[str]
    matrix: bytes
    fields: _containers.RepeatedCompositeFieldContainer[Field]
    whole_documents: bool
    explain: bool
    def __init__(self, query: _Optional[str] = ..., query_id: _Optional[str] = ..., user_id: _Optional[str] = ..., context: _Optional[_Mapping[str, str]] = ..., time_ms: _Optional[int] = ..., model: _Optional[str] = ..., ids: _Optional[_Iterable[str]] = ..., first_stage_scores: _Optional[bytes] = ..., columns: _Optional[_Iterable[str]] = ..., matrix: _Optional[bytes] = ..., fields: _Optional[_Iterable[_Union[Field, _Mapping]]] = ..., whole_documents: _Optional[bool] = ..., explain: _Optional[bool] = ...) -> None: ...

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
    __slots__ = ("order", "scores", "query_id", "arm", "model", "model_version", "explanation", "notes")
    ORDER_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    QUERY_ID_FIELD_NUMBER: _ClassVar[int]
    ARM_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    EXPLANATION_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    order: bytes
    scores: bytes
    query_id: str
    arm: str
    model: str
    model_version: str
    explanation: Explanation
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, order: _Optional[bytes] = ..., scores: _Optional[bytes] = ..., query_id: _Optional[str] = ..., arm: _Optional[str] = ..., model: _Optional[str] = ..., model_version: _Optional[str] = ..., explanation: _Optional[_Union[Explanation, _Mapping]] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...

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
