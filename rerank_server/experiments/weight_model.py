"""A linear model that predicts what each choice of weights would earn on a search."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from rerank_server.core.errors import RerankError
from rerank_server.core.files import replacing
from rerank_server.core.phrases import words_of
from rerank_server.core.weights import check_weights

FILE_NAME, VERSION = "weights.json", 1
MAX_WORDS = 16


def tokens_of(query: str, signals: Mapping[str, str]) -> list[str]:
    """Return a search's features: `name=value` for each signal, and the query's distinct words."""
    return [*map("=".join, signals.items()), *dict.fromkeys(words_of(query)[:MAX_WORDS])]


class WeightModel(msgspec.Struct):
    """A choice's value is its intercept plus its coefficient for each of a search's tokens.

    Attributes:
        facts: What it was trained on.
    """

    version: int
    choices: list[dict[str, float]]
    signals: list[str]
    intercepts: list[float]
    coefficients: dict[str, list[float]]
    facts: dict[str, Any] = {}

    def best_choice(self, query: str, signals: Mapping[str, str]) -> int:
        rows = filter(None, map(self.coefficients.get, tokens_of(query, signals)))
        values = list(map(sum, zip(self.intercepts, *rows, strict=True)))
        return values.index(max(values))

    def save(self, folder: Path) -> None:
        with replacing(folder / FILE_NAME) as draft:
            draft.write_bytes(msgspec.json.encode(self))


def load_weight_model(folder: Path) -> WeightModel:
    path, advice = folder / FILE_NAME, "Make one with `rerank experiment train`."
    try:
        written = msgspec.json.decode(path.read_bytes())
        if (
            isinstance(written, dict)
            and isinstance(version := written.get("version"), int)
            and version > VERSION
        ):
            raise ValueError("a later release wrote it")
        model = msgspec.convert(written, WeightModel)
        if {len(model.intercepts), *map(len, model.coefficients.values())} != {len(model.choices) or None}:
            raise ValueError("it does not have one coefficient for each choice")
        for weights in model.choices:
            check_weights(weights)
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RerankError(f"{path}: cannot read the weight model: {cause}. {advice}") from None
    return model
