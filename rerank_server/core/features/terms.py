"""Counts terms in text, for all candidates at once.

A term is a run of letters and digits, without case or Latin accents. Each Chinese or Japanese character
is a term of its own. There is no stemming: a query feature gives matches by the field's own analyzer.
"""

import unicodedata
from functools import cache
from typing import NamedTuple

import numpy as np

from rerank_server.core.features.fields import read_field
from rerank_server.core.jit import kernel
from rerank_server.core.request import RankRequest

OVERLAP_FORMS = ("query_share", "field_share", "count", "pairs")
_FIELD_SHARE, _COUNT, _PAIRS = 1, 2, 3
_SEPARATOR, _ACCENT = 0, 1
_PRIME = 0x100000001B3  # FNV's


class FieldTerms(NamedTuple):
    """`offsets` divide the hashes among the candidates. A length is NaN where the field is absent."""

    hashes: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray


def query_terms(request: RankRequest) -> np.ndarray:
    if query_terms not in request.derived:
        request.derived[query_terms] = split_terms([request.query])[0]
    return request.derived[query_terms]


def field_terms(request: RankRequest, path: str) -> FieldTerms:
    if (key := (field_terms, path)) not in request.derived:
        counts, texts = read_field(request, path, "text")
        hashes, offsets = split_terms(list(texts))
        request.derived[key] = FieldTerms(hashes, *_by_candidate(offsets, np.array(counts, np.int32)))
    return request.derived[key]


@cache
def _folding() -> np.ndarray:
    """Return what each character of the basic plane counts as."""
    table = np.zeros(0x10000, np.uint32)
    for code in range(len(table)):
        if (character := chr(code)).isalnum() or unicodedata.category(character)[0] == "M":
            first, *rest = list(unicodedata.normalize("NFKD", character.lower()))
            table[code] = ord(first) if all("\u0300" <= mark <= "\u036f" for mark in rest) else code
    table[0x300:0x370] = _ACCENT
    return table


def split_terms(texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return a hash per term, and `offsets[len(texts) + 1]` that divide the hashes among the texts.

    >>> hashes, offsets = split_terms(["Amélie, AMELIE!", "", "北京 2008"])
    >>> offsets.tolist(), bool(hashes[0] == hashes[1])
    ([0, 2, 2, 5], True)
    """
    codes = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<u4")
    return _split(codes, np.fromiter(map(len, texts), np.int64, len(texts)), _folding())


@kernel
def _split(codes: np.ndarray, lengths: np.ndarray, folding: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    hashes, offsets = np.empty(len(codes), np.int64), np.zeros(len(lengths) + 1, np.int64)
    n_terms = start = 0
    for text in range(len(lengths)):
        inside = False
        for code in codes[start : start + lengths[text]]:
            stands_alone = 0x3040 <= code < 0x3100 or 0x3400 <= code < 0xA000 or 0x20000 <= code < 0x40000
            folded = np.int64(folding[code] if code < len(folding) else code * stands_alone)
            if folded == _SEPARATOR:
                inside = False
            elif folded != _ACCENT:
                if stands_alone or not inside:
                    hashes[n_terms] = 0x1505
                    n_terms += 1
                hashes[n_terms - 1] = (hashes[n_terms - 1] ^ folded) * _PRIME
                inside = not stands_alone
        start += lengths[text]
        offsets[text + 1] = n_terms
    return hashes[:n_terms], offsets


@kernel
def _by_candidate(text_offsets: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    offsets, lengths, n_texts = np.zeros(len(counts) + 1, np.int64), np.full(len(counts), np.nan), 0
    for candidate in range(len(counts)):
        n_texts += counts[candidate]
        offsets[candidate + 1] = text_offsets[n_texts]
        if counts[candidate]:
            lengths[candidate] = offsets[candidate + 1] - offsets[candidate]
    return offsets, lengths


def overlap(request: RankRequest, path: str, form: str) -> np.ndarray:
    """Return one of OVERLAP_FORMS for each candidate, or NaN where the field is absent."""
    query = query_terms(request)
    terms = query[:-1] * _PRIME ^ query[1:] if form == "pairs" else query
    wanted = np.array(sorted(set(terms.tolist())), np.int64)
    return _overlap(*field_terms(request, path), wanted, OVERLAP_FORMS.index(form))


@kernel
def _overlap(
    hashes: np.ndarray, offsets: np.ndarray, lengths: np.ndarray, wanted: np.ndarray, form: int
) -> np.ndarray:
    in_pairs, n_wanted = form == _PAIRS, len(wanted)
    last_seen_in, result = np.full(n_wanted, -1), lengths.copy()
    for candidate in range(len(lengths)):
        n_distinct = n_occurrences = 0
        for at in range(offsets[candidate], offsets[candidate + 1] - in_pairs):
            term = hashes[at] * _PRIME ^ hashes[at + 1] if in_pairs else hashes[at]
            place = np.searchsorted(wanted, term)
            if place < n_wanted and wanted[place] == term:
                n_distinct += last_seen_in[place] != candidate
                n_occurrences, last_seen_in[place] = n_occurrences + 1, candidate
        if lengths[candidate] > 0 and form == _FIELD_SHARE:
            result[candidate] = n_occurrences / lengths[candidate]
        elif lengths[candidate] > 0:
            result[candidate] = n_distinct / (1 if form == _COUNT else max(n_wanted, 1))
    return result
