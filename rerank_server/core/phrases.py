"""Recognises queries by the words in them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated

from pydantic import Field

from rerank_server.core.request import RankRequest

QUERY_TYPE, OTHER_TYPE = "query.type", "other"
MAX_QUERY_CHARACTERS = 1000

Phrases = Annotated[list[Annotated[str, Field(pattern=r"\S")]], Field(min_length=1)]

# Chinese and Japanese have no spaces, so their characters never continue a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_LETTER = rf"[^\W{_UNSPACED}]"
_WORD = re.compile(rf"{_LETTER}+|[{_UNSPACED}]")


def words_of(query: str) -> list[str]:
    """
    >>> words_of("Latest  iPhone-15 新闻")
    ['latest', 'iphone', '15', '新', '闻']
    """
    return _WORD.findall(query[:MAX_QUERY_CHARACTERS].casefold())


def any_of(phrases: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that finds any of the phrases, as whole words in any case."""
    edge = rf"(?:(?<!{_LETTER})|(?!{_LETTER}))"
    spelt = (r"\s+".join(map(re.escape, phrase.split())) for phrase in phrases)
    return re.compile(f"{edge}(?:{'|'.join(spelt)}){edge}", re.IGNORECASE)


class QueryTypes:
    """A query has the type that its request gives, or else the first whose phrases it holds."""

    def __init__(self, phrases: Mapping[str, Sequence[str]]) -> None:
        self._patterns = [(name, any_of(each)) for name, each in phrases.items()]

    def of(self, request: RankRequest) -> str:
        if QUERY_TYPE in request.context:
            return request.context[QUERY_TYPE]
        for name, pattern in self._patterns:
            if pattern.search(request.query, 0, MAX_QUERY_CHARACTERS):
                return name
        return OTHER_TYPE
