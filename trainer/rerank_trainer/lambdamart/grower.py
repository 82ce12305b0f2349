"""Grows one tree, best leaf first, on all threads at once.

A thread owns a stretch of the rows, which it partitions, and some of the blocks, which it sums and searches.
Every thread keeps its own copy of the tree, and all copies come out the same. With several workers, each
does all this on its own rows, and they add up their sums before every search.
"""

from typing import Any, NamedTuple

import numpy as np

from rerank_server.core.jit import inner_kernel
from rerank_server.core.simd import prefetch
from rerank_trainer.lambdamart.condensing import CONDENSE, EXPAND, SKIP, move_sums
from rerank_trainer.lambdamart.draws import draw
from rerank_trainer.lambdamart.histograms import PREFETCH_ROWS, build_histogram, subtract_histogram
from rerank_trainer.lambdamart.peers import add_up, has_peers
from rerank_trainer.lambdamart.splits import beats, find_split, newton_step
from rerank_trainer.lambdamart.team import wait_for_all

# Summing a small leaf's rows again is quicker than fetching its histogram from memory. So its histogram
# passes through one of the first slots, and only a larger leaf keeps a slot, for its children to use.
PASSING_SLOTS, ROWS_WORTH_A_SLOT = 2, 400


class Shared(NamedTuple):
    """What all threads see.

    Attributes:
        rows: int32; each thread's sampled training rows, kept in order of their leaves.
        amounts: int64 by row, packed.
        ordered_amounts: Parallel to `rows`, for the leaf being summed.
        ranges: int64[node, thread, 2], a node's rows within `rows`.
        histograms: int32[block, slot, size].
        candidates: SPLIT[block, 2], for the two newest leaves.
        link: To the other workers, if there are any.
        words: int32, what is added up with them.
    """

    bins: np.ndarray
    blocks: np.ndarray
    rows: np.ndarray
    amounts: np.ndarray
    ordered_amounts: np.ndarray
    ranges: np.ndarray
    histograms: np.ndarray
    candidates: np.ndarray
    barrier: np.ndarray
    link: np.ndarray
    words: np.ndarray


class Workspace(NamedTuple):
    """One thread's own. A node's right child follows its left."""

    nodes: np.ndarray
    splits: np.ndarray
    packed: np.ndarray
    summed: np.ndarray
    spare_rows: np.ndarray
    split_scratch: tuple[np.ndarray, ...]


@inner_kernel
def grow_tree(thread: int, shared: Shared, own: Workspace, rules: Any) -> int:
    """Return the number of nodes. The root's sums, ranges and ordered amounts must be ready."""
    nodes, splits, ranges = own.nodes, own.splits, shared.ranges
    root = nodes[0]
    root["bounds"][0], root["bounds"][1] = -np.inf, np.inf
    root["depth"], root["slot"], root["left"] = 0, PASSING_SLOTS, 0
    root["value"] = newton_step(root, rules)
    n_nodes, n_slots, smaller, larger = 1, PASSING_SLOTS + 1, 0, -1
    while True:
        splits[smaller]["gain"] = splits[max(larger, 0)]["gain"] = 0.0
        if n_nodes < 2 * rules["max_leaves"] - 1 and _may_split(nodes[max(larger, 0)], rules):
            wait_for_all(shared.barrier, thread)
            _search(thread, smaller, larger, shared, own, rules)
        parent = _best_leaf(nodes, splits, n_nodes)
        if parent < 0 or n_nodes == 2 * rules["max_leaves"] - 1:
            return n_nodes

        left, right, split = n_nodes, n_nodes + 1, splits[parent]
        n_nodes += 2
        monotone = shared.blocks[split["block"]]["monotone"][split["lane"]]
        _add_children(nodes, parent, left, split, monotone, rules)
        smaller = left if nodes[left]["sums"][2] <= nodes[right]["sums"][2] else right
        larger = left + right - smaller
        is_kept = nodes[smaller]["sums"][2] >= ROWS_WORTH_A_SLOT
        nodes[smaller]["slot"], n_slots = n_slots if is_kept else 0, n_slots + is_kept
        nodes[larger]["slot"] = max(nodes[parent]["slot"], 1)

        own_ranges = ranges[:, thread]
        partition(shared.rows, own_ranges, parent, left, split, shared.bins, shared.blocks, own.spare_rows)
        summed = smaller if nodes[parent]["slot"] >= PASSING_SLOTS else parent
        for at in range(own_ranges[summed, 0], own_ranges[summed, 1]):
            shared.ordered_amounts[np.uint64(at)] = shared.amounts[np.uint32(shared.rows[np.uint64(at)])]


@inner_kernel
def _may_split(node: Any, rules: Any) -> bool:
    return node["depth"] < rules["max_depth"] and node["sums"][2] >= 2 * rules["min_samples_leaf"]


@inner_kernel
def _search(thread: int, smaller: int, larger: int, shared: Shared, own: Workspace, rules: Any) -> None:
    """Sum the smaller leaf's rows, get its sibling's sums by subtraction, and find both best splits."""
    blocks, candidates, nodes = shared.blocks, shared.candidates, own.nodes
    for index in range(thread, len(blocks), len(shared.barrier)):
        block, histograms = blocks[index], shared.histograms[index]
        for which, leaf in enumerate((smaller, larger)):
            if leaf < 0:
                continue
            histogram = histograms[nodes[leaf]["slot"]]
            if leaf == larger and nodes[leaf]["slot"] >= PASSING_SLOTS:
                subtract_histogram(histogram, histograms[nodes[smaller]["slot"]], block["n_bins"])
            else:
                amounts, ranges = shared.ordered_amounts, shared.ranges[leaf]
                build_histogram(shared.bins, block, shared.rows, amounts, ranges, own.packed, histogram)
            if _may_split(nodes[leaf], rules) and not has_peers(shared.link):
                seed, found = draw(rules["tree_seed"], leaf), candidates[index, which]
                find_split(histogram, block, nodes[leaf], seed, rules, own.split_scratch, found)
                found["block"] = index
    if has_peers(shared.link) and not _search_with_peers(thread, smaller, larger, shared, own, rules):
        return
    wait_for_all(shared.barrier, thread)
    for which, leaf in enumerate((smaller, larger)):
        if leaf >= 0 and _may_split(nodes[leaf], rules):
            best = 0
            for index in range(1, len(blocks)):
                found = candidates[index, which]
                if beats(found["gain"], found["feature"], candidates[best, which]):
                    best = index
            own.splits[leaf] = candidates[best, which]


@inner_kernel
def _search_with_peers(
    thread: int, smaller: int, larger: int, shared: Shared, own: Workspace, rules: Any
) -> bool:
    """Find each block's splits on the sums of all workers. Return False if one of them is lost."""
    scratch, nodes = own.split_scratch, own.nodes
    for step in (CONDENSE, EXPAND):
        n_words = np.int64(0)
        for which, leaf in enumerate((smaller, larger)):
            if leaf < 0 or not _may_split(nodes[leaf], rules):
                continue
            seed = draw(rules["tree_seed"], leaf)
            for index, block in enumerate(shared.blocks):
                action = step if index % len(shared.barrier) == thread else SKIP
                histogram = shared.histograms[index, nodes[leaf]["slot"]]
                n_words = move_sums(
                    action, histogram, block, seed, rules, scratch[0], own.summed, shared.words, n_words
                )
                if action == EXPAND:
                    found = shared.candidates[index, which]
                    find_split(own.summed, block, nodes[leaf], seed, rules, scratch, found)
                    found["block"] = index
        if step == CONDENSE and not add_up(thread, n_words, shared.link, shared.barrier):
            return False
    return True


@inner_kernel
def _best_leaf(nodes: np.ndarray, splits: np.ndarray, n_nodes: int) -> int:
    best, best_gain = -1, 0.0
    for at in range(n_nodes):
        if not nodes[at]["left"] and splits[at]["gain"] > best_gain:
            best, best_gain = at, splits[at]["gain"]
    return best


@inner_kernel
def _add_children(
    nodes: np.ndarray, parent: int, first: int, split: Any, monotone: float, rules: Any
) -> None:
    for child in (first, first + 1):
        nodes[child] = nodes[parent]
        nodes[child]["depth"] += 1
    nodes[parent]["left"], left, right = first, nodes[first], nodes[first + 1]
    for amount in range(3):
        left["sums"][amount] = split["left_sums"][amount]
        right["sums"][amount] -= split["left_sums"][amount]
    left["value"], right["value"] = newton_step(left, rules), newton_step(right, rules)
    if monotone:  # the two sides stay on their own side of the midpoint from here on
        middle, rises = (left["value"] + right["value"]) / 2, int(monotone > 0)
        left["bounds"][rises], right["bounds"][1 - rises] = middle, middle


@inner_kernel
def partition(
    rows: np.ndarray,
    ranges: np.ndarray,
    parent: int,
    left: int,
    split: Any,
    bins: np.ndarray,
    blocks: np.ndarray,
    spare: np.ndarray,
) -> None:
    """Divide a parent's range of rows between its children. Rows keep their order, which suits the cache."""
    block, goes_left = blocks[split["block"]], split["goes_left"]
    first, width = np.uint64(block["start"] + split["lane"]), np.uint64(block["width"])
    start, stop = ranges[parent, 0], ranges[parent, 1]
    middle, n_right = np.uint64(start), np.uint64(0)
    for at in range(np.uint64(start), np.uint64(stop)):
        row = rows[at]
        prefetch(bins, first + np.uint64(rows[at + np.uint64(PREFETCH_ROWS)]) * width)
        is_left = np.uint64(goes_left[bins[first + np.uint64(row) * width]])
        rows[middle] = spare[n_right] = row
        middle, n_right = middle + is_left, n_right + np.uint64(1) - is_left
    for at in range(n_right):
        rows[middle + at] = spare[at]
    ranges[left, 0], ranges[left, 1], ranges[left + 1, 0], ranges[left + 1, 1] = start, middle, middle, stop
