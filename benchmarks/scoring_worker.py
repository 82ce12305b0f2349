"""Times one engine on one model, in a process of its own: `python scoring_worker.py ENGINE FOLDER`.

It imports nothing of the project unless that is the engine, since lleaves needs another environment.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

LIST_SIZES = (10, 100, 1000)
SECONDS = 0.5


def open_engine(
    engine: str, folder: Path, rows: np.ndarray
) -> tuple[Callable[[np.ndarray], np.ndarray], np.ndarray]:
    """Return the engine's quickest call on one thread, and the rows in the type that it prefers."""
    text = folder / "lightgbm.txt"
    if engine == "ours":
        from rerank_server import load_model

        return load_model(text).score, rows
    if engine == "lightgbm":
        import lightgbm

        booster = lightgbm.Booster(model_file=text)
        return lambda part: booster.predict(part, num_threads=1), rows
    if engine == "xgboost":
        import xgboost

        trees = xgboost.Booster({"nthread": 1}, model_file=folder / "xgboost.json")
        return lambda part: trees.inplace_predict(part, validate_features=False), rows
    import lleaves

    compiled = lleaves.Model(model_file=text)
    # With inlining, it had not compiled trees of 255 leaves after ten minutes.
    compiled.compile(cache=folder / "lleaves.o", finline=text.stat().st_size < 8e6)
    return lambda part: compiled.predict(part, n_jobs=1), rows.astype(np.float64)


def median_us(score: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, size: int) -> float:
    """Each call gets other rows, so that no engine learns its branches."""
    times, deadline = [], time.perf_counter() + SECONDS
    while time.perf_counter() < deadline:
        part = rows[len(times) * size % (len(rows) - size) :][:size]
        started = time.perf_counter()
        score(part)
        times.append(time.perf_counter() - started)
    return float(np.median(times)) * 1e6


def measure(engine: str, folder: Path) -> dict[str, list[float]]:
    rows = np.load(folder / "rows.npy")
    if engine != "ydf":
        score, rows = open_engine(engine, folder, rows)
        return {
            "scores": score(rows[:200]).tolist(),
            "us": [median_us(score, rows, size) for size in LIST_SIZES],
        }
    import ydf

    # YDF times its own C++ engine, so it pays for no Python call and no conversion of the input.
    model, columns = (
        ydf.load_model(str(folder / "ydf")),
        {f"f{at}": column for at, column in enumerate(rows.T.copy())},
    )
    runs = (model.benchmark(columns, SECONDS, 0.1, size, num_threads=1) for size in LIST_SIZES)
    times = [run.duration_per_example * run.batch_size * 1e6 for run in runs]
    return {"scores": model.predict(columns)[:200].tolist(), "us": times}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], Path(sys.argv[2]))))
