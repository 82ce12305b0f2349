"""Writes our features as LTR features that are never missing and never negative.

Lucene forbids negative scores, and the plugin's versions disagree about missing ones. So each split reads a
view of its feature that already holds, for a missing value, a number which goes the way the split learned.
"""

import json
from typing import Any, NamedTuple

from rerank_server.core.errors import RerankError
from rerank_server.core.features.definitions import Definition, FieldFeature, QueryFeature
from rerank_server.core.templates import PLACEHOLDER

HIGH = 2.0**127  # above every threshold, and exact in float32

_REDUCTIONS = {"mean": "sum / n", "min": "min", "max": "max", "sum": "sum"}
_SCRIPT = (
    "double n = 0, sum = 0, min = Double.MAX_VALUE, max = -Double.MAX_VALUE;"
    " if (doc.containsKey(params.field)) { for (def v : doc[params.field]) {"
    " double x = v instanceof Boolean ? (v ? 1 : 0) : v;"
    " n++; sum += x; min = Math.min(min, x); max = Math.max(max, x); } }"
    " return n == 0 ? params.missing : Math.max(0, params.sign * %s);"
)


class View(NamedTuple):
    """`max(x, 0)`, or `max(-x, 0)` if negated; where `x` is missing, HIGH or 0."""

    feature: str
    negated: bool = False
    missing_high: bool = False

    @property
    def name(self) -> str:
        return self.feature + ":negated" * self.negated + ":missing_high" * self.missing_high


def check_expressible(name: str, definition: Definition | None) -> None:
    is_number = (
        isinstance(definition, FieldFeature)
        and definition.reads()[1] == "number"
        and definition.reduce in _REDUCTIONS
    )
    if definition and not (is_number or isinstance(definition, QueryFeature)):
        raise RerankError(
            f'The feature "{name}", {json.dumps(definition.written())}, cannot be exported: only queries and '
            "numeric fields can. Train without it."
        )


def ltr_feature(view: View, definition: Definition | None) -> dict[str, Any]:
    """Return an entry of an LTR feature set."""
    missing = HIGH if view.missing_high else 0.0
    template: dict[str, Any]
    if isinstance(definition, FieldFeature):
        script = {
            "source": _SCRIPT % _REDUCTIONS[definition.reduce],
            "params": {"field": definition.field, "missing": missing, "sign": -1.0 if view.negated else 1.0},
        }
        template = {"script_score": {"query": {"match_all": {}}, "script": script}}
    else:
        assert isinstance(definition, QueryFeature)
        rest = {"bool": {"must_not": definition.query}} if view.missing_high else {"match_all": {}}
        matched = _constant(definition.query, 0.0) if view.negated else definition.query
        template = {"dis_max": {"queries": [matched, _constant(rest, missing)]}}
    placeholders = PLACEHOLDER.findall(json.dumps(template))
    params = sorted({placeholder.partition(".")[0] for placeholder in placeholders})
    return {"name": view.name, "params": params, "template_language": "mustache", "template": template}


def _constant(query: Any, score: float) -> dict[str, Any]:
    return {"constant_score": {"filter": query, "boost": score}}
