"""Boosting rounds, as every thread runs them on its own queries."""

from typing import Any, NamedTuple

import numpy as np

from rerank_server.core.jit import inner_kernel, lean_kernel
from rerank_trainer.lambdamart.draws import as_share, draw, shifted
from rerank_trainer.lambdamart.grower import Shared, Workspace, grow_tree, partition
from rerank_trainer.lambdamart.histograms import MAX_HESSIAN, MAX_LAMBDA, pack
from rerank_trainer.lambdamart.lambdas import Lists, Scratch, metric_of_order, query_lambdas, sort_query
from rerank_trainer.lambdamart.peers import gather, own_row

# Leaf values are multiples of this, so scores add up exactly in float32, in any order. That is why a run
# which resumes from a checkpoint ends in the very same model.
LEAF_STEP = 2.0**-18
MAX_STEP = 10.0
# The penalty halves whenever the learning rates have added up to this. Noisy labels stop early, while it is
# still strong; clean ones go on, and are fitted closely.
L2_HALF_LIFE = 10.0
# Sums over queries are whole numbers of these units, so that their order does not matter either.
METRIC_UNIT = _MAGNITUDE_UNIT = 2.0**-32


class Boosting(NamedTuple):
    """Shared by all threads. Validation rows and queries follow the training ones.

    Attributes:
        shares: int64[2, thread + 1], which training and which validation queries each thread owns.
        query_weights: float64 by query, for the validation mean.
        magnitudes: int64[member, 4]: the sum of |lambda| and the bits of its maximum, then likewise of the
            hessians. A member is a thread of any worker.
        root_sums: int64[member, 3].
    """

    scores: np.ndarray
    lambdas: np.ndarray
    hessians: np.ndarray
    shares: np.ndarray
    query_weights: np.ndarray
    magnitudes: np.ndarray
    root_sums: np.ndarray


class Grown(NamedTuple):
    """By round: the nodes, their splits, their number, and each thread's part of the validation metric."""

    nodes: np.ndarray
    splits: np.ndarray
    n_nodes: np.ndarray
    metric: np.ndarray


class Member(NamedTuple):
    """One thread's own. Resting rows are scored but not learned from: validation rows and unsampled ones."""

    rules: np.ndarray
    workspace: Workspace
    scratch: Scratch
    resting_rows: np.ndarray
    resting_ranges: np.ndarray


@lean_kernel
def run_rounds(
    thread: int,
    own: Member,
    first_round: int,
    target: Lists,
    judge: Lists,
    state: Boosting,
    shared: Shared,
    grown: Grown,
) -> None:
    rules, nodes = own.rules[0], own.workspace.nodes
    for done in range(len(grown.n_nodes)):
        seed = draw(rules["seed"], first_round + done)
        rules["tree_seed"] = draw(seed, 0)
        rules["tree_l2"] = rules["l2"] * 0.5 ** ((first_round + done) * rules["learning_rate"] / L2_HALF_LIFE)
        n_resting = _sample_and_pull(thread, own, draw(seed, 1), target, state, shared)
        if not gather(thread, state.magnitudes, shared.link, shared.words, shared.barrier):
            return
        _quantise(thread, shifted(draw(seed, 2), rules["row_shift"]), rules, state, shared)
        if not gather(thread, state.root_sums, shared.link, shared.words, shared.barrier):
            return
        for amount in range(3):
            nodes[0]["sums"][amount] = 0
            for other in range(len(state.root_sums)):
                nodes[0]["sums"][amount] += state.root_sums[other, amount]
        n_nodes = grow_tree(thread, shared, own.workspace, rules)
        _add_tree(thread, own, n_nodes, n_resting, state.scores, shared)
        grown.metric[done, thread] = _validate(thread, judge, state, own.scratch, rules)
        if thread == 0:
            grown.n_nodes[done] = n_nodes
            for at in range(n_nodes):
                grown.nodes[done, at], grown.splits[done, at] = nodes[at], own.workspace.splits[at]


@inner_kernel
def _sample_and_pull(
    thread: int, own: Member, seed: int, target: Lists, state: Boosting, shared: Shared
) -> int:
    """Compute lambdas for a sample of whole queries, and list their rows. Return how many rows rest."""
    rules, offsets, shares = own.rules[0], target.offsets, state.shares
    rows, root = shared.rows, shared.ranges[0, thread]
    root[0] = end = offsets[shares[0, thread]]
    n_resting, order_seed = 0, shifted(draw(seed, -1), rules["row_shift"])
    all_pulls = all_hessians = 0
    top_pull = top_hessian = np.float32(0)
    for query in range(shares[0, thread], shares[0, thread + 1]):
        start, stop = offsets[query], offsets[query + 1]
        pulls = hessians = np.float32(0)
        if target.scales[query] and as_share(draw(seed, query + rules["query_shift"])) < rules["subsample"]:
            if not rules["has_given_lambdas"]:
                sort_query(state.scores, start, stop - start, order_seed, own.scratch)
                query_lambdas(target, query, state.scores, own.scratch, state.lambdas, state.hessians)
            for row in range(start, stop):
                pull, hessian = abs(state.lambdas[np.uint64(row)]), state.hessians[np.uint64(row)]
                pulls, top_pull = pulls + pull, max(top_pull, pull)
                hessians, top_hessian = hessians + hessian, max(top_hessian, hessian)
            all_pulls += int(np.ceil(pulls / _MAGNITUDE_UNIT))
            all_hessians += int(np.ceil(hessians / _MAGNITUDE_UNIT))
            end = _list_rows(start, stop, rows, end)
        elif target.scales[query]:
            n_resting = _list_rows(start, stop, own.resting_rows, n_resting)
    found = state.magnitudes[own_row(shared.link, thread)]
    found[0], found[1] = all_pulls, np.float32(top_pull).view(np.int32)
    found[2], found[3] = all_hessians, np.float32(top_hessian).view(np.int32)
    root[1] = end
    return _list_rows(offsets[shares[1, thread]], offsets[shares[1, thread + 1]], own.resting_rows, n_resting)


@inner_kernel
def _list_rows(start: int, stop: int, rows: np.ndarray, end: int) -> int:
    for i in range(stop - start):
        rows[np.uint64(end + i)] = start + i
    return end + stop - start


@inner_kernel
def _quantise(thread: int, seed: int, rules: Any, state: Boosting, shared: Shared) -> None:
    """Round at random to the finest units at which no row overflows its bits and no sum its 32."""
    pulls = hessians = 0
    top_pull = top_hessian = 1e-20
    for found in state.magnitudes:
        pulls, top_pull = pulls + found[0], max(top_pull, _as_float(found[1]))
        hessians, top_hessian = hessians + found[2], max(top_hessian, _as_float(found[3]))
    rules["lambda_unit"] = max(top_pull / MAX_LAMBDA, pulls * _MAGNITUDE_UNIT / 2**30)
    rules["hessian_unit"] = max(top_hessian / MAX_HESSIAN, hessians * _MAGNITUDE_UNIT / 2**30)
    per_pull, per_hessian = np.float32(1 / rules["lambda_unit"]), np.float32(1 / rules["hessian_unit"])
    start, stop = shared.ranges[0, thread, 0], shared.ranges[0, thread, 1]
    all_pull = all_hessian = 0
    for at in range(np.uint64(start), np.uint64(stop)):
        row = np.uint32(shared.rows[at])
        bits = draw(seed, np.int64(row))
        pull = np.int64(np.floor(state.lambdas[row] * per_pull + as_share(bits)))
        hessian = np.int64(state.hessians[row] * per_hessian + as_share(bits >> 24))
        shared.amounts[row] = shared.ordered_amounts[at] = pack(pull, hessian)
        all_pull, all_hessian = all_pull + int(pull), all_hessian + int(hessian)
    sums = state.root_sums[own_row(shared.link, thread)]
    sums[0], sums[1], sums[2] = all_pull, all_hessian, stop - start


@inner_kernel(forceinline=True)
def _as_float(bits: int) -> Any:
    return np.int32(bits).view(np.float32)


@inner_kernel
def _add_tree(
    thread: int, own: Member, n_nodes: int, n_resting: int, scores: np.ndarray, shared: Shared
) -> None:
    """Fix the leaf values, and add them to the scores of this thread's rows."""
    nodes, splits, resting = own.workspace.nodes, own.workspace.splits, own.resting_ranges
    resting[0, 0], resting[0, 1] = 0, n_resting
    for at in range(n_nodes):
        left = nodes[at]["left"]
        if left > 0:
            partition(
                own.resting_rows,
                resting,
                at,
                left,
                splits[at],
                shared.bins,
                shared.blocks,
                own.workspace.spare_rows,
            )
            continue
        step = min(max(nodes[at]["value"], -MAX_STEP), MAX_STEP)
        nodes[at]["value"] = value = np.float32(
            np.rint(step * own.rules[0]["learning_rate"] / LEAF_STEP) * LEAF_STEP
        )
        for row in shared.rows[shared.ranges[at, thread, 0] : shared.ranges[at, thread, 1]]:
            scores[np.uint32(row)] += value
        for row in own.resting_rows[resting[at, 0] : resting[at, 1]]:
            scores[np.uint32(row)] += value


@inner_kernel
def _validate(thread: int, judge: Lists, state: Boosting, scratch: Scratch, rules: Any) -> int:
    weighted, seed = 0, shifted(np.int64(0), rules["valid_row_shift"])
    for query in range(state.shares[1, thread], state.shares[1, thread + 1]):
        if judge.scales[query]:
            start = judge.offsets[query]
            sort_query(state.scores, start, judge.offsets[query + 1] - start, seed, scratch)
            weighted += int(
                metric_of_order(judge, query, scratch.order) * state.query_weights[query] / METRIC_UNIT
            )
    return weighted
