"""What a label is worth: the gain that NDCG and the lambdas use."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, cast

import numpy as np

from rerank_server.core.errors import RerankError

GainRule = Literal["exponential", "linear"] | Mapping[float, float]

# Grades run up to about 5. Larger labels (0/1/10/100, click rates) are gains already.
LARGEST_GRADE = 5


@dataclass(frozen=True)
class Gain:
    """A rule from label to gain. Grades count from `floor`, and lower labels are worth nothing either."""

    rule: GainRule
    floor: float = 0.0

    @property
    def description(self) -> str:
        if isinstance(self.rule, str):
            formula = "2^grade - 1" if self.rule == "exponential" else "the grade itself"
            return f"{formula}, counted from {self.floor:g}" if self.floor else formula
        return ", ".join(f"{label:g} = {gain:g}" for label, gain in sorted(self.rule.items()))

    def __call__(self, labels: np.ndarray) -> np.ndarray:
        if self.rule == "linear":
            return np.maximum(labels - self.floor, 0.0)
        if self.rule == "exponential":
            if labels.max(initial=self.floor) - self.floor > 100:
                raise RerankError(
                    f"Label {labels.max():g} is too large for 2^grade - 1. Use the linear gain."
                )
            return np.exp2(np.maximum(labels - self.floor, 0.0)) - 1
        if isinstance(self.rule, str):
            raise RerankError(f'Unknown gain "{self.rule}". Use "exponential", "linear" or a table.')
        distinct, position = np.unique(labels, return_inverse=True)
        gains = np.array([self.rule.get(label, np.nan) for label in distinct.tolist()], dtype=np.float64)
        if (bad := ~(np.isfinite(gains) & (gains >= 0))).any():
            raise RerankError(f"The gain table needs a gain of 0 or more for label {distinct[bad][0]:g}.")
        return gains[position]


def choose_gain(labels: np.ndarray, rule: GainRule | None = None) -> Gain:
    """Return `rule`, or by default the one that suits the labels' scale.

    >>> choose_gain(np.array([0, 3]))(np.array([0, 1, 3])).tolist()
    [0.0, 1.0, 7.0]
    >>> choose_gain(np.array([0, 1, 10, 100])).description
    'the grade itself'
    """
    floor = 0.0 if (labels > 0).any() else float(labels.min(initial=0))
    is_graded = labels.max(initial=floor) - floor <= LARGEST_GRADE
    return Gain(rule or ("exponential" if is_graded else "linear"), floor)


def parse_gain(text: str | None) -> GainRule | None:
    """Read a rule as the command line spells it.

    >>> parse_gain("0=0, 1=1, 2=10")
    {0.0: 0.0, 1.0: 1.0, 2.0: 10.0}
    """
    if text is None or text == "exponential" or text == "linear":
        return cast("GainRule | None", text)
    try:
        return {float(label): float(gain) for label, gain in (pair.split("=") for pair in text.split(","))}
    except ValueError:
        raise RerankError(
            f'--gain is "{text}"; expected exponential, linear, or a table such as "0=0,1=1,2=10".'
        ) from None
