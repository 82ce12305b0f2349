"""Data with all that makes training uneven: missing values, a category, weights and a second label."""

from dataclasses import replace

import numpy as np

from benchmarks.generated import mslr_shaped


def awkward(n_rows=6000, seed=0, n_features=21):
    dataset, rng = (
        mslr_shaped(n_rows, n_features=n_features, missing=0.05, seed=seed),
        np.random.default_rng(seed),
    )
    dataset.features[:, 3] = (rng.integers(10, size=n_rows) + 7 * dataset.labels) % 12
    dataset.features[: n_rows // 2, 5] = np.nan  # so the first worker sees no value of it
    dataset.labels[: n_rows // 2] = dataset.labels[: n_rows // 2].clip(max=2)  # nor the top grades
    return replace(
        dataset,
        query_ids=np.array([f"q{number}" for number in dataset.query_ids], object),
        doc_ids=np.array([f"d{number}" for number in rng.integers(10**6, size=n_rows)], object),
        weights=rng.uniform(0.5, 2, n_rows) * np.linspace(1, 3, n_rows),
        further_labels={"click": (dataset.features[:, 0] + rng.normal(size=n_rows) > 1).astype(float)},
        categorical=("f4",),
    )
