"""Chooses a first stage, features and objectives for an index."""

import datetime
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.parsing import parse_date, parse_number
from rerank_server.core.settings import DAY_MS
from rerank_server.search.mappings import DATE_TYPES
from rerank_trainer.cluster.checks import NUMBER_TYPES
from rerank_trainer.setup.profile import FieldProfile

QUERY = "{{query}}"
MOST_TEXTS, MOST_NUMBERS, MOST_CATEGORIES, MOST_DATES = 8, 10, 3, 2
_TITLE_WORDS = ("title", "name", "headline", "subject", "heading", "question")
_BIRTH_WORDS = {
    "published", "publish", "publication", "created", "released", "release", "listed", "added", "posted",
}  # fmt: skip
_CATEGORY_WORDS = {
    "genre", "genres", "category", "categories", "department", "topic", "topics", "type", "brand",
}  # fmt: skip
# A config or a query would read these in a field's name as its own syntax.
_SYNTAX = re.compile(r"\$\{|\{\{|[*^]")
_LONG_TERMS = 20


@dataclass(frozen=True)
class Suggestion:
    """`features` are in groups, each under its reason."""

    first_stage: dict[str, Any]
    features: dict[str, dict[str, Any]]
    objectives: dict[str, Any]


def suggest_config(fields: Sequence[FieldProfile], index: str, now: datetime.datetime) -> Suggestion:
    useful = [each for each in fields if not (each.is_identifier or _SYNTAX.search(each.path))]
    useful.sort(key=lambda each: -round(each.filled_share, 1))
    texts = [each for each in useful if each.type in ("text", "match_only_text") and each.is_searchable]
    if not texts:
        raise RerankError(
            f'The index "{index}" has no text field to search. Map one as text, and index again.'
        )
    title, body = _title(texts), max(texts, key=lambda each: each.mean_terms * each.filled_share)
    main = [title] if title else []
    if body is not title and (body.mean_terms >= _LONG_TERMS or not title):
        main.append(body)
    paths = list(dict.fromkeys(each.path for each in (*main, *texts)))[:MOST_TEXTS]
    varied = [each for each in useful if each.n_distinct > 1]
    numbers = [each for each in varied if each.type in NUMBER_TYPES and not each.is_vector][:MOST_NUMBERS]
    dates = _named_first([each for each in varied if each.type in DATE_TYPES], _BIRTH_WORDS)
    categories = _named_first(list(filter(_is_category, varied)), _CATEGORY_WORDS)
    single, names = [each for each in categories if not each.is_list], _names(useful)
    features = {
        "How well each field matches.": {
            "first_stage": {"first_stage": "score"},
            **dict(_matches(paths, names)),
        },
        "A closer look at the main text.": dict(_close_matches(main, title, names)),
        "The same scores, set against the best in the window.": {
            f"{name}_share": {"relative": name}
            for name in ("first_stage", *(f"{names[each.path]}_bm25" for each in main))
        },
        "Facts about the document.": {
            **{f"{names[each.path]}_value": {"field": each.path} for each in numbers},
            **{f"{names[each.path]}_age": {"age": each.path} for each in dates[:MOST_DATES]},
            **{
                f"{names[each.path]}_category": {"field": each.path, "categorical": True}
                for each in single[:MOST_CATEGORIES]
            },
        },
    }
    objectives = {
        "freshness": _freshness([*dates, *filter(_is_year, numbers)], now),
        "diversity": categories and {"fields": [categories[0].path]},
    }
    return Suggestion(
        {"multi_match": {"query": QUERY, "fields": paths}},
        {reason: group for reason, group in features.items() if group},
        {name: settings for name, settings in objectives.items() if settings},
    )


def _names(fields: Sequence[FieldProfile]) -> dict[str, str]:
    """Return a distinct stem for each path's features. One called `query` would repeat `query_terms`."""
    stems, taken = {}, {"query"}
    for each in fields:
        stem = re.sub(r"\W+", "_", each.path).strip("_") or "field"
        while stem in taken:
            stem += "_"
        stems[each.path] = stem
        taken.add(stem)
    return stems


def _named_first(fields: Sequence[FieldProfile], words: set[str]) -> list[FieldProfile]:
    return sorted(fields, key=lambda each: words.isdisjoint(each.words))


def _title(texts: Sequence[FieldProfile]) -> FieldProfile | None:
    """Return the short text that names a document: by its name, or else the one that varies most."""
    short = [
        each
        for each in texts
        if each.mean_terms < 2 * _LONG_TERMS and each.distinct_share > 0.5 and not each.is_list
    ]
    for word in _TITLE_WORDS:
        if named := [each for each in short if word in each.words]:
            return min(
                named, key=lambda each: (each.path.count("."), -round(each.distinct_share, 1), len(each.path))
            )
    return max(short, key=lambda each: each.distinct_share * each.filled_share, default=None)


def _matches(paths: list[str], names: dict[str, str]) -> Iterator[tuple[str, Any]]:
    for path in paths:
        yield f"{names[path]}_bm25", {"query": {"match": {path: QUERY}}}
    for kind in ("most_fields", "cross_fields") if len(paths) > 1 else ():
        yield kind, {"query": {"multi_match": {"query": QUERY, "fields": paths, "type": kind}}}


def _close_matches(
    main: Sequence[FieldProfile], title: FieldProfile | None, names: dict[str, str]
) -> Iterator[tuple[str, Any]]:
    yield "query_terms", {"query_length": "terms"}
    for each in main:
        path, name = each.path, names[each.path]
        yield f"query_in_{name}", {"overlap": path}
        yield f"query_pairs_in_{name}", {"overlap": path, "form": "pairs"}
        yield f"{name}_terms", {"field_length": path}
        if each is title:
            yield f"{name}_in_query", {"overlap": path, "form": "field_share"}
            yield f"{name}_all_terms", {"query": {"match": {path: {"query": QUERY, "operator": "and"}}}}
            # Each Chinese or Japanese character is a term, and has no near spellings.
            if sum(map(len, each.texts)) > 3 * each.mean_terms * len(each.texts):
                fuzzy = {"query": QUERY, "fuzziness": "AUTO", "max_expansions": 10}
                yield f"{name}_fuzzy", {"query": {"match": {path: fuzzy}}}


def _is_category(field: FieldProfile) -> bool:
    is_label = field.type == "keyword" or (field.type == "text" and field.mean_terms < 3)
    return is_label and field.n_distinct <= 100 and field.distinct_share < 0.25 and field.filled_share > 0.5


def _is_year(field: FieldProfile) -> bool:
    return "year" in field.words and 1000 < np.nanmedian(list(map(parse_number, field.texts))) < 2200


def _freshness(dates: Sequence[FieldProfile], now: datetime.datetime) -> dict[str, str] | None:
    """The median document is then about half fresh."""
    if not dates:
        return None
    ages = (now.timestamp() * 1000 - np.array(list(map(parse_date, dates[0].texts)))) / DAY_MS
    days = float(np.median(ages[np.isfinite(ages)])) if np.isfinite(ages).any() else 30
    half_life = f"{min(round(days / 365), 100)}y" if days > 700 else f"{max(round(days), 1)}d"
    return {"field": dates[0].path, "half_life": half_life}
