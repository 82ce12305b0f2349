"""Gives a search's later pages the scores of its first, where a deadline could make them differ."""

import threading
import time
from collections import OrderedDict

import numpy as np

from rerank_server.core.request import SEARCH_MS, KeptScores, RankRequest
from rerank_server.core.text.cache import content_key
from rerank_server.scoring.scorer import Scorer, Scores

MOST_REMEMBERED = 10_000


class Pager:
    """Safe to share between threads. It remembers only the lists that were cut short."""

    def __init__(self) -> None:
        self._shortened: OrderedDict[tuple[str, str], tuple[float, KeptScores]] = OrderedDict()
        self._lock = threading.Lock()

    def score(self, scorer: Scorer, request: RankRequest, kept: dict[str, KeptScores]) -> Scores:
        """`kept` holds any first page's scores that the event log has, and gets this page's."""
        if not (scorer.is_slow and (texts := getattr(scorer, "texts", None))):
            return scorer.score(request)
        # The texts are part of the key, since documents that come without ids are only numbered.
        key = content_key("\0".join([scorer.version, request.query, *request.ids, *texts(request)])).hex()
        if request.offset and (first := kept.get(key) or self._recall(key, request.user_id)):
            kept[key] = first
            return Scores(np.frombuffer(first.values, "<f4"), notes=first.notes, is_short=first.is_short)
        scores = scorer.score(request)
        kept[key] = KeptScores(scores.values.astype("<f4").tobytes(), scores.notes, scores.is_short)
        with self._lock:
            self._shortened.pop((key, request.user_id), None)
            if scores.is_short:
                self._shortened[key, request.user_id] = time.monotonic() + SEARCH_MS / 1000, kept[key]
            if len(self._shortened) > MOST_REMEMBERED:
                self._shortened.popitem(last=False)
        return scores

    def _recall(self, key: str, user_id: str) -> KeptScores | None:
        until, scores = self._shortened.get((key, user_id), (0, None))
        return scores if time.monotonic() < until else None
