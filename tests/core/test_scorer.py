import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from rerank_server import RerankError
from rerank_server.core.trees.forest import CATEGORICAL, Forest
from rerank_server.core.trees.scorer import ForestScorer
from tests.forests import awkward_rows, random_forest, walk

SHAPES = {
    "stumps and single leaves": {"n_trees": 40, "n_leaves": 2, "n_features": 3},
    "31 leaves": {"n_trees": 37, "n_leaves": 31, "n_features": 9},
    "64 leaves": {"n_trees": 17, "n_leaves": 64, "n_features": 40},
    "256 leaves": {"n_trees": 20, "n_leaves": 256, "n_features": 5},
    "too large for byte lanes": {"n_trees": 6, "n_leaves": 400, "n_features": 5, "categorical": (1,)},
    "one long chain": {"n_trees": 3, "n_leaves": 256, "n_features": 30, "chain": True},
    "thousands of thresholds": {"n_trees": 90, "n_leaves": 64, "n_features": 1, "n_thresholds": 9000},
    "categories": {"n_trees": 20, "n_leaves": 16, "n_features": 4, "categorical": (0, 2)},
    "only categories": {"n_trees": 3, "n_leaves": 8, "n_features": 1, "categorical": (0,)},
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", SHAPES)
def test_scores_equal_a_naive_walk(shape, dtype):
    rng = np.random.default_rng(1)
    forest = random_forest(rng, rounds_to_float32=False, **SHAPES[shape])
    rows = awkward_rows(rng, forest, 150, dtype, SHAPES[shape].get("categorical", ()))
    assert ForestScorer(forest).score(rows) == pytest.approx([walk(forest, row) for row in rows], abs=2e-5)


@pytest.mark.parametrize("shape", ["31 leaves", "256 leaves", "categories"])
def test_a_score_does_not_depend_on_the_length_of_its_list(shape):
    rng = np.random.default_rng(2)
    forest = random_forest(rng, **SHAPES[shape])
    scorer, rows = (
        ForestScorer(forest),
        awkward_rows(rng, forest, 300, np.float32, SHAPES[shape].get("categorical", ())),
    )
    together = scorer.score(rows)
    for n_rows in range(300):
        assert np.array_equal(scorer.score(rows[300 - n_rows :]), together[300 - n_rows :])


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize("cpu, features", [("haswell", "+avx2,+popcnt"), ("x86-64", "+sse2")])
def test_older_processors_give_the_same_bits(cpu, features, tmp_path):
    if features.startswith("+avx2") and not np._core._multiarray_umath.__cpu_features__["AVX2"]:
        pytest.skip("this processor lacks AVX2")
    program = (
        "import hashlib, numpy as np; from tests.forests import *\n"
        "from rerank_server.core.trees.scorer import ForestScorer\n"
        "rng = np.random.default_rng(3)\n"
        "forest = random_forest(rng, n_trees=40, n_leaves=100, n_features=7, categorical=(2,))\n"
        "rows = awkward_rows(rng, forest, 200, np.float32, (2,))\n"
        "print([hashlib.md5(ForestScorer(forest).score(rows[:n])).hexdigest() for n in (9, 30, 60, 200)])"
    )
    older = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    here, there = (
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | env) for env in ({}, older)
    )
    assert here == there


def test_a_model_trained_on_float32_rounds_float64_input_first():
    rng = np.random.default_rng(4)
    forest = random_forest(rng, **SHAPES["31 leaves"])
    rows = awkward_rows(rng, forest, 50, np.float64).clip(-9, 9)
    expected = [walk(forest, row) for row in rows.astype(np.float32)]
    assert ForestScorer(forest).score(rows) == pytest.approx(expected, abs=2e-5)


def test_a_forest_without_trees_scores_its_base():
    scorer = ForestScorer(Forest.from_trees([], n_features=2, base=1.5))
    assert scorer.score(np.zeros((3, 2))).tolist() == [1.5] * 3


def test_contributions_add_up_to_the_score():
    rng = np.random.default_rng(5)
    forest = random_forest(rng, **SHAPES["categories"])
    scorer, rows = ForestScorer(forest), awkward_rows(rng, forest, 40, np.float32, (0, 2))
    contributions, base = scorer.explain(rows)
    assert base + contributions.sum(axis=1) == pytest.approx(scorer.score(rows), abs=2e-5)


def test_threads_get_the_serial_answers():
    rng = np.random.default_rng(6)
    forest = random_forest(rng, **SHAPES["64 leaves"])
    scorer, lists = ForestScorer(forest), [awkward_rows(rng, forest, 1 + n, np.float32) for n in range(200)]
    with ThreadPoolExecutor(8) as pool:
        assert all(map(np.array_equal, pool.map(scorer.score, lists), map(scorer.score, lists)))


@pytest.mark.parametrize("shape", [(5, 2), (5, 4), (3,), (1, 1, 3)])
def test_the_wrong_shape_is_refused(shape):
    scorer = ForestScorer(random_forest(np.random.default_rng(0), n_trees=2, n_leaves=4, n_features=3))
    with pytest.raises(RerankError, match="3 features"):
        scorer.score(np.zeros(shape))


@pytest.mark.parametrize(
    "part, value, problem",
    [
        ("feature", 3, "feature beyond"),
        ("feature", -2, "feature beyond"),
        ("left", 0, "out of range"),
        ("left", -1, "out of range"),
        ("right", 10**6, "out of range"),
        ("right", 1, "do not form trees"),
        ("threshold", np.nan, "not a number"),
        ("value", np.inf, "finite"),
        ("flags", 64, "flags"),
        ("flags", CATEGORICAL, "categories"),
    ],
)
def test_a_damaged_forest_never_reaches_a_kernel(part, value, problem):
    forest = random_forest(np.random.default_rng(0), n_trees=2, n_leaves=4, n_features=3)
    nodes = forest.nodes.copy()
    nodes[part][0] = value
    with pytest.raises(RerankError, match=problem):
        replace(forest, nodes=nodes)
