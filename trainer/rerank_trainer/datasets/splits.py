"""Divides queries, never their rows, among training, validation and test."""

import base64
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.stored import row_sums


def fold_query(text: str) -> str:
    return " ".join(text.casefold().split())


def text_key(text: str) -> int:
    return int.from_bytes(hashlib.sha256(ascii(fold_query(text)).encode()).digest()[:8], "little")


def query_keys(dataset: RankingDataset) -> np.ndarray:
    """Return a uint64 that knows a query again in another file: from its words, or else from its rows.

    Ids would not do, since separate files often count from 1, and one query can have several.
    """
    keys = _row_keys(row_sums(dataset.features), dataset.offsets)
    for at, text in enumerate(() if dataset.queries is None else dataset.queries.tolist()):
        if text:
            keys[at] = text_key(text)
    return keys


def _row_keys(sums: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Sums of the rows' bits are the same in any order of rows, and with any number of zero columns."""
    rows = sums.astype(np.uint64) + np.uint64(1)
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        rows *= np.uint64(factor)
        rows ^= rows >> np.uint64(29)
    return np.add.reduceat(rows, offsets[:-1]) if len(rows) else rows


def hold_out(keys: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Choose about `share` of the queries, but not all. Adding queries changes few of the choices."""
    distinct, position = np.unique(keys, return_inverse=True)
    salt = np.frombuffer(hashlib.sha256(str(seed).encode()).digest()[:16], "<u8")
    mixed = (distinct ^ salt[0]) * (salt[1] | np.uint64(1))
    n_held = min(max(round(share * len(distinct)), share > 0), len(distinct) - 1)
    return np.isin(position, np.argsort(mixed)[:n_held])


def pack_keys(keys: np.ndarray) -> str:
    return base64.b64encode(np.unique(keys).astype("<u8").tobytes()).decode()


def keys_seen_in_training(facts: Mapping[str, Any]) -> np.ndarray:
    return np.frombuffer(base64.b64decode(facts.get("seen_queries", "")), "<u8")
