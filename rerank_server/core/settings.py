"""Kinds of value that several sections of rerank.yaml share."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from rerank_server.core.weights import MAX_WEIGHT, check_weights

UNITS_MS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000, "w": 604_800_000}
DAY_MS = UNITS_MS["d"]
_UNITS_MS = {**UNITS_MS, "y": 365 * DAY_MS}


class Section(BaseModel, extra="forbid", frozen=True, coerce_numbers_to_str=True):
    pass


def parse_duration(written: Any) -> int:
    """Return milliseconds.

    >>> parse_duration("1.5m")
    90000
    """
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([a-z]+)", str(written))
    if not match or match[2] not in _UNITS_MS:
        raise ValueError(f"expected a number with a unit, as in 30d. The units are {', '.join(_UNITS_MS)}")
    if not 1 <= (duration_ms := round(float(match[1]) * _UNITS_MS[match[2]])) <= 1000 * _UNITS_MS["y"]:
        raise ValueError("expected a duration from 1ms to 1000y")
    return duration_ms


Name = Annotated[str, Field(pattern=r"^[\w][\w.-]*$")]
_Duration = Annotated[str, Field(pattern=rf"^[\d.]+ ?({'|'.join(_UNITS_MS)})$")]
Milliseconds = Annotated[int, BeforeValidator(parse_duration, json_schema_input_type=_Duration)]
Weights = Annotated[
    dict[Name, Annotated[float, Field(ge=0, le=MAX_WEIGHT, allow_inf_nan=False)]],
    AfterValidator(check_weights),
]
