"""Trains LambdaMART on a dataset: early stopping, continued training and checkpoints."""

import hashlib
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rerank_server.core.cpus import usable_cpus
from rerank_server.core.errors import RerankError
from rerank_server.core.model_store import load_model, save_model
from rerank_server.core.trees.forest import LEAF, Forest
from rerank_server.core.trees.model import TreeModel
from rerank_trainer.datasets.dataset import RankingDataset, fingerprint
from rerank_trainer.datasets.gains import Gain, choose_gain
from rerank_trainer.datasets.matching import columns_for, features_of
from rerank_trainer.datasets.splits import keys_seen_in_training, pack_keys, query_keys
from rerank_trainer.lambdamart.booster import Booster
from rerank_trainer.lambdamart.params import Params
from rerank_trainer.lambdamart.stopping import best_n_trees, choose_validation, rounds_left
from rerank_trainer.lambdamart.team import team

TREES_WITHOUT_VALIDATION = 300
CHECKPOINT_SECONDS, _BATCH_SECONDS = 30, 0.2
_CELLS_PER_THREAD, _MOST_THREADS = 100_000, 16
_FACTS_FROM_DATA = ("opensearch_version", "first_stage", "window", "logged_at_ms")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How a run goes, as opposed to what it learns.

    Attributes:
        n_jobs: Threads. None or -1 chooses by the data's size.
        init_model: Boosting goes on from its scores, and the result includes its trees.
        checkpoint: A folder. The same call resumes from it, and a finished run empties it.
        progress: Called with the number of new trees.
    """

    n_jobs: int | None = None
    init_model: TreeModel | None = None
    checkpoint: Path | None = None
    progress: Callable[[int], None] = lambda n_trees: None


def train_lambdamart(
    train: RankingDataset,
    valid: RankingDataset | None = None,
    params: Params | None = None,
    options: RunOptions | None = None,
) -> TreeModel:
    """Stop where `valid` is best. With neither it nor `n_estimators`, a trial run finds that point first."""
    options, features = options or RunOptions(), features_of(train)
    reader = options.init_model or features
    if options.init_model:
        features, known = options.init_model.features, {*options.init_model.categorical, *train.categorical}
        categorical = tuple(name for name in features.names if name in known)
        train = replace(
            train, features=columns_for(train, reader), feature_names=features.names, categorical=categorical
        )
    if valid is not None:
        valid = replace(valid, features=columns_for(valid, reader), feature_names=features.names)
    parts = [train] if valid is None else [train, valid]
    params = (params or Params()).resolved(train.n_rows, train.n_queries)
    gain = choose_gain(np.concatenate([part.labels for part in parts]), params.gain)
    keys = [query_keys(part) for part in parts]
    keys += [query_keys(replace(part, queries=None)) for part in parts if part.queries is not None]
    identity = fingerprint(parts)
    run = _Run(gain, options, identity)

    history: list[float] = []
    if valid is None and params.n_estimators is None:
        n_trees = TREES_WITHOUT_VALIDATION
        if (held := choose_validation(train, gain, params.random_state)) is not None:
            trial, history = run.boost([train.take(~held), train.take(held)], params)
            n_trees = trial.n_trees
        params = params.model_copy(update={"n_estimators": n_trees})
    forest, final_history = run.boost(parts, params)
    history = final_history or history
    run.forget_checkpoints()
    if not (forest.nodes["feature"] != LEAF).any():
        raise RerankError(
            f"No split separates good from bad documents with {params.min_samples_leaf} rows on each side. "
            "Lower min_samples_leaf, or add features that vary within a query."
        )

    inherited = options.init_model.facts if options.init_model else {}
    facts = {
        "params": params.model_dump(mode="json", exclude_none=True),
        "gain": gain.description,
        "metrics": {"validation": {str(params.stopping_metric): history[forest.n_trees - 1]}}
        if history
        else {},
        "data": {"fingerprint": identity, "n_queries": train.n_queries, "n_rows": train.n_rows},
        **{name: train.provenance[name] for name in _FACTS_FROM_DATA if name in train.provenance},
        "categorical": list(train.categorical),
        "history": history,
        "seen_queries": pack_keys(np.concatenate([*keys, keys_seen_in_training(inherited)])),
    }
    return TreeModel(
        _joined(options.init_model.forest, forest) if options.init_model else forest, features, facts
    )


class _Run:
    def __init__(self, gain: Gain, options: RunOptions, identity: str) -> None:
        self._gain, self._options, self._identity = gain, options, identity
        self._checkpoints: list[Path] = []

    def boost(self, parts: Sequence[RankingDataset], params: Params) -> tuple[Forest, list[float]]:
        """Return the new trees, up to the best one, and the validation metric after every tree grown."""
        checkpoint, names = self._checkpoint_for(params), parts[0].feature_names
        resumed = load_model(checkpoint) if checkpoint and checkpoint.exists() else None
        trees = resumed.forest.trees if resumed else []
        categories = resumed.forest.categories.tolist() if resumed else []
        history: list[float] = resumed.facts["history"] if resumed else []
        scores = np.zeros(sum(part.n_rows for part in parts), np.float32)
        for model in filter(None, (self._options.init_model, resumed)):
            scores += np.concatenate([model.score(part.features) for part in parts])

        def forest_of(n_trees: int) -> Forest:
            return Forest.from_trees(trees[:n_trees], n_features=len(names), categories=categories)

        def save() -> None:
            n_trees = min(len(trees), len(history)) if len(parts) > 1 else len(trees)
            if checkpoint and n_trees:
                save_model(TreeModel(forest_of(n_trees), names, {"history": history[:n_trees]}), checkpoint)

        n_threads = self._n_threads(parts[0])
        booster, n_rounds, saved_at = (
            Booster(parts, params, self._gain, scores, n_threads),
            1,
            time.monotonic(),
        )
        try:
            with team(n_threads) as on_all_threads:
                while (n_left := rounds_left(len(trees), history, params)) > 0:
                    started = time.monotonic()
                    grown, metrics = booster.grow(
                        on_all_threads, len(trees), min(n_rounds, n_left), categories
                    )
                    trees += grown
                    history += metrics
                    self._options.progress(len(grown))
                    if time.monotonic() - started < _BATCH_SECONDS / 2:
                        n_rounds = min(2 * n_rounds, 1 + 1536 // booster.max_nodes)
                    if time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                        save()
                        saved_at = time.monotonic()
        except KeyboardInterrupt:
            save()
            raise
        return forest_of(best_n_trees(history, params) if history else len(trees)), history

    def _n_threads(self, train: RankingDataset) -> int:
        """More threads than cores would only wait for each other."""
        wanted = self._options.n_jobs
        if wanted is None or wanted < 1:
            wanted = min(train.features.size // _CELLS_PER_THREAD + 1, _MOST_THREADS)
        return min(wanted, usable_cpus())

    def _checkpoint_for(self, params: Params) -> Path | None:
        if (folder := self._options.checkpoint) is None:
            return None
        start = self._options.init_model.forest.nodes.tobytes() if self._options.init_model else b""
        self._checkpoints.append(
            folder / hashlib.sha256(f"{self._identity}{params!r}".encode() + start).hexdigest()[:16]
        )
        return self._checkpoints[-1]

    def forget_checkpoints(self) -> None:
        for path in self._checkpoints:
            shutil.rmtree(path, ignore_errors=True)
        if (folder := self._options.checkpoint) and folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()


def _joined(first: Forest, second: Forest) -> Forest:
    nodes = second.nodes.copy()
    nodes["first_category"] += len(first.categories)
    return replace(
        first,
        nodes=np.concatenate([first.nodes, nodes]),
        offsets=np.r_[first.offsets, second.offsets[1:] + len(first.nodes)],
        categories=np.r_[first.categories, second.categories],
    )
