"""Numbers the values of text fields, for all candidates at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rerank_server.core.features.fields import read_field
from rerank_server.core.jit import kernel
from rerank_server.core.request import RankRequest


class Categories(NamedTuple):
    """Candidate `i` has `codes[offsets[i] : offsets[i + 1]]`, each once. Code 0 stands for having none.

    Attributes:
        first_seen: For each code, where its text first stands in `texts`.
    """

    offsets: np.ndarray
    codes: np.ndarray
    first_seen: np.ndarray
    texts: list[str]


def read_categories(request: RankRequest, paths: Sequence[str]) -> Categories:
    """One text in two fields is two categories, and an empty text is none."""
    counts, texts = np.empty((len(paths), len(request.ids)), np.int32), []
    for at, path in enumerate(paths):
        counts[at], values = read_field(request, path, "text")
        texts += list(values)
    joined = "\0".join(texts)
    if joined.count("\0") >= len(texts) > 0:
        joined = "\0".join(text.replace("\0", "\1") for text in texts)
    offsets, codes, first_seen = _number(np.frombuffer(joined.encode(), np.uint8), counts, len(texts))
    return Categories(offsets, codes, first_seen, texts)


@kernel
def _number(
    joined: np.ndarray, counts: np.ndarray, n_texts: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    n_fields, n_candidates = counts.shape
    n_slots = 4
    while n_slots < 2 * n_texts:
        n_slots *= 2
    slots, hashes = np.zeros(n_slots, np.int32), np.zeros(n_texts + 1, np.int64)
    first_seen, code_of = np.zeros(n_texts + 1, np.int32), np.zeros(n_texts, np.int32)
    next_text = np.zeros(n_fields, np.int32)
    n_codes, text, byte = 1, 0, 0
    for field in range(n_fields):
        next_text[field] = text
        for candidate in range(n_candidates):
            for _ in range(counts[field, candidate]):
                start, hashed = byte, np.int64(0x1505 + 256 * field)
                while byte < len(joined) and joined[byte]:
                    hashed = (hashed ^ np.int64(joined[byte])) * 0x100000001B3
                    byte += 1
                if byte > start:
                    slot = (hashed ^ (hashed >> 29)) & (n_slots - 1)
                    while slots[slot] and hashes[slots[slot]] != hashed:
                        slot = (slot + 1) & (n_slots - 1)
                    if not slots[slot]:
                        slots[slot], hashes[n_codes], first_seen[n_codes] = n_codes, hashed, text
                        n_codes += 1
                    code_of[text] = slots[slot]
                text, byte = text + 1, byte + 1

    offsets, codes = np.zeros(n_candidates + 1, np.int32), np.zeros(n_texts + n_candidates, np.int32)
    last_owner, end = np.zeros(n_codes, np.int32), 0
    for candidate in range(n_candidates):
        for field in range(n_fields):
            for text in range(next_text[field], next_text[field] + counts[field, candidate]):
                if code_of[text] and last_owner[code_of[text]] != candidate + 1:
                    last_owner[code_of[text]], codes[end] = candidate + 1, code_of[text]
                    end += 1
            next_text[field] += counts[field, candidate]
        end = max(end, offsets[candidate] + 1)
        offsets[candidate + 1] = end
    return offsets, codes[:end], first_seen[:n_codes]
