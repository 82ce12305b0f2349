"""What a bandit has learned, and what its log says of other weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from rerank_server.config import Config
from rerank_server.core.weights import spell_weights
from rerank_server.experiments.learner import Learner
from rerank_server.experiments.snapshot import with_floor
from rerank_server.experiments.store import EventStore
from rerank_trainer.experiments.off_policy import LoggedChoices, as_mixture
from rerank_trainer.experiments.searches import bandit_searches, bandits_of

MOST_CONTEXTS = 1000


def describe_bandit(
    config: Config,
    store: EventStore,
    arm: str,
    searches: pl.DataFrame,
    untried: Sequence[Mapping[str, float]],
) -> dict[str, Any]:
    bandit = bandits_of(config)[arm]
    choices = bandit.choices_over(config.objectives.names)
    names, weights = list(choices), list(choices.values())
    learned = Learner(config.require("experiment").name, arm, bandit, weights, config.log).latest(store)
    policies = [*zip(names, weights, np.eye(len(names)), strict=True)]
    for each in untried:
        if (mixture := as_mixture(each, weights)) is not None:  # or it is another bandit's to estimate
            policies.append((spell_weights(each), dict(each), mixture))
    log = _logged(bandit_searches(searches, bandit, [spell_weights(each) for each in weights]), len(names))
    return {
        "choices": choices,
        "n_searches": learned.n_searches,
        "n_capped": learned.n_capped,
        "n_anonymous": learned.n_anonymous,
        "n_late": int((searches["waited_ms"] > bandit.reward_window).sum()),
        "n_changes": learned.n_changes,
        "contexts": [
            {
                "context": dict(zip(bandit.context, cell.values, strict=True)),
                "best": names[int(np.argmax(cell.chances))],
                **{
                    key: dict(zip(names, values, strict=True))
                    for key, values in (
                        ("probability", with_floor(cell.chances, bandit.floor)),
                        ("reward", cell.reward),
                        ("reward_error", cell.reward_error),
                        ("n_searches", cell.n_searches),
                    )
                },
            }
            for cell in learned.cells
        ],
        "off_policy": [
            {
                "name": name,
                "weights": each,
                "between": {names[at]: float(mixture[at]) for at in np.flatnonzero(mixture)},
                "snips": value.snips._asdict(),
                "doubly_robust": value.doubly_robust._asdict(),
                "n_effective": value.n_effective,
            }
            for name, each, mixture in policies
            if log and (value := log.value_of(mixture))
        ],
    }


def _logged(searches: pl.DataFrame, n_choices: int) -> LoggedChoices | None:
    if searches.is_empty():
        return None
    # Values that are nearly all distinct would make a huge table of rewards, so the rare ones count as one.
    contexts = searches["context"].to_numpy()
    by_size = np.argsort(np.argsort(-np.bincount(contexts), kind="stable"))
    return LoggedChoices(
        by_size[contexts].clip(max=MOST_CONTEXTS),
        searches["choice"].to_numpy(),
        searches["probability"].to_numpy(),
        searches["reward"].to_numpy(),
        searches["user"].rle_id().to_numpy().astype(np.int64),
        n_choices,
    )
