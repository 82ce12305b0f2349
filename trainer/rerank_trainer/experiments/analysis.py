"""An experiment's report, as the JSON that the terminal and the page both show."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import polars as pl

from rerank_server.config import Config
from rerank_server.core.errors import RerankError
from rerank_server.core.settings import DAY_MS
from rerank_server.core.weights import spell_weights
from rerank_server.experiments.assignment import Phase, read_split
from rerank_server.experiments.settings import ExperimentConfig
from rerank_server.experiments.store import FOREVER_MS, EventStore, Loss
from rerank_trainer.experiments.bandit_report import describe_bandit
from rerank_trainer.experiments.metrics import PREFERENCE, TITLES, ArmSearches
from rerank_trainer.experiments.off_policy import as_mixture
from rerank_trainer.experiments.replicas import describe_replicas, other_configs, with_phases
from rerank_trainer.experiments.searches import bandits_of, opened_log, read_searches
from rerank_trainer.experiments.statistics import ALPHA, Interval, always_valid, ratio_by_user, split_p_value
from rerank_trainer.experiments.verdict import reach_verdict

N_LOOKS = 20
_MORE_FIELDS = {
    "ild": pl.Float32,
    "shortened": pl.Boolean,
    "latency_us": pl.UInt32,
    **dict.fromkeys(("model", "model_version", "design"), pl.String),
}


def analyse(
    config: Config, *, phase: int | None = None, untried: Sequence[Mapping[str, float]] = ()
) -> dict[str, Any]:
    """Report on one phase, by default the latest. `untried` are weights to estimate from a bandit's log."""
    experiment: ExperimentConfig = config.require("experiment")
    if untried and not bandits_of(config):
        raise RerankError("--weights needs a bandit arm, whose logged probabilities the estimate rests on.")
    grids = [[*each.choices_over(config.objectives.names).values()] for each in bandits_of(config).values()]
    for weights in untried:
        if all(as_mixture(weights, grid) is None for grid in grids):
            raise RerankError(
                f"--weights {spell_weights(weights)}: these do not lie between the bandit's choices, so the "
                "log cannot speak for them. Add them to the bandit's `choices`."
            )
    with opened_log(config) as store:
        if not (split := read_split(store, experiment.name)):
            raise RerankError(
                f'The log has nothing of "{experiment.name}" yet. Run `rerank serve` with {config.path}.'
            )
        if phase is not None and not 1 <= phase <= len(split.phases):
            raise RerankError(f"--phase is {phase}; expected 1 to {len(split.phases)}.")
        chosen = split.phases[-1 if phase is None else phase - 1]
        searches, events = read_searches(config, store, chosen.started_ms - 1, **_MORE_FIELDS)
        of_any_phase = with_phases(searches.filter(pl.col("experiment") == experiment.name), split.phases)
        searches = of_any_phase.filter(pl.col("phase") == chosen.number)
        counted = searches.filter(~pl.col("left_out"))
        arms = {
            name: ArmSearches(counted.filter(pl.col("arm") == name)) for name in _in_order(experiment, chosen)
        }
        end_ms = int(counted["time_ms"].to_numpy().max(initial=chosen.started_ms))
        report = {
            "experiment": experiment.name,
            "phase": chosen.number,
            "phases": list(map(_described, split.phases, [None, *split.phases[:-1]])),
            "days": (end_ms - chosen.started_ms) / DAY_MS,
            "n_searches": counted.height,
            "n_left_out": searches.height - counted.height,
            "n_lost": _n_lost(
                store, chosen.started_ms, [each.started_ms for each in split.phases[chosen.number :]]
            ),
            "events": events,
            "other_configs": other_configs(of_any_phase, chosen, split.phases),
            "replicas": describe_replicas(store),
            "split": {
                "p_value": split_p_value(
                    [arm.n_users for arm in arms.values()], [chosen.shares[name] for name in arms]
                )
            },
            **_compare(experiment, chosen, arms, end_ms),
            "bandits": {
                name: describe_bandit(config, store, name, arms[name].table, untried)
                for name in bandits_of(config)
                if name in arms
            },
        }
    return report | {"verdict": reach_verdict(report)}


def _described(phase: Phase, before: Phase | None) -> dict[str, Any]:
    """`changed` names what started it."""
    return {
        "number": phase.number,
        "started_ms": phase.started_ms,
        "shares": phase.shares,
        "changed": phase.changes_from(before or phase),
    }


def _in_order(experiment: ExperimentConfig, phase: Phase) -> list[str]:
    """An earlier phase may have arms that the config no longer has."""
    return [name for name in dict.fromkeys([*experiment.arms, *phase.shares]) if name in phase.shares]


def _compare(
    experiment: ExperimentConfig, phase: Phase, arms: Mapping[str, ArmSearches], end_ms: int
) -> dict[str, Any]:
    duels = {name: arm.interleave for name, arm in experiment.arms.items() if arm.interleave and name in arms}
    served = [name for name in arms if phase.shares[name] and name not in duels]
    baseline = next(name for name in (experiment.baseline, *served, *arms) if name and name in arms)
    rivals = [name for name in served if name != baseline]
    alpha = ALPHA / max(len(rivals) + len(duels), 1)
    ratios = {
        name: {each: ratio_by_user(*arm.sums(each, end_ms)) for each in TITLES} for name, arm in arms.items()
    }
    described = {
        name: {
            "share": phase.shares[name],
            "n_users": arm.n_users,
            "metrics": {metric: ratio.value for metric, ratio in ratios[name].items() if ratio},
            "change": {
                metric: always_valid(ratio, base, alpha=alpha)._asdict()
                for metric, ratio in ratios[name].items()
                if name in rivals and ratio and (base := ratios[baseline][metric])
            },
            **_operations(arm.table),
        }
        for name, arm in arms.items()
    }

    trend: dict[str, list[dict[str, Any]]] = {name: [] for name in rivals}
    for time_ms in np.linspace(phase.started_ms, end_ms, N_LOOKS + 1)[1:].round().astype(int).tolist():
        base = ratio_by_user(*arms[baseline].sums(experiment.metric, time_ms))
        for name in rivals:
            if base and (ratio := ratio_by_user(*arms[name].sums(experiment.metric, time_ms))):
                day = (time_ms - phase.started_ms) / DAY_MS
                trend[name].append({"day": day, **always_valid(ratio, base, alpha=alpha)._asdict()})

    interleaving = {}
    for name, teams in duels.items():
        ratio = ratio_by_user(*arms[name].sums(PREFERENCE, end_ms))
        preference, credit = (
            always_valid(ratio, alpha=alpha) if ratio else Interval(0),
            arms[name].table["credit"],
        )
        interleaving[name] = {
            "arms": list(teams),
            "wins": [int((credit > 0).sum()), int((credit < 0).sum())],
            "preference": preference._asdict(),
            "preferred": {1: teams[0], 0: None, -1: teams[1]}[preference.sign],
        }
    return {
        "metric": experiment.metric,
        "baseline": baseline,
        "confidence": 1 - ALPHA,
        "arms": described,
        "trend": trend,
        "interleaving": interleaving,
    }


def _operations(searches: pl.DataFrame) -> dict[str, Any]:
    latency_ms = searches["latency_us"].fill_null(0) / 1000
    models = searches.select("model", "model_version").drop_nulls("model").unique()
    return {
        "n_searches": searches.height,
        "n_shortened": int(searches["shortened"].sum()),
        "latency_ms": {f"p{level}": latency_ms.quantile(level / 100) for level in (50, 95, 99)},
        "fallbacks": dict(searches["fallback"].drop_nulls().value_counts(sort=True).rows()),
        "models": sorted(f"{model} {version or ''}".strip() for model, version in models.rows()),
    }


def _n_lost(store: EventStore, started_ms: int, later_starts: Sequence[int]) -> int:
    batches = store.read("losses", started_ms - 1, next(iter(later_starts), FOREVER_MS))
    return sum(
        loss.n_searches for _, lines in batches for loss in msgspec.json.Decoder(Loss).decode_lines(lines)
    )
