"""Text to token ids: by a model's own tokenizer, or by hashed letter trigrams."""

import re
import unicodedata
import zlib
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import tokenizers

# A text, or a query and a document.
Input = str | tuple[str, str]
# Text beyond this many characters for each token of the limit is not read, which bounds a request's cost.
CHARACTERS_PER_TOKEN = 24


class Tokens(NamedTuple):
    ids: list[int]
    type_ids: list[int]


class Tokenizer(Protocol):
    def __call__(self, inputs: Sequence[Input]) -> list[Tokens]: ...


class Subwords:
    """Cuts the longer text of a pair first, as sentence-transformers does."""

    def __init__(self, written: str, max_tokens: int) -> None:
        self._tokenizer, self._limit = (
            tokenizers.Tokenizer.from_str(written),
            max_tokens * CHARACTERS_PER_TOKEN,
        )
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(
            max_tokens, direction=(self._tokenizer.truncation or {}).get("direction", "right")
        )

    def __call__(self, inputs: Sequence[Input]) -> list[Tokens]:
        limit = self._limit
        cut = [
            each[:limit] if isinstance(each, str) else (each[0][:limit], each[1][:limit]) for each in inputs
        ]
        # Unlike `encode`, this releases the GIL.
        return [Tokens(each.ids, each.type_ids) for each in self._tokenizer.encode_batch_fast(cut)]


class Trigrams:
    """DSSM's word hashing (Huang et al., 2013). Id 0 opens every text, so that none is empty."""

    def __init__(self, n_buckets: int, max_tokens: int) -> None:
        self._n_buckets, self._max_tokens = n_buckets, max_tokens

    def __call__(self, inputs: Sequence[Input]) -> list[Tokens]:
        found = []
        for text in map(str, inputs):
            trigrams = letter_trigrams(text[: self._max_tokens * CHARACTERS_PER_TOKEN])[
                : self._max_tokens - 1
            ]
            ids = [0, *(1 + zlib.crc32(each.encode()) % (self._n_buckets - 1) for each in trigrams)]
            found.append(Tokens(ids, [0] * len(ids)))
        return found


def letter_trigrams(text: str) -> list[str]:
    """Each Chinese or Japanese character counts as a word.

    >>> letter_trigrams("Café 北京")
    ['#ca', 'caf', 'afe', 'fe#', '#北#', '#京#']
    """
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold()))
    spaced = re.sub("[\u3040-\u30ff\u3400-\u9fff]", r" \g<0> ", unicodedata.normalize("NFC", plain))
    words = [f"#{word}#" for word in re.findall(r"[^\W_]+", spaced)]
    return [word[at : at + 3] for word in words for at in range(len(word) - 2)]


def padded(batch: Sequence[Tokens], pad_id: int) -> dict[str, np.ndarray]:
    """Return int64[n_texts, longest] under the names that transformers uses."""
    ids, type_ids, mask = np.zeros((3, len(batch), max(len(each.ids) for each in batch)), np.int64)
    ids += pad_id
    for row, each in enumerate(batch):
        length = len(each.ids)
        ids[row, :length], type_ids[row, :length], mask[row, :length] = each.ids, each.type_ids, 1
    return {"input_ids": ids, "token_type_ids": type_ids, "attention_mask": mask}
