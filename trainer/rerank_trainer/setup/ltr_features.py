"""Turns a feature set of the OpenSearch LTR plugin into our features."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from rerank_server.core.errors import RerankError
from rerank_server.core.templates import PLACEHOLDER

_QUERY_NAMES = ("keywords", "query", "q", "query_string", "search_term", "text")


def read_feature_set(path: Path, query_parameter: str | None = None) -> dict[str, Any]:
    """Read the body that created a set, or the reply to a GET of it. The features keep their order.

    The parameter that holds the query becomes `{{query}}`, and any other a key of the context.
    """
    try:
        written = json.loads(path.read_bytes())
        written = written.get("_source", written)
        entries = list(written.get("featureset", written)["features"])
        templates = {str(entry["name"]): _template(entry, path) for entry in entries}
    except OSError as error:
        raise RerankError(f"{path}: cannot read the feature set: {error.strerror}.") from error
    except RerankError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise RerankError(
            f"{path}: expected JSON with featureset.features, as from GET /_ltr/_featureset/NAME ({error})."
        ) from error
    if not entries:
        raise RerankError(f"{path}: this set has no features.")
    for name, count in Counter(str(entry["name"]) for entry in entries).items():
        if count > 1:
            raise RerankError(f'{path}: there are two features named "{name}". Rename one.')
    names = list(dict.fromkeys(PLACEHOLDER.findall(" ".join(templates.values()))))
    for name in names:
        if not re.fullmatch(r"[\w.-]+", name):
            raise RerankError(
                f"{path}: {{{{{name[:40]}}}}} is more than a placeholder. Write that feature by hand."
            )
    query = query_parameter or next(
        (name for name in (*_QUERY_NAMES, *names[: len(names) == 1]) if name in names), None
    )
    if names and query not in names:
        raise RerankError(f"{path}: say with --query-parameter which of {', '.join(names)} holds the query.")

    def ours(name: str) -> Any:
        text = PLACEHOLDER.sub(
            lambda found: "{{query}}" if found[1] == query else f"{{{{context.{found[1]}}}}}", templates[name]
        )
        try:
            return json.loads(text)
        except ValueError:
            raise RerankError(
                f'{path}: the template of "{name}" is no JSON. Put quotes around its placeholders.'
            ) from None

    return {name: {"query": ours(name)} for name in templates}


def _template(entry: dict[str, Any], path: Path) -> str:
    if (language := entry.get("template_language", "mustache")) != "mustache":
        raise RerankError(
            f'{path}: "{entry["name"]}" is a {language}, which has no equal here. '
            "Remove it, or write it as a query."
        )
    return (
        entry["template"]
        if isinstance(entry["template"], str)
        else json.dumps(entry["template"], ensure_ascii=False)
    )
