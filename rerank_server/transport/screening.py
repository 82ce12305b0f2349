"""Refuses a request that is past a limit, before parsing it could take much time or memory."""

import math
from functools import cache
from typing import Any, TypeVar

import msgspec
import numpy as np
from google.protobuf.message import DecodeError, Message

from rerank_server.api.v1 import rerank_pb2 as pb
from rerank_server.core.errors import RerankError
from rerank_server.core.jit import kernel
from rerank_server.core.limits import (
    MAX_CONTEXT_KEYS,
    MAX_JSON_DEPTH,
    MAX_NAME_CHARACTERS,
    MAX_QUERY_CHARACTERS,
    MAX_VALUES,
    TooLargeError,
    check_limit,
)
from rerank_server.core.request import RankRequest
from rerank_server.core.wire import decode_request

M = TypeVar("M", bound=Message)
T = TypeVar("T")
_TOO_MANY = f"The request holds over {MAX_VALUES:,} values. Send only the fields that are read."
_QUOTE, _BACKSLASH, _COMMA, _OPEN, _CLOSE = b'"\\,{}'


def parse_message(content: bytes, kind: type[M]) -> M:
    if len(content) > MAX_VALUES and _count_entries(_bytes(content), _nesting(kind.DESCRIPTOR)) > MAX_VALUES:
        raise TooLargeError(_TOO_MANY)
    try:
        return kind.FromString(content)
    except DecodeError:
        raise RerankError(f"The message is not a valid {kind.DESCRIPTOR.name}.") from None


def parse_request(content: bytes, deadline: float = math.inf) -> RankRequest:
    message, documents = parse_message(content, pb.RerankRequest), None
    if message.HasField("documents_json"):
        documents = parse_json(message.documents_json, list[dict[str, Any]])
    return decode_request(message, deadline, documents)


def parse_json(body: bytes, schema: type[T]) -> T:
    n_values, depth = _measure_json(_bytes(body))
    if depth > MAX_JSON_DEPTH:
        raise TooLargeError(f"The body is nested more than {MAX_JSON_DEPTH} deep.")
    if n_values > MAX_VALUES:
        raise TooLargeError(_TOO_MANY)
    try:
        return msgspec.json.decode(body, type=schema)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RerankError(f"Cannot read the body: {error}.") from None


def screen_request(request: RankRequest) -> None:
    """These parts are logged or cached, and so outlive the request."""
    check_limit(len(request.query), MAX_QUERY_CHARACTERS, "characters in its query")
    longest = max(len(request.user_id), len(request.query_id), len(request.model), len(request.arm))
    check_limit(longest, MAX_NAME_CHARACTERS, "characters in its user_id, query_id, model or arm")
    if context := request.context:
        check_limit(len(context), MAX_CONTEXT_KEYS, "keys in its context")
        size = sum(map(len, context)) + sum(map(len, context.values()))
        check_limit(size, MAX_QUERY_CHARACTERS, "characters in its context")


def warm_up() -> None:
    _count_entries(_bytes(b""), np.zeros((1, 1), np.int64))
    _measure_json(_bytes(b""))


def _bytes(content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.uint8)


@cache
def _nesting(root: Any) -> np.ndarray:
    """Return, by message type and field number, the field's message type. The root is 0, and never nested."""
    types, table = [root], np.zeros((32, 64), np.int64)
    for number, kind in enumerate(types):
        for field in kind.fields:
            if field.message_type:
                table[number, field.number] = len(types)
                types.append(field.message_type)
    return table


@kernel
def _count_entries(data: np.ndarray, nesting: np.ndarray) -> int:
    """Count a message's fields and those of the messages in it, up to the limit or a malformed one."""
    kinds, ends = np.zeros(len(nesting), np.int64), np.full(len(nesting), len(data))
    at = depth = count = 0
    while at < len(data) and count <= MAX_VALUES:
        while depth and at >= ends[depth]:
            depth -= 1
        tag, at = _varint(data, at)
        number, wire_type, count = tag >> 3, tag & 7, count + 1
        if wire_type in (0, 2):
            value, at = _varint(data, at)
            if wire_type == 2:
                if not 0 <= value <= len(data):
                    break
                if 0 <= number < nesting.shape[1] and nesting[kinds[depth], number]:
                    depth += 1
                    kinds[depth], ends[depth] = nesting[kinds[depth - 1], number], at + value
                else:
                    at += value
        elif wire_type in (1, 5):
            at += 8 if wire_type == 1 else 4
    return count


@kernel(no_cpython_wrapper=True)
def _varint(data: np.ndarray, at: int) -> tuple[int, int]:
    value: Any = 0
    for shift in range(0, 70, 7):
        if at == len(data):
            break
        value, at = value | np.int64(data[at] & 127) << shift, at + 1
        if data[at - 1] < 128:
            break
    return value, at


@kernel
def _measure_json(data: np.ndarray) -> tuple[int, int]:
    """Return about how many values there are, and how deep they lie. Stop at either limit."""
    at = n_values = depth = deepest = 0
    while at < len(data) and n_values <= MAX_VALUES and deepest <= MAX_JSON_DEPTH:
        byte, at = data[at], at + 1
        if byte == _QUOTE:
            while at < len(data) and data[at] != _QUOTE:
                at += 1 + (data[at] == _BACKSLASH)
            at += 1
        elif byte | 32 == _OPEN:  # a square bracket differs in one bit
            n_values, depth = n_values + 1, depth + 1
            deepest = max(deepest, depth)
        else:
            n_values, depth = n_values + (byte == _COMMA), depth - (byte | 32 == _CLOSE)
    return n_values, deepest
