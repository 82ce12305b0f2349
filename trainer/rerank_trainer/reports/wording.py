"""How results are spelt, in the terminal and in the report alike."""

from collections.abc import Mapping

from rerank_trainer.evaluation.comparison import Comparison
from rerank_trainer.evaluation.statistics import Estimate

TESTS = (
    "Changes are from {baseline}, query by query. Each interval stands alone; "
    "p is the paired t-test's, Holm-adjusted for all the tests in its table."
)


def scope(comparison: Comparison, kind: str) -> str:
    n_measured = comparison.overall.n_queries
    n_empty = comparison.dataset.n_queries - n_measured
    text = f"{n_measured:,} {kind} {'query' if n_measured == 1 else 'queries'}"
    return f"{text} ({n_empty:,} more had nothing relevant)" if n_empty else text


def interval(estimate: Estimate, sign: str = "") -> str:
    return "-" if estimate.low is None else f"{estimate.low:{sign}.4f} to {estimate.high:{sign}.4f}"


def p_value(value: float) -> str:
    return "<0.001" if value < 0.001 else f"{value:.3f}"


def as_flags(settings: Mapping[str, float]) -> str:
    return " ".join(f"--{name.replace('_', '-')} {value:g}" for name, value in settings.items())
