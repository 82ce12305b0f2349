"""Searches for a learner's settings with Optuna, on validation queries only."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import optuna
from pydantic import BaseModel, ValidationError

from rerank_server.core.errors import RerankError
from rerank_server.core.files import replacing
from rerank_trainer.datasets.dataset import RankingDataset, fingerprint
from rerank_trainer.datasets.splits import query_keys
from rerank_trainer.datasets.stored import Starmap
from rerank_trainer.fitting import RunOptions
from rerank_trainer.holdout import folds, hold_out_queries
from rerank_trainer.learners import train_model
from rerank_trainer.settings import LearnerParams

if TYPE_CHECKING:
    from rerank_trainer.distributed.workers import Workers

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

    format_version: Literal[1] = 1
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
    workers: "Workers | None" = None,
) -> Iterator[Journal]:
    """Try the settings that `fixed` leaves open, and yield after each trial, until `path` holds `n_trials`.

    The first trial has the defaults for all of `train`. Each later one follows from the seed and the trials
    before it, so a resumed search ends as an unbroken one. Workers take a fold each. Where there are more
    of them than folds, trials go in waves, and follow from the waves before.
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
    starmap: Starmap = itertools.starmap
    width, data = 1, list[Any](parts)
    if workers:
        width, data = -(-workers.n_workers // len(parts)), list(map(workers.share, parts))
        starmap, n_jobs = workers.starmap, workers.n_threads
    while (n_done := len(journal.trials)) < n_trials:
        known = journal.trials[: n_done - n_done % width]
        wave = [
            _propose(space, known, number, fixed.random_state)
            if number
            else {name: defaults[name] for name in space}
            for number in range(n_done, min(len(known) + width, n_trials))
        ]
        tried = [trial.settings for trial in journal.trials]
        new = [settings for at, settings in enumerate(wave) if settings not in tried + wave[:at]]
        curves = starmap(_validate, ((fold, fixed, settings, n_jobs) for settings in new for fold in data))
        for settings in wave:
            if (trial := next((each for each in journal.trials if each.settings == settings), None)) is None:
                found = list(itertools.islice(curves, len(parts)))
                errors = [each for each in found if isinstance(each, RerankError)]
                if errors and not journal.trials:  # the defaults fail too, so the fault is in the data
                    raise errors[0]
                value = None if errors else _best_of_mean(found, with_settings(fixed, settings))
                trial = Trial(settings=settings, value=value)
            journal.trials.append(trial)
            with replacing(path) as draft:
                draft.write_text(journal.model_dump_json(indent=1), encoding="utf-8")
            yield journal


def with_settings(fixed: LearnerParams, settings: dict[str, int | float]) -> LearnerParams:
    return fixed.checked(**dict(fixed) | settings)


def _propose(
    space: dict[str, list[float]], trials: Sequence[Trial], number: int, seed: int
) -> dict[str, int | float]:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    positions: dict[str, optuna.distributions.BaseDistribution] = {
        name: optuna.distributions.IntDistribution(0, len(steps) - 1) for name, steps in space.items()
    }
    sampler = optuna.samplers.TPESampler(seed=(seed * 100_003 + number) % 2**32)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for trial in trials:
        chosen = {name: space[name].index(value) for name, value in trial.settings.items()}
        study.add_trial(
            optuna.trial.create_trial(params=chosen, distributions=positions, value=trial.value or 0)
        )
    proposed = study.ask(positions).params
    return {name: steps[proposed[name]] for name, steps in space.items()}


def _validate(
    fold: Fold, fixed: LearnerParams, settings: dict[str, int | float], n_jobs: int | None
) -> list[float] | RerankError:
    """Return the validation metric after each round, or why these settings give no model."""
    try:
        return train_model(*fold, with_settings(fixed, settings), RunOptions(n_jobs=n_jobs)).facts["history"]
    except RerankError as error:
        return error


def _best_of_mean(curves: Sequence[list[float]], params: LearnerParams) -> float:
    """Stop once, on the folds' mean curve. Stopping each fold on its own would reward noisy settings."""
    length = max(map(len, curves))
    mean = np.mean([np.pad(curve, (0, length - len(curve)), "edge") for curve in curves], axis=0).tolist()
    return mean[params.best_round(mean) - 1]
