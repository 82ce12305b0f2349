"""What each search showed, and the sums over it.

A log has ten or more results shown for each record, so this is the only code that visits them all. Documents
are their category codes, which index scratch arrays where a join would hash them.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from rerank_server.core.jit import kernel

COUNTS = ("impressions", "clicks", "carts", "purchases", "dwells", "log_dwell")
_NONE = -1


@dataclass(frozen=True)
class Shown:
    """One slot for each search and document shown. Search `n` has those from `offsets[n]` to the next."""

    docs: np.ndarray
    positions: np.ndarray
    offsets: np.ndarray


def find_shown(records: pl.DataFrame) -> tuple[Shown, pl.Series]:
    """Return each search's documents at their best positions, and the slot of each event's document.

    `records` are sorted by `search`, which counts from 0. An `impression` may have a `position`.
    """
    hits = records["hits"].explode().drop_nulls().to_physical().to_numpy().astype(np.int32)
    docs = records["doc"].to_physical().cast(pl.Int32).fill_null(_NONE).to_numpy()
    *shown, slots = _find_shown(
        _offsets(records["search"].unique_counts()),
        docs.copy(),
        records["impression"].to_numpy(writable=True),
        records["position"].fill_null(_NONE).to_numpy(writable=True),
        _offsets(records["hits"].list.len().fill_null(0)),
        hits,
        1 + int(max(docs.max(initial=0), hits.max(initial=0))),
    )
    return Shown(*shown), pl.Series("slot", slots).replace(_NONE, None)


def count_shown(shown: Shown, searches: pl.DataFrame, responses: pl.DataFrame, n_votes: int) -> pl.DataFrame:
    """Sum COUNTS by `query`, `doc` and `position`. A user's repeats share `n_votes`, so a flood is one click.

    Args:
        searches: The `query`, `nameless` and `user` of each `search`.
        responses: All of COUNTS but the first, for each `slot` that was clicked.
    """
    searches = searches.sort(pl.col("query").to_physical(), "user")
    voters = searches.select(pl.struct(pl.col("query").to_physical(), "user").rle_id()).to_series()
    response_of = np.full(len(shown.docs), _NONE, np.int32)
    response_of[responses["slot"].to_numpy()] = np.arange(responses.height)
    cells, sums = _count_shown(
        shown.docs,
        shown.positions,
        shown.offsets,
        searches["search"].to_numpy(writable=True),
        searches["query"].to_physical().to_numpy(writable=True),
        searches["nameless"].to_numpy(writable=True),
        _offsets(voters.unique_counts()),
        response_of,
        np.array(responses.select(COUNTS[1:]).to_numpy(), np.float64, order="C"),
        n_votes,
        1 + int(shown.docs.max(initial=0)),
    )
    query, doc, position, nameless = (pl.Series(column) for column in cells.T)
    keys = pl.DataFrame(
        {
            "query": query.cast(pl.UInt32).cat.to(pl.Categorical),
            "doc": doc.cast(pl.UInt32).cat.to(pl.Categorical),
            "position": position,
            "nameless": nameless > 0,
        }
    )
    # Rounded, so that the order of summing cannot tip a threshold.
    return keys.hstack(pl.DataFrame(sums.round(9), COUNTS, orient="row"))


def _offsets(sizes: pl.Series) -> np.ndarray:
    return np.r_[0, np.cumsum(sizes.to_numpy(), dtype=np.int64)]


@kernel
def _find_shown(
    starts: np.ndarray,
    docs: np.ndarray,
    impressions: np.ndarray,
    positions: np.ndarray,
    hit_starts: np.ndarray,
    hits: np.ndarray,
    n_docs: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Take numbered impressions, or else the hit list: just its documents with impressions, if any have."""
    shown_docs, best = np.empty(len(docs) + len(hits), np.int32), np.empty(len(docs) + len(hits), np.int32)
    offsets, slots = np.zeros(len(starts), np.int64), np.full(len(docs), _NONE, np.int32)
    slot_of, seen_in = np.full(n_docs, _NONE, np.int32), np.full(n_docs, _NONE, np.int32)
    n_slots = 0
    for search in range(len(starts) - 1):
        rows, first = range(starts[search], starts[search + 1]), n_slots
        unnumbered = False
        for row in rows:
            if impressions[row] and positions[row] != _NONE:
                n_slots = _show(docs[row], positions[row], first, n_slots, slot_of, shown_docs, best)
            elif impressions[row]:
                unnumbered, seen_in[docs[row]] = True, search
        if n_slots == first:
            for row in rows:
                for position, doc in enumerate(hits[hit_starts[row] : hit_starts[row + 1]]):
                    if not unnumbered or seen_in[doc] == search:
                        n_slots = _show(doc, position, first, n_slots, slot_of, shown_docs, best)
        for row in rows:
            if docs[row] != _NONE and slot_of[docs[row]] >= first:
                slots[row] = slot_of[docs[row]]
        offsets[search + 1] = n_slots
    return shown_docs[:n_slots], best[:n_slots], offsets, slots


@kernel(inline="always")
def _show(
    doc: int, position: int, first: int, n_slots: int, slot_of: np.ndarray, docs: np.ndarray, best: np.ndarray
) -> int:
    """Return the new number of slots. Those before `first` belong to earlier searches."""
    if slot_of[doc] >= first:
        best[slot_of[doc]] = min(best[slot_of[doc]], position)
        return n_slots
    slot_of[doc], docs[n_slots], best[n_slots] = n_slots, doc, position
    return n_slots + 1


@kernel
def _count_shown(
    docs: np.ndarray,
    positions: np.ndarray,
    offsets: np.ndarray,
    searches: np.ndarray,
    queries: np.ndarray,
    nameless: np.ndarray,
    voter_starts: np.ndarray,
    response_of: np.ndarray,
    responses: np.ndarray,
    n_votes: int,
    n_docs: int,
) -> tuple[np.ndarray, np.ndarray]:
    """A voter is one user's searches for one query. A document's cells are chained, the newest first."""
    cells, sums = np.empty((len(docs), 4), np.int32), np.empty((len(docs), 1 + responses.shape[1]))
    newest, older = np.full(n_docs, _NONE, np.int32), np.empty(len(docs), np.int32)
    repeats, counted_for = np.zeros(n_docs, np.int32), np.full(n_docs, _NONE, np.int32)
    n_cells = first = 0
    for voter in range(len(voter_starts) - 1):
        start, end = voter_starts[voter], voter_starts[voter + 1]
        if start and queries[start] != queries[start - 1]:
            first = n_cells
        for search in searches[start:end]:
            for doc in docs[offsets[search] : offsets[search + 1]]:
                repeats[doc] = repeats[doc] + 1 if counted_for[doc] == voter else 1
                counted_for[doc] = voter
        for n in range(start, end):
            for slot in range(offsets[searches[n]], offsets[searches[n] + 1]):
                doc = docs[slot]
                cell = int(newest[doc])
                while cell >= first and cells[cell, 2] != positions[slot]:
                    cell = older[cell]
                if cell < first:
                    cell, n_cells = n_cells, n_cells + 1
                    older[cell], newest[doc] = newest[doc], cell
                    cells[cell, 0], cells[cell, 1], cells[cell, 2] = queries[n], doc, positions[slot]
                    cells[cell, 3] = sums[cell] = 0
                vote = min(n_votes / repeats[doc], 1.0)
                cells[cell, 3] |= nameless[n]
                sums[cell, 0] += vote
                if response_of[slot] != _NONE:
                    for column in range(responses.shape[1]):
                        sums[cell, 1 + column] += vote * responses[response_of[slot], column]
    return cells[:n_cells], sums[:n_cells]
