"""Numbers and dates from the text of a field."""

import datetime
import math

_TRUTHS = {"true": "1", "false": "0"}
_EPOCH, _MILLISECOND = datetime.datetime(1970, 1, 1), datetime.timedelta(milliseconds=1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=datetime.UTC)


def parse_number(text: str) -> float:
    """Return NaN for what is no number."""
    try:
        return float(_TRUTHS.get(text, text))
    except ValueError:
        return math.nan


def parse_date(text: str) -> float:
    """Read what OpenSearch's default date format does: ISO 8601, in UTC unless it says, or milliseconds."""
    if text.isdigit() and len(text) != 4:
        return parse_number(text)
    try:
        whole = text if len(text) >= 10 else text + "-01-01"[max(len(text) - 4, 0) :]
        moment = datetime.datetime.fromisoformat(whole)
    except ValueError:
        return parse_number(text)
    return (moment - (_UTC_EPOCH if moment.tzinfo else _EPOCH)) / _MILLISECOND
