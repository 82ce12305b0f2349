"""Searches for a learner's settings with Optuna, on validation queries only."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import optuna
from pydantic import BaseModel, ValidationError

from rerank_server.core.errors import RerankError
from rerank_server.core.files import replacing
from rerank_trainer.datasets.dataset import RankingDataset, fingerprint
from rerank_trainer.datasets.splits import query_keys
from rerank_trainer.fitting import RunOptions
from rerank_trainer.holdout import folds, hold_out_queries
from rerank_trainer.learners import train_model
from rerank_trainer.settings import LearnerParams

# With fewer validation queries than this, a search would mostly fit their noise.
FEWEST_TO_VALIDATE, VALIDATION_SHARE, N_FOLDS = 500, 0.2, 5

Fold = tuple[RankingDataset, RankingDataset]


class Trial(BaseModel):
    """`value` is the validation metric, or None if no model could be trained with these settings."""

    settings: dict[str, int | float]
    value: float | None


class Journal(BaseModel):
    """The finished trials of one search. The first has the default settings.

    Attributes:
        logged_at_ms: The moment that ages count from, so that features logged again come out the same.
    """

    fingerprint: str = ""
    logged_at_ms: int | None = None
    trials: list[Trial] = []

    @classmethod
    def read(cls, path: Path) -> "Journal":
        try:
            return cls.model_validate_json(path.read_bytes()) if path.exists() else cls()
        except (OSError, ValidationError) as error:
            raise RerankError(
                f"{path} is not a readable list of trials. Delete it to start afresh."
            ) from error

    @property
    def best(self) -> Trial:
        return max(self.trials, key=lambda trial: trial.value or 0)


def validation_folds(
    train: RankingDataset, valid: RankingDataset | None, n_folds: int | None, seed: int
) -> list[Fold]:
    """Use the given validation queries, or else a fifth of the queries, or folds if that would be few."""
    if valid is not None and n_folds is None:
        return [(train, valid)]
    if n_folds is None and train.n_queries * VALIDATION_SHARE >= FEWEST_TO_VALIDATE:
        held, keys = hold_out_queries(train, VALIDATION_SHARE, seed + 1), query_keys(train)
        masks = [(~held, held & ~np.isin(keys, keys[~held]))]
    else:
        masks = list(folds(train, N_FOLDS if n_folds is None else n_folds, seed))
    parts = [(train.take(first), train.take(second)) for first, second in masks]
    if not (parts := [fold for fold in parts if all(part.varies(part.labels).any() for part in fold)]):
        raise RerankError("Too few distinct queries have labels that differ to validate on. Add judgments.")
    return parts


def search(
    train: RankingDataset,
    parts: Sequence[Fold],
    fixed: LearnerParams,
    n_trials: int,
    path: Path,
    n_jobs: int | None = None,
) -> Iterator[Journal]:
    """Try the settings that `fixed` leaves open, and yield after each trial, until `path` holds `n_trials`.

    The first trial has the defaults for all of `train`. Each later one follows from the seed and the trials
    before it, so a resumed search ends as an unbroken one.
    """
    defaults = fixed.resolved(train.n_rows, train.n_queries).model_dump()
    space = {
        name: sorted({*steps, defaults[name]})
        for name, steps in fixed.steps.items()
        if getattr(fixed, name) is None
    }
    if not space:
        raise RerankError(
            f"Every setting is fixed. Leave out one of {', '.join(fixed.steps)}, or use `rerank train`."
        )
    journal, identity = (
        Journal.read(path),
        fingerprint([part for fold in parts for part in fold], defaults, space),
    )
    if journal.trials and journal.fingerprint != identity:
        raise RerankError(
            f"{path} holds trials on other data, another split or other fixed settings. "
            "Delete it to start afresh, or choose another --out."
        )
    journal.fingerprint, journal.logged_at_ms = identity, train.provenance.get("logged_at_ms")
    while len(journal.trials) < n_trials:
        if journal.trials:
            settings = _propose(space, journal.trials, fixed.random_state)
        else:
            settings = {name: defaults[name] for name in space}
        trial = next((trial for trial in journal.trials if trial.settings == settings), None)
        try:
            trial = trial or Trial(
                settings=settings, value=_validate(parts, with_settings(fixed, settings), n_jobs)
            )
        except RerankError:
            if not journal.trials:  # the defaults fail too, so the fault is in the data
                raise
            trial = Trial(settings=settings, value=None)
        journal.trials.append(trial)
        with replacing(path) as draft:
            draft.write_text(journal.model_dump_json(indent=1), encoding="utf-8")
        yield journal


def with_settings(fixed: LearnerParams, settings: dict[str, int | float]) -> LearnerParams:
    return fixed.checked(**dict(fixed) | settings)


def _propose(space: dict[str, list[float]], trials: Sequence[Trial], seed: int) -> dict[str, int | float]:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    positions: dict[str, optuna.distributions.BaseDistribution] = {
        name: optuna.distributions.IntDistribution(0, len(steps) - 1) for name, steps in space.items()
    }
    sampler = optuna.samplers.TPESampler(seed=(seed * 100_003 + len(trials)) % 2**32)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for trial in trials:
        chosen = {name: space[name].index(value) for name, value in trial.settings.items()}
        study.add_trial(
            optuna.trial.create_trial(params=chosen, distributions=positions, value=trial.value or 0)
        )
    proposed = study.ask(positions).params
    return {name: steps[proposed[name]] for name, steps in space.items()}


def _validate(parts: Sequence[Fold], params: LearnerParams, n_jobs: int | None) -> float:
    """Stop once, on the folds' mean curve. Stopping each fold on its own would reward noisy settings."""
    options = RunOptions(n_jobs=n_jobs)
    curves = [train_model(train, valid, params, options).facts["history"] for train, valid in parts]
    length = max(map(len, curves))
    mean = np.mean([np.pad(curve, (0, length - len(curve)), "edge") for curve in curves], axis=0).tolist()
    return mean[params.best_round(mean) - 1]
