"""Times our scorer beside LightGBM, XGBoost, YDF and lleaves: 500 trees, one thread, generated rows.

LightGBM, YDF and lleaves score the same trees as we do. XGBoost gets a balanced model of its own with as many
leaves, on which it is quicker. Models are kept in the user's cache, since lleaves compiles one for minutes.
"""

import argparse
import itertools
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks import scoring_worker
from benchmarks.generated import mslr_shaped
from benchmarks.machine import cache_folder, cpu_name, print_table
from rerank_server import load_model
from rerank_server.core.files import replacing
from rerank_server.core.trees.forest import LEAF, Forest

N_TREES = 500
PEERS = ("lightgbm", "xgboost", "ydf", "lleaves")
WITHOUT_AVX512 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi2,+popcnt"}


def prepare(n_leaves: int, n_features: int, missing: float) -> Path:
    import lightgbm
    import xgboost

    folder = cache_folder() / f"scoring-{n_leaves}-{n_features}-{missing}"
    if folder.exists():
        return folder
    train, fresh = (mslr_shaped(20_000, n_features=n_features, missing=missing, seed=seed) for seed in (0, 1))
    with replacing(folder) as draft:
        draft.mkdir()
        np.save(draft / "rows.npy", fresh.features)
        settings = {
            "objective": "lambdarank",
            "num_leaves": n_leaves,
            "min_data_in_leaf": 5,
            "learning_rate": 0.02,
        }
        data = lightgbm.Dataset(train.features, train.labels, group=train.sizes)
        lightgbm.train(settings | {"verbose": -1, "num_threads": 1}, data, N_TREES).save_model(
            draft / "lightgbm.txt"
        )
        settings = {
            "objective": "rank:ndcg",
            "max_depth": math.ceil(math.log2(n_leaves)),
            "eta": 0.02,
            "nthread": 1,
        }
        matrix = xgboost.DMatrix(train.features, train.labels, group=train.sizes)
        xgboost.train(settings, matrix, N_TREES).save_model(draft / "xgboost.json")
        _save_for_ydf(load_model(draft / "lightgbm.txt").forest, train.features, draft / "ydf")
    return folder


def _save_for_ydf(forest: Forest, rows: np.ndarray, folder: Path) -> None:
    """Its fast engines replace a missing value by the mean, so it is allowed to route those its own way."""
    import ydf

    columns = {f"f{at}": column for at, column in enumerate(rows.T.copy())}
    learner = ydf.GradientBoostedTreesLearner(
        label="y", task=ydf.Task.REGRESSION, num_trees=1, validation_ratio=0.0
    )
    model = learner.train({**columns, "y": np.zeros(len(rows))}, verbose=0)
    specs = {spec.name: (at, spec.numerical.mean) for at, spec in enumerate(model.data_spec().columns)}

    def convert(tree: np.ndarray, at: int) -> "ydf.tree.AbstractNode":
        node = tree[at]
        if node["feature"] == LEAF:
            return ydf.tree.Leaf(ydf.tree.RegressionValue(num_examples=1, value=node["value"]))
        (column, mean), nearest = specs[f"f{node['feature']}"], np.float32(min(node["threshold"], 1e38))
        above = float(nearest if nearest > node["threshold"] else np.nextafter(nearest, np.float32(np.inf)))
        test = ydf.tree.NumericalHigherThanCondition(mean >= above, 0, column, above)
        return ydf.tree.NonLeaf(None, test, convert(tree, node["right"]), convert(tree, node["left"]))

    model.remove_tree(0)
    for tree in forest.trees:
        model.add_tree(ydf.tree.Tree(convert(tree, 0)))
    model.save(str(folder))


def run(
    engine: str, folder: Path, python: str = sys.executable, **environment: str
) -> dict[str, list[float]]:
    command = [python, "-P", scoring_worker.__file__, engine, str(folder)]
    done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leaves", type=int, nargs="+", default=[31, 64, 255])
    parser.add_argument("--features", type=int, nargs="+", default=[20, 136])
    parser.add_argument("--missing", type=float, nargs="+", default=[0.0, 0.2])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--lleaves-python", default=".venv-lleaves/bin/python")
    args = parser.parse_args()
    has_avx512, table = np._core._multiarray_umath.__cpu_features__.get("AVX512BW"), []
    for n_leaves, n_features, missing in itertools.product(args.leaves, args.features, args.missing):
        folder = prepare(n_leaves, n_features, missing)
        peers = {
            peer: run(peer, folder, args.lleaves_python if peer == "lleaves" else sys.executable)
            for peer in args.peers
        }
        ours, narrow = run("ours", folder), run("ours", folder, **WITHOUT_AVX512) if has_avx512 else None
        for peer in peers.keys() - {"xgboost", "ydf" if missing else ""}:
            np.testing.assert_allclose(ours["scores"], peers[peer]["scores"], atol=1e-4, err_msg=peer)
        for at, size in enumerate(scoring_worker.LIST_SIZES):
            ratios = [f"{found['us'][at] / ours['us'][at]:.1f}x" for found in peers.values()]
            times = [f"{found['us'][at]:.0f}" if found else "-" for found in (ours, narrow)]
            table.append([n_leaves, n_features, f"{missing:.0%}", size, *times, *ratios])
    print(f"{cpu_name()}. Our microseconds a call, and how many times longer each peer takes.")
    print_table(["Leaves", "Features", "Missing", "Documents", "Ours", "Ours, AVX2", *args.peers], table)


if __name__ == "__main__":
    main()
