"""Freshness, which halves with every half-life of a document's age."""

import datetime
import math
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import lru_cache

import numpy as np

from rerank_server.core.features.fields import read_field
from rerank_server.core.jit import lean_kernel
from rerank_server.core.parsing import parse_date, parse_number
from rerank_server.core.request import RankRequest

# 01/02/2024 is not among them: it is January in one country and February in the next.
_FORMATS = ("%Y/%m/%d", "%Y/%m/%d %H:%M:%S", "%Y-%m-%d", "%B %d, %Y", "%b %d, %Y", "%d %B %Y", "%d %b %Y")
# Up to this, a number is seconds. As milliseconds it would fall in the first seven weeks of 1970.
_YEAR_2100_S = 4_102_444_800
_YEAR_MS = 365.2425 * 86_400_000


def score_freshness(request: RankRequest, path: str, half_life_ms: int, out: np.ndarray) -> tuple[str, ...]:
    """Fill `out`, and return a note if some dates could not be read.

    No date gives 0, a date in the future counts as now, and of several dates the latest counts.
    """
    notes: tuple[str, ...] = ()
    if (path, "date") not in request.fields and (written := request.fields.get((path, "text"))):
        counts, times_ms = written.counts, np.array([read_date(text[:64]) for text in written.values])
        if n_unread := sum(bool(written.values[at]) for at in np.flatnonzero(np.isnan(times_ms))):
            notes = (f'{n_unread} of the dates in "{path}" count as missing. Write them in ISO 8601.',)
    else:
        dates = read_field(request, path, "date")
        counts, times_ms = dates.counts, np.asarray(dates.values)
        if not is_in_milliseconds(times_ms):  # the shard read a numeric field
            times_ms = times_ms * 1000 if times_ms.max() > 9999 else (times_ms - 1970) * _YEAR_MS
    _decay(np.array(counts, np.int32), np.array(times_ms, float), float(request.time_ms), half_life_ms, out)
    return notes


def is_in_milliseconds(times: np.ndarray) -> bool:
    """Whether a field's numbers are milliseconds, and neither seconds nor years."""
    return not len(times) or times[0] >= _YEAR_2100_S or not 0 < times.max() < _YEAR_2100_S


@lru_cache(maxsize=2**14)
def read_date(text: str) -> float:
    """Return milliseconds since 1970, in UTC unless the text says otherwise, or NaN.

    >>> {read_date(text) for text in ("2024-03-05", "20240305", "5 March 2024", "1709596800")}
    {1709596800000.0}
    """
    text = text.strip()
    if text.isdigit() and len(text) == 8:
        text = f"{text[:4]}-{text[4:6]}-{text[6:]}"
    if len(text) > 4 and math.isfinite(number := parse_number(text)):
        return number * 1000 if 0 < number < _YEAR_2100_S else number
    if math.isfinite(time_ms := parse_date(text)):
        return time_ms
    for form in (*_FORMATS, None):
        with suppress(ValueError, OverflowError):
            moment = datetime.datetime.strptime(text, form) if form else parsedate_to_datetime(text)
            return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp() * 1000
    return math.nan


@lean_kernel
def _decay(
    counts: np.ndarray, times_ms: np.ndarray, now_ms: float, half_life_ms: int, out: np.ndarray
) -> None:
    start = 0
    for candidate in range(len(counts)):
        latest = -np.inf
        for at in range(start, start + counts[candidate]):
            if times_ms[at] > latest:
                latest = times_ms[at]
        out[candidate] = np.exp2(min(latest - now_ms, 0.0) / half_life_ms)
        start += counts[candidate]
