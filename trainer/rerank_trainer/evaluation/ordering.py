"""Sorts each query's rows by score."""

import numpy as np

from rerank_server.core.jit import kernel


def order_by_score(
    scores: np.ndarray, offsets: np.ndarray, ties: str = "shuffled", doc_ids: np.ndarray | None = None
) -> np.ndarray:
    """Return each query's rows by falling score, NaN last.

    Files often come sorted by label, so ties are shuffled, the same way every time. With `ties="file"` they
    keep their order, and with "id" the larger id goes first, if there are ids.

    >>> order_by_score(np.array([1, 2, 1, 5]), np.array([0, 3, 4]), "id", np.array(list("abcd"))).tolist()
    [1, 2, 0, 3]
    """
    by_id = doc_ids if ties == "id" else None
    draws = np.random.default_rng(0).random(len(scores) if ties != "file" and by_id is None else 0)
    order = _sorted_rows(np.ascontiguousarray(scores, np.float64), offsets, draws)
    if by_id is not None:
        # Comparing texts is slow, so only the rows that tie are sorted again.
        ties_above = np.r_[False, np.diff(scores[order]) == 0, False]
        ties_above[offsets] = False
        tied = np.flatnonzero(ties_above[:-1] | ties_above[1:])
        rows, runs = order[tied], np.cumsum(~ties_above[tied])
        order[tied] = rows[np.lexsort((by_id[rows].astype(str), -runs))[::-1]]
    return order


@kernel
def _sorted_rows(scores: np.ndarray, offsets: np.ndarray, draws: np.ndarray) -> np.ndarray:
    rows, order, keys = np.arange(len(scores)), np.empty(len(scores), np.int64), np.empty(len(scores))
    for query in range(len(offsets) - 1):
        start, end = offsets[query], offsets[query + 1]
        for at in range(start, end if len(draws) else start):
            other = start + int(draws[at] * (at - start + 1))
            rows[at], rows[other] = rows[other], rows[at]
        for at in range(start, end):
            keys[at] = -scores[rows[at]]
        for rank, at in enumerate(np.argsort(keys[start:end], kind="mergesort")):
            order[start + rank] = rows[start + at]
    return order
