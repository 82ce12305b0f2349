"""The one loop that fills a list's positions."""

import numpy as np

from rerank_server.core.jit import kernel
from rerank_server.objectives.diversity import (
    COSINE,
    XQUAD,
    approach_categories,
    cosine_distance,
    cover,
    members_by_category,
    start_coverage,
)
from rerank_server.objectives.fairness import find_needs

# Rows of the objectives' values. Those that follow are fixed, as relevance is.
DIVERSITY_ROW, FAIRNESS_ROW, RELEVANCE_ROW = range(3)
# The work is quadratic, and few users look further. Later positions go by the values at this one.
GREEDY_DEPTH = 100


@kernel
def fill_positions(
    values: np.ndarray,
    weights: np.ndarray,
    method: int,
    offsets: np.ndarray,
    codes: np.ndarray,
    n_codes: int,
    vectors: np.ndarray,
    groups: np.ndarray,
    targets: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Give each position to the candidate whose weighted sum is highest. Ties go by relevance, then input.

    Args:
        values: float64[objectives][candidates]. Diversity and fairness are written here, as each candidate
            had them when it was placed.
        weights: One for each row.
        method, offsets, codes, n_codes, vectors: A `Likeness`.
        groups, targets: `Groups`.

    Returns:
        The order, and its scores. A score is held down to the one above it, which fairness could exceed.
    """
    n, relevance = values.shape[1], values[RELEVANCE_ROW]
    fixed, novelty, gains = np.zeros(n), np.zeros(n), np.zeros(n)
    for row in range(RELEVANCE_ROW, len(weights)):
        for candidate in range(n):
            fixed[candidate] += weights[row] * values[row, candidate]
    diversity_weight, fairness_weight = weights[DIVERSITY_ROW], weights[FAIRNESS_ROW]
    starts, members = members_by_category(offsets, codes, n_codes)
    n_shared, unmet = np.zeros(n, np.int32), np.zeros(n_codes)
    if diversity_weight and method == XQUAD:
        start_coverage(offsets, codes, relevance, unmet, novelty)
    elif diversity_weight:
        novelty[:] = 1
    exposure, needs, total_exposure = np.zeros(len(targets)), np.zeros(len(targets)), 0.0

    # The bits of a float from 0 up rise with it, and the largest of some integers is found with SIMD.
    bits, order, scores = gains.view(np.int64), np.zeros(n, np.int64), np.zeros(n, np.float32)
    ceiling = np.inf
    for rank in range(n):
        if rank <= GREEDY_DEPTH:
            for candidate in range(n):
                gains[candidate] = fixed[candidate] + diversity_weight * novelty[candidate]
            if fairness_weight:
                find_needs(targets, exposure, total_exposure, needs)
                for candidate in range(n):
                    gains[candidate] += fairness_weight * needs[np.uint32(groups[candidate])]
        highest, chosen = 0, -1
        for candidate in range(n):
            highest = max(highest, bits[candidate])
        for candidate in range(n):
            if bits[candidate] == highest and (chosen < 0 or relevance[candidate] > relevance[chosen]):
                chosen = candidate

        ceiling = min(ceiling, gains[chosen])
        order[rank], scores[rank] = chosen, ceiling
        fixed[chosen] = gains[chosen] = -np.inf
        values[DIVERSITY_ROW, chosen] = novelty[chosen]
        if fairness_weight:
            values[FAIRNESS_ROW, chosen] = needs[groups[chosen]]
            seen = (groups[chosen] > 0) / np.log2(rank + 2.0)
            exposure[groups[chosen]] += seen
            total_exposure += seen
        if not diversity_weight or rank >= GREEDY_DEPTH:
            continue
        if method == XQUAD:
            cover(chosen, offsets, codes, starts, members, relevance, unmet, novelty)
        elif method == COSINE:
            for candidate in range(n):
                if fixed[candidate] >= 0:
                    novelty[candidate] = min(novelty[candidate], cosine_distance(vectors, chosen, candidate))
        elif novelty[chosen] > 0:  # or else a result with the same categories was chosen before
            approach_categories(chosen, offsets, codes, starts, members, n_shared, novelty)
    return order, scores
