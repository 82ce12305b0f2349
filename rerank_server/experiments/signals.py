"""The facts about a search that a weight policy may go by."""

import datetime
import zoneinfo
from collections.abc import Callable, Iterable

from rerank_server.core.phrases import QUERY_TYPE, QueryTypes, words_of
from rerank_server.core.request import RankRequest
from rerank_server.experiments.settings import USER_HISTORY

QUERY_LENGTH, TIME_OF_DAY, TIME_OF_WEEK = "query.length", "time.of_day", "time.of_week"
BUILT_IN = (QUERY_TYPE, QUERY_LENGTH, TIME_OF_DAY, TIME_OF_WEEK, USER_HISTORY)
MAX_VALUE_CHARACTERS = 100
_YEAR_3000_MS = 32_503_680_000_000


class Signals:
    """A name is a key of the request's context, or else a built-in one. An absent value is empty."""

    def __init__(self, query_types: QueryTypes, time_zone: str | None = None) -> None:
        self._zone = zoneinfo.ZoneInfo(time_zone) if time_zone else datetime.UTC
        self._built_in: dict[str, Callable[[RankRequest], str]] = {
            QUERY_TYPE: query_types.of,
            QUERY_LENGTH: lambda request: ("0", "1", "2", "3", "4+")[min(len(words_of(request.query)), 4)],
            TIME_OF_DAY: lambda request: ("night", "morning", "afternoon", "evening")[
                self._moment(request).hour // 6
            ],
            TIME_OF_WEEK: lambda request: "weekend" if self._moment(request).weekday() > 4 else "weekday",
        }

    def read(self, request: RankRequest, names: Iterable[str]) -> dict[str, str]:
        context, found = request.context, {}
        for name in names:
            if name in context:
                found[name] = context[name][:MAX_VALUE_CHARACTERS]
            else:
                found[name] = self._built_in[name](request) if name in self._built_in else ""
        return found

    def _moment(self, request: RankRequest) -> datetime.datetime:
        return datetime.datetime.fromtimestamp(min(max(request.time_ms, 0), _YEAR_3000_MS) / 1000, self._zone)
