"""What every learner does before and after it learns."""

import hashlib
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.model import Model
from rerank_server.core.tables import N_CODES
from rerank_trainer.datasets.dataset import RankingDataset, fingerprint
from rerank_trainer.datasets.gains import Gain, choose_gain
from rerank_trainer.datasets.groups import group_keys, groups_by_best_document
from rerank_trainer.datasets.matching import columns_for, features_of
from rerank_trainer.datasets.splits import hold_out, keys_seen_in_training, pack_keys, query_keys
from rerank_trainer.datasets.stored import Stored, by_piece, sampled_rows
from rerank_trainer.evaluation.judge import Judge
from rerank_trainer.evaluation.metrics import Metric
from rerank_trainer.settings import LearnerParams
from rerank_trainer.tradeoffs.labels import gains_named, labels_named
from rerank_trainer.tradeoffs.settings import RELEVANCE

if TYPE_CHECKING:
    from rerank_trainer.distributed.workers import Workers
    from rerank_trainer.neural.losses import LossName, LossOptions, RankingLoss

CHECKPOINT_SECONDS = 30
# With fewer queries than this, a validation part would say too little.
_FEWEST_QUERIES, _VALIDATION_SHARE = 50, 0.2
_FACTS_FROM_DATA = ("opensearch_version", "first_stage", "window", "logged_at_ms")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How a run goes, as opposed to what it learns.

    Attributes:
        n_jobs: Threads. None or -1 chooses by the data's size.
        init_model: Training goes on from it.
        checkpoint: A folder. The same call resumes from it, and a finished run empties it.
        progress: Called with the number of new trees or epochs.
        workers: Ray's, to share the queries among. Each has its own number of threads.
    """

    n_jobs: int | None = None
    init_model: Model | None = None
    checkpoint: Path | None = None
    progress: Callable[[int], None] = lambda n_rounds: None
    workers: "Workers | None" = None


@dataclass(frozen=True)
class Fit:
    """One run's data, in the order of columns that its model will read."""

    train: RankingDataset
    valid: RankingDataset | None
    features: FeatureSet
    gain: Gain
    options: RunOptions
    identity: str

    @classmethod
    def of(
        cls,
        train: RankingDataset,
        valid: RankingDataset | None,
        params: LearnerParams,
        options: RunOptions | None,
    ) -> "Fit":
        options, features = options or RunOptions(), features_of(train)
        reader = options.init_model or features
        if start := options.init_model:
            features, known = start.features, {*start.categorical, *train.categorical}
            categorical = tuple(name for name in features.names if name in known)
            train = replace(
                train,
                features=columns_for(train, start),
                feature_names=features.names,
                categorical=categorical,
            )
        if valid is not None:
            valid = replace(
                valid,
                features=columns_for(valid, reader),
                feature_names=features.names,
                categorical=train.categorical,
            )
        if columns := {name: features.names.index(name) for name in train.categorical}:
            list(by_piece(train.features, lambda matrix: _check_codes(matrix, columns)))
        parts = [train] if valid is None else [train, valid]
        labels = np.concatenate([labels_named(part, RELEVANCE) for part in parts])
        gain = choose_gain(labels[~np.isnan(labels)], params.gain)
        return cls(train, valid, features, gain, options, fingerprint(parts))

    @property
    def parts(self) -> list[RankingDataset]:
        return [self.train] if self.valid is None else [self.train, self.valid]

    @cached_property
    def to_sample(self) -> np.ndarray:
        """The training features, or of stored ones just the `sampled_rows`, which are then read only once."""
        features = self.train.features
        return np.asarray(features[sampled_rows(len(features))] if isinstance(features, Stored) else features)

    def with_validation(self, seed: int, objectives: Sequence[str] = ()) -> "Fit":
        """Hold out some queries, if none are, and both sides would have enough and all of the `objectives`.

        Queries that share their best document stay together where they can. Apart, they would reward a model
        for learning that document by heart, and so call for too long a run.
        """
        if self.valid is not None:
            return self
        train, groupings = self.train, [self.train]
        varies = train.varies(self.gain(train.labels))
        if train.doc_ids is not None and "groups" not in train.provenance:
            groupings.insert(0, replace(train, provenance={"groups": groups_by_best_document(train)}))
        for keys in map(group_keys, groupings):
            if len(np.unique(keys[varies])) >= _FEWEST_QUERIES:
                held = np.isin(keys, keys[varies][hold_out(keys[varies], _VALIDATION_SHARE, seed + 1)])
                teaching = (train.varies(self.gains(name)[0]) for name in objectives)
                if all(each[held].any() and each[~held].any() for each in teaching):
                    return replace(self, train=train.take(~held), valid=train.take(held))
        return self

    def gains(self, name: str = RELEVANCE) -> list[np.ndarray]:
        return gains_named(self.parts, name, self.gain)

    def loss(self, name: str, loss: "LossName", options: "LossOptions") -> "RankingLoss":
        from rerank_trainer.neural.losses import RankingLoss

        weights = (
            None if self.train.weights is None else self.train.weights / (self.train.weights.mean() or 1)
        )
        found = RankingLoss(loss, self.gains(name)[0], self.train.offsets, weights, options)
        if not found.teaches.any():
            raise nothing_to_learn(name)
        return found

    def judge(self, name: str, metric: Metric) -> Judge | None:
        if self.valid is None:
            return None
        if not (judge := Judge(self.valid, self.gains(name)[1], metric)).can_tell:
            raise nothing_to_validate(name)
        return judge

    def checkpoint(self, params: LearnerParams) -> Path | None:
        """Return a place that only the same data, settings and starting point share."""
        start, folder = self.options.init_model, self.options.checkpoint
        key = repr((self.identity, len(self.parts), params, start and start.version))
        return folder and folder / hashlib.sha256(key.encode()).hexdigest()[:16]

    def facts(self, params: LearnerParams, history: list[float], n_kept: int) -> dict[str, Any]:
        train, start = self.train, self.options.init_model
        keys = [query_keys(part) for part in self.parts]
        keys += [query_keys(replace(part, queries=None)) for part in self.parts if part.queries is not None]
        is_missing = np.isnan(self.to_sample[sampled_rows(len(self.to_sample))])
        return {
            "method": params.method,
            "params": params.model_dump(mode="json", exclude_none=True),
            "gain": self.gain.description,
            "metrics": {"validation": {str(params.stopping_metric): history[n_kept - 1]}} if history else {},
            "data": {"fingerprint": self.identity, "n_queries": train.n_queries, "n_rows": train.n_rows},
            **{name: train.provenance[name] for name in _FACTS_FROM_DATA if name in train.provenance},
            "categorical": list(train.categorical),
            "missing_shares": is_missing.mean(axis=0).round(4).tolist(),
            "history": history,
            "kept": {params.unit: n_kept},
            "seen_queries": pack_keys(
                np.concatenate([*keys, keys_seen_in_training(start.facts if start else {})])
            ),
        }


def forget_checkpoints(*paths: Path | None) -> None:
    for path in filter(None, paths):
        shutil.rmtree(path, ignore_errors=True)
        if path.parent.is_dir() and not any(path.parent.iterdir()):
            path.parent.rmdir()


def nothing_to_learn(name: str = RELEVANCE) -> RerankError:
    return RerankError(
        f"No training query has two documents with different {_labels(name)}, so there is no order to learn. "
        "Judge both good and bad results for each query, and check the query ids."
    )


def nothing_to_validate(name: str = RELEVANCE) -> RerankError:
    return RerankError(
        f"No validation query has two documents with different {_labels(name)}. Validate on other queries."
    )


def _labels(name: str) -> str:
    return "labels" if name == RELEVANCE else f'labels for "{name}"'


def _check_codes(features: np.ndarray, columns: dict[str, int]) -> None:
    """Negative codes count as missing, as they do in pandas."""
    for name, at in columns.items():
        codes = features[:, at]
        if len(bad := codes[(codes >= N_CODES) | ((codes > 0) & (codes != np.floor(codes)))]):
            raise RerankError(
                f'The category "{name}" is {bad[0]:g} in some row; expected a whole number below '
                f"{N_CODES:,}. Number its categories from 0, or pass a data frame."
            )
