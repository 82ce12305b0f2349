"""Grades that are words."""

import re
from collections.abc import Mapping

import polars as pl

from rerank_server.core.errors import RerankError

_NOT_RELEVANT = {"irrelevant": 0, "not relevant": 0, "non relevant": 0, "nonrelevant": 0}

# The first scale that has all of a list's words applies.
SCALES: tuple[Mapping[str, float], ...] = (
    {"relevant": 1, "yes": 1, "y": 1, "true": 1, "no": 0, "n": 0, "false": 0, **_NOT_RELEVANT},
    {"exact": 2, "partial": 1, "irrelevant": 0},  # WANDS
    # ESCI's published gains, times 100 as in the Workbench's own sample.
    {"e": 100, "s": 10, "c": 1, "i": 0, "exact": 100, "substitute": 10, "complement": 1, "irrelevant": 0},
    {"perfect": 4, "excellent": 3, "good": 2, "fair": 1, "poor": 0, "bad": 0},
    {
        "perfectly relevant": 4,
        "highly relevant": 3,
        "very relevant": 3,
        "relevant": 2,
        "somewhat relevant": 1,
        "partially relevant": 1,
        **_NOT_RELEVANT,
    },
    {"high": 2, "medium": 1, "low": 0},
)
UNJUDGED = ("unjudged", "unrated", "unrateable", "judge later", "skip", "skipped", "unknown")


def resolve_words(
    rows: pl.DataFrame, grade_map: Mapping[str, float] | None
) -> tuple[pl.DataFrame, dict[str, float]]:
    """Fill `grade` from `word`. Return the rows, and the grade of each word that was met."""
    stated = {_plain(word): grade for word, grade in (grade_map or {}).items()}
    plain = {word: _plain(word) for word in rows["word"].drop_nulls().unique(maintain_order=True)}
    plain = {word: key for word, key in plain.items() if key in stated or key not in UNJUDGED}
    # A word among numbers is a typo or from another scale, so only the user can say what it is worth.
    mixed = rows["grade"].count() > 0
    scales = [stated] if stated or mixed else SCALES
    scale = max(scales, key=lambda scale: len(scale.keys() & plain.values()))
    if unknown := [word for word, key in plain.items() if key not in scale]:
        where = rows.filter(pl.col("word") == unknown[0])["where"][0]
        known = "".join(f' or "{key}"' for key in dict.fromkeys(plain.values()) if key in scale)
        raise RerankError(
            f'{where}: the grade is "{unknown[0][:60]}"; expected a number{known}. '
            'Correct it, or give each word its grade with --grade-map "good=2,bad=0".'
        )
    grades = {word: float(scale[key]) for word, key in plain.items()}
    worth = pl.col("word").replace_strict(grades, default=None, return_dtype=pl.Float64)
    rows = rows.with_columns(pl.col("grade").fill_null(worth)) if grades else rows
    return rows.drop("word"), {plain[word]: grade for word, grade in grades.items()}


def _plain(word: str) -> str:
    return re.sub(r"[\s_-]+", " ", word).strip().casefold()
