"""Numbers and dates from the text of a field."""

import datetime
import math
from contextlib import suppress


def parse_number(text: str) -> float:
    """Return NaN for what is no number."""
    with suppress(ValueError):
        return float({"true": "1", "false": "0"}.get(text, text))
    return math.nan


def parse_date(text: str) -> float:
    """Read what OpenSearch's default date format does: ISO 8601, in UTC unless it says, or milliseconds."""
    if text.isdigit() and len(text) != 4:
        return parse_number(text)
    with suppress(ValueError):
        moment = datetime.datetime.fromisoformat(text + "-01-01"[max(len(text) - 4, 0) :])
        return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp() * 1000
    return parse_number(text)
