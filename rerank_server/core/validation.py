"""Turns pydantic's findings into one message that says where, what and what next."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from rerank_server.core.errors import RerankError, suggest

T = TypeVar("T")


def validated(schema: TypeAdapter[T], value: Any, where: str) -> T:
    try:
        return schema.validate_python(value)
    except ValidationError as failure:
        errors = failure.errors()
        # A misspelt key also shows as a missing one, which is the less useful half.
        error = next((error for error in errors if error["type"] == "extra_forbidden"), errors[0])
        path = ".".join(str(part) for part in error["loc"] if not str(part).startswith(("<", "[")))
        raise RerankError(f"{where}{', ' if path else ''}{path}: {_describe(error, schema)}") from None


def _describe(error: Mapping[str, Any], schema: TypeAdapter[Any]) -> str:
    """Never quotes the value, which may be a secret."""
    if error["type"] == "extra_forbidden":
        *path, key = error["loc"]
        return f"unknown key. {suggest(str(key), _keys_at(schema.json_schema(), path))}"
    if error["type"] in ("model_type", "dict_type"):
        return "expected keys with values."
    message = str(error["msg"]).removeprefix("Value error, ")
    return f"{message[0].lower()}{message[1:]}."


def _keys_at(root: dict[str, Any], path: list[Any]) -> list[str]:
    def objects(schema: dict[str, Any]) -> list[dict[str, Any]]:
        if "$ref" in schema:
            return objects(root["$defs"][schema["$ref"].rpartition("/")[2]])
        options = schema.get("anyOf") or schema.get("oneOf")
        return [found for option in options for found in objects(option)] if options else [schema]

    found = objects(root)
    for key in map(str, path):
        if key.startswith("<"):  # the tag of a union's member is that member's first key
            found = [
                schema for schema in found if next(iter(schema.get("properties", ())), None) == key[1:-1]
            ]
        else:
            found = [
                each for schema in found for inner in _schemas_under(schema, key) for each in objects(inner)
            ]
    return [key for schema in found for key in schema.get("properties", ())]


def _schemas_under(schema: dict[str, Any], key: str) -> list[dict[str, Any]]:
    inner = [
        schema.get("properties", {}).get(key),
        schema.get("additionalProperties"),
        *schema.get("patternProperties", {}).values(),
    ]
    return [each for each in inner if isinstance(each, dict)]
