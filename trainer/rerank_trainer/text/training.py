"""Trains a text model on a divided dataset, and saves it with a record of the queries that it has seen."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.files import replacing
from rerank_server.core.text.manifest import Manifest
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.splits import keys_seen_in_training, pack_keys, query_keys
from rerank_trainer.holdout import Parts, folds, hold_out_queries
from rerank_trainer.text.export import check_replaceable, export
from rerank_trainer.text.fitting import fit
from rerank_trainer.text.leakage import FOLDS, TRAINED, trained_keys
from rerank_trainer.text.lessons import Judged, Lessons
from rerank_trainer.text.recipe import Recipe
from rerank_trainer.text.trainable import Trainable

VALIDATION_SHARE, FEWEST_QUERIES_TO_VALIDATE = 0.1, 100


def text_parts(parts: Parts, reserve: float, seed: int) -> Parts:
    """Leave `reserve` of the training queries to the trees, and find some to validate on."""
    if not 0 <= reserve < 1:
        raise RerankError(f"The share to reserve is {reserve:g}; expected at least 0 and less than 1.")
    train, valid, test = parts
    if reserve:
        train = train.take(~hold_out_queries(train, reserve, seed + 1))
    if valid is None and train.n_queries >= FEWEST_QUERIES_TO_VALIDATE:
        is_held = hold_out_queries(train, VALIDATION_SHARE, seed + 2)
        train, valid = train.take(~is_held), train.take(is_held)
    return Parts(train, valid, test)


def train_text_model(
    model: Trainable,
    parts: Parts,
    texts: Mapping[str, str],
    recipe: Recipe,
    out: Path,
    *,
    lessons: Lessons | None = None,
    n_folds: int | None = None,
    progress: Callable[[int], None] = lambda n_queries: None,
) -> Manifest:
    """Fine-tune `model` in place, on the judgments or else on `lessons`, and export it to `out`.

    Args:
        n_folds: Also train this many twins, each without one fold, to score that fold for the trees.
    """

    def train(learner: Trainable, queries: RankingDataset, folder: Path) -> Manifest:
        taught = lessons or Judged(queries, texts, recipe)
        history = fit(learner, taught, parts.valid, texts, recipe, progress)
        # A teacher's scores carry no label of these queries.
        trained = np.r_[trained_keys(learner.facts), query_keys(queries)[: 0 if lessons else None]]
        seen = [query_keys(each) for each in (queries, parts.valid) if each]
        learner.facts = learner.facts | {
            "stages": [*learner.facts.get("stages", ()), recipe.model_dump(exclude_none=True)],
            "history": history,
            TRAINED: pack_keys(trained),
            "seen_queries": pack_keys(np.concatenate([*seen, keys_seen_in_training(learner.facts)])),
        }
        return export(learner, folder, with_weights=learner is model)

    check_replaceable(out)
    masks = [] if n_folds is None else [mask for mask, _ in folds(parts.train, n_folds, recipe.random_state)]
    start = copy.deepcopy(model) if masks else model
    with replacing(out) as draft:
        manifest = train(model, parts.train, draft)
        for number, mask in enumerate(masks):
            train(copy.deepcopy(start), parts.train.take(mask), draft / FOLDS / str(number))
    return manifest
