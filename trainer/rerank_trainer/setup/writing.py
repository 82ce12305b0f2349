"""Spells a suggested config as short, commented YAML."""

import io
import json
from typing import Any

from ruamel.yaml import YAML

from rerank_server.config import Config
from rerank_trainer.setup.suggesting import Suggestion

SCHEMA_FILE = "rerank.schema.json"
_VARIABLE = r"\$\{\w+\}"


def config_schema() -> str:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Config.model_json_schema()}
    return json.dumps(json.loads(json.dumps(schema), object_hook=_as_written), indent=1) + "\n"


def _as_written(node: dict[str, Any]) -> dict[str, Any]:
    """Any value may come from the environment, and a duration's default is held in other units."""
    if node.get("type") == "string" and isinstance(node.get("default"), int):
        del node["default"]
    if isinstance(node.get("pattern"), str):
        return node | {"pattern": f"{_VARIABLE}|{node['pattern']}"}
    if node.get("type") in ("integer", "number", "boolean"):
        return node | {"type": [node["type"], "string"], "pattern": _VARIABLE}
    return node


def config_text(opensearch: dict[str, Any], suggestion: Suggestion) -> str:
    lines = [
        f"# yaml-language-server: $schema={SCHEMA_FILE}",
        _entry("opensearch", opensearch),
        "",
        "# The query that your application sends. If that is another, put it here before you train.",
        _entry("first_stage", suggestion.first_stage),
        "",
        "features:",
    ]
    for reason, group in suggestion.features.items():
        lines += [f"  # {reason}", *(f"  {_entry(name, definition)}" for name, definition in group.items())]
    lines += ["", "models:", "  ltr: models/ltr  # `rerank train` writes it"]
    if suggestion.objectives:
        example = {"relevance": 0.8} | dict.fromkeys(suggestion.objectives, 0.2 / len(suggestion.objectives))
        lines += ["", "# These change no order until they have weights.", "objectives:"]
        lines += [f"  {_entry(name, settings)}" for name, settings in suggestion.objectives.items()]
        lines.append(f"# {_entry('weights', example)}")
    return "\n".join(lines) + "\n"


def _entry(key: str, value: Any) -> str:
    """Return one line. Going through JSON keeps a list that is used twice from becoming an anchor."""
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.default_flow_style, writer.width = True, 2**30
    writer.representer.sort_base_mapping_type_on_output = False
    writer.dump(json.loads(json.dumps({key: value})), text)
    return text.getvalue().strip()[1:-1]
