"""Turns a teacher's scores into what a student learns from."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.trees.model import TreeModel
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.splits import keys_seen_in_training, pack_keys
from rerank_trainer.lambdamart.params import Params
from rerank_trainer.lambdamart.training import RunOptions, train_lambdamart
from rerank_trainer.text.leakage import TRAINED, trained_keys

# A list's scores get this deviation. Their softmax is then neither flat nor all on one document.
_SPREAD = 1.5


def teacher_logits(dataset: RankingDataset, scores: np.ndarray) -> np.ndarray:
    """Return the scores on one scale, whatever the teacher's is. NaN stays NaN."""
    lists = (each[~np.isnan(each)] for each in np.split(scores, dataset.offsets[1:-1]))
    if not any(spreads := [each.std() for each in lists if len(each) > 1]):
        raise RerankError("The teacher tells no two candidates of a query apart. Check the fields.")
    return _SPREAD * scores / np.mean(spreads)


def inherited_facts(student: Mapping[str, Any], teacher: Mapping[str, Any]) -> dict[str, Any]:
    """What a teacher has learnt about a query, its student learns too."""
    both = (student, teacher)
    return {
        **student,
        TRAINED: pack_keys(np.concatenate(list(map(trained_keys, both)))),
        "seen_queries": pack_keys(np.concatenate(list(map(keys_seen_in_training, both)))),
    }


def distil_trees(
    dataset: RankingDataset, scores: np.ndarray, seed: int = 0, n_jobs: int | None = None
) -> TreeModel:
    """Fit LambdaMART to gains that fall from 1, at the teacher's best, as its scores do."""
    logits = teacher_logits(dataset, scores)
    best = np.repeat(np.fmax.reduceat(logits, dataset.offsets[:-1]), dataset.sizes)
    taught = replace(dataset, labels=np.nan_to_num(np.exp((logits - best) / _SPREAD)), weights=None)
    model = train_lambdamart(
        taught, None, Params(gain="linear", random_state=seed), RunOptions(n_jobs=n_jobs)
    )
    del model.facts["params"]["gain"]  # it was for the teacher's scores, and must not be applied to grades
    return model
