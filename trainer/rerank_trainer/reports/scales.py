"""Maps numbers to places on a chart."""

import math
from collections.abc import Iterable


class Scale:
    """An axis that covers some values, and begins and ends on round ticks.

    >>> scale = Scale([0.12, 0.48])
    >>> scale.ticks, round(scale(0.3))
    ([0.1, 0.2, 0.3, 0.4, 0.5], 50)
    """

    def __init__(self, values: Iterable[float | None], *, least_step: float = 0.001) -> None:
        known = [value for value in values if value is not None]
        low, high = min(known), max(known)
        rough = max((high - low) / 5, least_step)
        unit = 10 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        first = math.floor(low / step)
        self.ticks = [round(at * step, 10) for at in range(first, max(math.ceil(high / step), first + 1) + 1)]

    def __call__(self, value: float) -> float:
        """Return the percentage of the way along the axis."""
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)
