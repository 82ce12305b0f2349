"""Learn rankers from judgments and feature files."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rerank_trainer.lambdamart.estimator import LambdaMARTRanker

__all__ = ["LambdaMARTRanker"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that the CLI does not wait for scikit-learn."""
    if name != "LambdaMARTRanker":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rerank_trainer.lambdamart.estimator import LambdaMARTRanker

    return LambdaMARTRanker
