"""How much each objective counts."""

from collections.abc import Mapping

from rerank_server.core.errors import RerankError

RELEVANCE = "relevance"
MAX_WEIGHT = 1e6


def check_weights(weights: Mapping[str, float]) -> dict[str, float]:
    for name, weight in weights.items():
        if not 0 <= weight <= MAX_WEIGHT:
            raise RerankError(f'The weight of "{name[:100]}" is {weight}; expected 0 to {MAX_WEIGHT:g}')
    if not any(weights.values()):
        raise RerankError("At least one weight must be above 0")
    return dict(weights)


def spell_weights(weights: Mapping[str, float]) -> str:
    """Return the one spelling by which logs and policies know these weights.

    >>> spell_weights({"freshness": 0.7, "diversity": 0, "relevance": 0.3})
    'relevance=0.3,freshness=0.7'
    """
    names = sorted(weights, key=lambda name: (name != RELEVANCE, name))
    return ",".join([f"{name}={weights[name]:g}" for name in names if weights[name]])


def read_weights(spelling: str) -> dict[str, float]:
    try:
        pairs = [pair.split("=") for pair in spelling.split(",")]
        return check_weights({name.strip(): float(weight) for name, weight in pairs})
    except ValueError:
        raise RerankError(
            f'The weights are "{spelling[:100]}"; expected numbers from 0, as in relevance=0.7,freshness=0.3.'
        ) from None
