"""Learn rankers from judgments and feature files."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rerank_trainer.rankers import (
        HybridRanker,
        LambdaMARTRanker,
        MultiTaskRanker,
        NeuralRanker,
        RankBoostRanker,
    )

__all__ = ["HybridRanker", "LambdaMARTRanker", "MultiTaskRanker", "NeuralRanker", "RankBoostRanker"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that the CLI does not wait for scikit-learn."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.rankers"), name)
