"""OpenSearch queries with placeholders. The plugin fills in the same ones, by the same rule."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, Field, JsonValue

PLACEHOLDER = re.compile(r"\{\{\s*(.*?)\s*\}\}")
_KNOWN = re.compile(r"query|user_id|now|context\.[\w.-]+")


def render(template: Any, values: Mapping[str, str]) -> Any:
    """Fill in string values in one pass, so that whatever a user typed stays text.

    >>> render({"match": {"title": "{{query}}"}}, {"query": 'a "b" {{now}}', "now": "1"})
    {'match': {'title': 'a "b" {{now}}'}}
    """
    if isinstance(template, dict):
        return {key: render(value, values) for key, value in template.items()}
    if isinstance(template, list):
        return [render(value, values) for value in template]
    if isinstance(template, str):
        return PLACEHOLDER.sub(lambda match: values[match[1]], template)
    return template


def _made_safe(template: Any, path: tuple[str, ...] = ()) -> Any:
    """Check the placeholders, and keep users' text from being read as code or query syntax."""
    if isinstance(template, list):
        return [_made_safe(value, path) for value in template]
    if isinstance(template, dict):
        if any(PLACEHOLDER.search(key) for key in template):
            raise ValueError("a placeholder may stand in a value, but not in a key")
        safe = {key: _made_safe(value, (*path, key)) for key, value in template.items()}
        if path[-1:] == ("query_string",) and PLACEHOLDER.search(str(safe.get("query"))):
            safe.setdefault("escape", True)
        return safe
    for name in PLACEHOLDER.findall(template) if isinstance(template, str) else ():
        if not _KNOWN.fullmatch(name):
            raise ValueError(f"unknown placeholder {{{{{name}}}}}; use query, user_id, now or context.KEY")
        if path[-1].endswith("script") or (
            path[-1] in ("source", "inline") and "".join(path[-2:-1]).endswith("script")
        ):
            raise ValueError(f"{{{{{name}}}}} would let a searcher write the script; pass it in `params`")
    return template


QueryTemplate = Annotated[dict[str, JsonValue], Field(min_length=1, max_length=1), AfterValidator(_made_safe)]
