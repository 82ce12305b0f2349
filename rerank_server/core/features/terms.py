"""Counts terms in text, for all candidates at once.

A term is a run of letters and digits, without case or Latin accents. Each Chinese or Japanese character
is a term of its own. There is no stemming: a query feature gives matches by the field's own analyzer.
"""

import unicodedata
from functools import cache

import numpy as np

from rerank_server.core.jit import kernel

_SEPARATOR, _ACCENT = 0, 1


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
                hashes[n_terms - 1] = (hashes[n_terms - 1] ^ folded) * 0x100000001B3
                inside = not stands_alone
        start += lengths[text]
        offsets[text + 1] = n_terms
    return hashes[:n_terms], offsets


def pair_up(hashes: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return a hash of each term with the next. The last of a text pairs with nothing, and gets 0."""
    pairs = np.zeros_like(hashes)
    pairs[:-1] = hashes[:-1] * 0x100000001B3 ^ hashes[1:]
    pairs[offsets[offsets > 0] - 1] = 0
    return pairs


@kernel
def count_shared(hashes: np.ndarray, offsets: np.ndarray, query: np.ndarray) -> np.ndarray:
    """Return, per candidate, how many of the sorted, distinct `query` terms it has, and how often in all."""
    shared, last_seen_in = np.zeros((2, len(offsets) - 1)), np.full(len(query), -1)
    for candidate in range(len(offsets) - 1):
        for term in hashes[offsets[candidate] : offsets[candidate + 1]]:
            at = np.searchsorted(query, term)
            if at < len(query) and query[at] == term:
                shared[0, candidate] += last_seen_in[at] != candidate
                shared[1, candidate] += 1
                last_seen_in[at] = candidate
    return shared
