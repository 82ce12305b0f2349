"""The names under which people keep queries, documents and grades."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from rerank_server.core.errors import RerankError, suggest

Role = Literal["query_id", "query", "doc", "grade", "label", "weight", "split", "time"]

_GRADES = "grade label relevance rel judgment judgement escilabel relevancegrade relevancelabel relevancy"

# Folded names, in tiers. A tier is tried only when the table has no name from the tiers before it.
NAMES: dict[Role, tuple[str, ...]] = {
    "query_id": ("queryid qid", "topicid questionid", "topic groupid"),
    "query": (
        "query querytext userquery searchquery searchterm searchterms searchtext querystring",
        "keywords keyword question search term q",
    ),
    "doc": (
        "docid documentid docno corpusid productid itemid objectid passageid",
        "doc document product item sku asin pid did",
        "id url",
    ),
    "grade": (f"{_GRADES} rating", "relevancescore relevant isrelevant", "score gain target"),
    # Among features, "rating" and "score" are more likely the document's than the judge's.
    "label": ("label grade", _GRADES, "target y relevant isrelevant", "rating"),
    "weight": ("weight sampleweight",),
    "split": ("split",),
    "time": ("querytime",),
}
KNOWN_NAMES = frozenset(name for tiers in NAMES.values() for tier in tiers for name in tier.split())

_FLAGS = {"query_id": "query-id", "label": "grade"}


def fold(name: str) -> str:
    """Drop case, spaces and punctuation.

    >>> fold("Doc ID") == fold("doc_id") == fold("docId")
    True
    """
    return re.sub(r"[\W_]+", "", name).casefold()


def flag(role: Role) -> str:
    return f"--{_FLAGS.get(role, role)}-column"


def find_column(path: Path, columns: Sequence[str], role: Role, named: str | None = None) -> str | None:
    """Return the column that the user named, or else the one whose name says that it plays `role`."""
    if named in columns:
        return named
    for tier in NAMES[role] if named is None else [fold(named)]:
        found = [column for column in columns if fold(column) in tier.split()]
        if len(found) > 1:
            raise RerankError(
                f'{path}: "{found[0]}" and "{found[1]}" could both be the {role.replace("_", " ")} column. '
                f"Choose one with {flag(role)}."
            )
        if found:
            return found[0]
    if named is not None:
        raise RerankError(f'{path}: {flag(role)} is "{named}", but no column is. {suggest(named, columns)}')
    return None


def no_column(path: Path, columns: Sequence[str], role: Role) -> RerankError:
    listed = ", ".join(f'"{column[:40]}"' for column in columns[:20])
    each_rater = " (once for each rater's column)" * (role == "grade")
    return RerankError(
        f"{path}: found no {role} column among {listed}. Name it with {flag(role)}{each_rater}, "
        "or add a header row if the file has none."
    )
