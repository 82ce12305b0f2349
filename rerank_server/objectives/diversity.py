"""How much a candidate adds to the results that are already chosen.

`distance` is the least distance to any of them: Jaccard's between sets of categories, or the cosine distance
between embeddings, at most 1. Candidates that have no category, or no vector, are alike.

`xquad` (Santos, Macdonald and Ounis, 2010) takes each category i for an intent, and gives
sum_i P(i|q) P(d|i) prod_chosen (1 - P(d'|i)), as a share of the best candidate's first value.
"""

from typing import NamedTuple

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.features.fields import read_field
from rerank_server.core.jit import inner_kernel, kernel, lean_kernel
from rerank_server.core.request import RankRequest
from rerank_server.objectives.categories import read_categories
from rerank_server.objectives.settings import DiversityConfig

JACCARD, XQUAD, COSINE = range(3)
N_MEASURED = 10

_NO_CODES, _NO_VECTORS = np.zeros(0, np.int32), np.zeros((0, 0), np.float32)


class Likeness(NamedTuple):
    """The candidates' `Categories`, or their unit vectors."""

    method: int = JACCARD
    offsets: np.ndarray = _NO_CODES
    codes: np.ndarray = _NO_CODES
    n_codes: int = 0
    vectors: np.ndarray = _NO_VECTORS

    def intra_list_distance(self, shown: np.ndarray) -> float | None:
        """Return the mean distance between the first N_MEASURED results, if there are two."""
        if len(shown) < 2:
            return None
        return _mean_distance(np.array(shown[:N_MEASURED], np.int64), self.offsets, self.codes, self.vectors)


def read_likeness(request: RankRequest, config: DiversityConfig) -> Likeness:
    if not config.embedding:
        offsets, codes, first_seen, _ = read_categories(request, config.fields)
        return Likeness(XQUAD if config.method == "xquad" else JACCARD, offsets, codes, len(first_seen))
    counts, values = read_field(request, config.embedding, "number")
    width, has_vector = int(counts.max(initial=0)), counts > 0
    if width * has_vector.sum() != len(values) or width * len(counts) > 2**24:
        raise RerankError(
            f'The vectors in "{config.embedding}" differ in length, or hold over {2**24:,} numbers in all.'
        )
    vectors = np.zeros((len(counts), width + 1), np.float32)  # the last axis is for those that have none
    with np.errstate(all="ignore"):
        vectors[has_vector, :width] = np.reshape(values, (has_vector.sum(), width))
        lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
        vectors /= lengths[:, None]
    vectors[~((lengths > 0) & np.isfinite(lengths))] = np.arange(width + 1) == width
    return Likeness(COSINE, vectors=vectors)


@kernel
def members_by_category(
    offsets: np.ndarray, codes: np.ndarray, n_codes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return `starts` and `members`: category c has the candidates `members[starts[c] : starts[c + 1]]`."""
    starts, members = np.zeros(n_codes + 2, np.int32), np.zeros(len(codes), np.int32)
    for code in codes:
        starts[code + 2] += 1
    for code in range(n_codes):
        starts[code + 2] += starts[code + 1]
    for candidate in range(len(offsets) - 1):
        for at in range(offsets[candidate], offsets[candidate + 1]):
            members[starts[codes[at] + 1]] = candidate
            starts[codes[at] + 1] += 1
    return starts, members


@inner_kernel
def start_coverage(
    offsets: np.ndarray, codes: np.ndarray, relevance: np.ndarray, unmet: np.ndarray, novelty: np.ndarray
) -> None:
    """An intent's chance, `unmet`, is in proportion to how well the candidates serve it."""
    for candidate in range(len(novelty)):
        for at in range(offsets[candidate], offsets[candidate + 1]):
            unmet[codes[at]] += _serves(relevance[candidate]) * (codes[at] > 0)
    best = 1e-30
    for candidate in range(len(novelty)):
        novelty[candidate] = 0
        for at in range(offsets[candidate], offsets[candidate + 1]):
            novelty[candidate] += unmet[codes[at]] * _serves(relevance[candidate])
        best = max(best, novelty[candidate])
    for candidate in range(len(novelty)):
        novelty[candidate] /= best
    for code in range(len(unmet)):
        unmet[code] /= best


@inner_kernel
def cover(
    chosen: int,
    offsets: np.ndarray,
    codes: np.ndarray,
    starts: np.ndarray,
    members: np.ndarray,
    relevance: np.ndarray,
    unmet: np.ndarray,
    novelty: np.ndarray,
) -> None:
    for at in range(offsets[chosen], offsets[chosen + 1]):
        met = unmet[codes[at]] * _serves(relevance[chosen])
        unmet[codes[at]] -= met
        for member in members[starts[codes[at]] : starts[codes[at] + 1]]:
            novelty[member] = max(novelty[member] - met * _serves(relevance[member]), 0.0)


@inner_kernel
def _serves(relevance: float) -> float:
    """P(d|i): how surely a result in a category satisfies a user with that intent."""
    return 0.25 + 0.5 * relevance


@inner_kernel
def approach_categories(
    chosen: int,
    offsets: np.ndarray,
    codes: np.ndarray,
    starts: np.ndarray,
    members: np.ndarray,
    n_shared: np.ndarray,
    novelty: np.ndarray,
) -> None:
    """Visit only the candidates that share a category with the chosen one. `n_shared` is zero scratch."""
    own = codes[offsets[chosen] : offsets[chosen + 1]]
    for code in own:
        for at in range(starts[code], starts[code + 1]):
            n_shared[members[at]] += 1
    for code in own:
        for at in range(starts[code], starts[code + 1]):
            member = members[at]
            distance = _jaccard(n_shared[member], len(own) + offsets[member + 1] - offsets[member])
            novelty[member], n_shared[member] = min(novelty[member], distance), 0


@inner_kernel
def _jaccard(n_shared: int, n_in_both: int) -> float:
    return 1 - n_shared / (n_in_both - n_shared)


@inner_kernel(fastmath={"reassoc", "contract"})
def cosine_distance(vectors: np.ndarray, one: int, other: int) -> float:
    dot, first, second = np.float32(0), vectors[one], vectors[other]
    for axis in range(len(first)):
        dot += first[axis] * second[axis]
    return min(max(1.0 - float(dot), 0.0), 1.0)


@lean_kernel
def _mean_distance(shown: np.ndarray, offsets: np.ndarray, codes: np.ndarray, vectors: np.ndarray) -> float:
    total = 0.0
    for at, one in enumerate(shown):
        for other in shown[:at]:
            if len(vectors):
                total += cosine_distance(vectors, one, other)
                continue
            first, second = codes[offsets[one] : offsets[one + 1]], codes[offsets[other] : offsets[other + 1]]
            n_shared = 0
            for code in first:
                for other_code in second:
                    n_shared += code == other_code
            total += _jaccard(n_shared, len(first) + len(second))
    return total / (len(shown) * (len(shown) - 1) / 2)
