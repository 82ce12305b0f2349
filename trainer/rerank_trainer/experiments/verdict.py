"""The plain answer to an experiment."""

from collections.abc import Mapping
from typing import Any

from rerank_trainer.experiments.metrics import TITLES
from rerank_trainer.experiments.statistics import LEAST_USERS, SKEW_P, Interval

MOST_LOST = 0.01
# A roll-out mixes two configs for a moment. Past this share, too many users have seen both.
MOST_MIXED = 0.1


def reach_verdict(report: Mapping[str, Any]) -> dict[str, Any]:
    """Return its `status` (winner, undecided or blocked), the arms that stand out, and the `text`."""
    verdict: dict[str, Any] = {"status": "undecided", "winner": None, "better": [], "worse": []}
    if obstacle := _obstacle(report):
        return verdict | {"status": "blocked", "text": f"No verdict: {obstacle}"}
    baseline, metric, arms = report["baseline"], report["metric"], report["arms"]
    changes = {
        name: Interval(**arm["change"][metric]) for name, arm in arms.items() if metric in arm["change"]
    }
    best_first = sorted(changes, key=lambda name: -changes[name].value)
    better, worse = ([name for name in best_first if changes[name].sign == sign] for sign in (1, -1))
    level, title = arms[baseline]["metrics"].get(metric), TITLES[metric]
    sentences = [_compared(name, changes[name], baseline, level, title) for name in best_first]
    rivals = [
        name for name, arm in arms.items() if arm["share"] and name not in (baseline, *report["interleaving"])
    ]
    winner = better[0] if better else baseline if worse and len(worse) == len(rivals) else None
    for duel in report["interleaving"].values():
        first, second = duel["arms"]
        if duel["preferred"]:
            other = second if duel["preferred"] == first else first
            sentences.append(f"In interleaved lists, users prefer {duel['preferred']} to {other}.")
        else:
            sentences.append(
                f"In interleaved lists, users show no clear preference between {first} and {second}."
            )
    if not changes and len(duels := list(report["interleaving"].values())) == 1:
        winner = duels[0]["preferred"]
    if len(better) > 1:
        sentences.append(f"Of these, {winner} has the highest estimate.")
    opening = ("No winner yet." if sentences else "No winner yet: there is nothing to compare.") * (
        not winner
    )
    text = " ".join([opening, *sentences]).strip()
    return {
        "status": "winner" if winner else "undecided",
        "winner": winner,
        "better": better,
        "worse": worse,
        "text": text,
    }


def _obstacle(report: Mapping[str, Any]) -> str | None:
    others = [each for each in report["other_configs"] if each["phase"] and each["differs_in"]]
    if (n_mixed := sum(each["n_searches"] for each in others)) > MOST_MIXED * report["n_searches"]:
        keys = ", ".join(dict.fromkeys(key for each in others for key in each["differs_in"]))
        return (
            f"servers with different configs ({keys}) answered {n_mixed:,} searches during this phase, so "
            "users saw a mix. Give every replica the same files, and let the phase run on."
        )
    if report["split"]["p_value"] < SKEW_P:
        n_users = sum(arm["n_users"] for arm in report["arms"].values())
        split = ", ".join(
            f"{name} has {arm['n_users'] / n_users:.1%} for a share of {arm['share']:.1%}"
            for name, arm in report["arms"].items()
        )
        advice = "Find what drops or adds users, and start a new experiment."
        return f"the split of users is skewed ({split}). {advice}"
    if (n_lost := report["n_lost"]) > MOST_LOST * report["n_searches"]:
        return f"{n_lost:,} searches could not be logged, which may favour an arm. Start a new experiment."
    return None


def _compared(name: str, change: Interval, baseline: str, level: float, title: str) -> str:
    if change.low is None or change.high is None:
        return f"{name} and {baseline} need at least {LEAST_USERS} users each."
    value, low, high = (
        f"{each / level:+.1%}" if level else f"{each:+.4f}"
        for each in (change.value, change.low, change.high)
    )
    relation = {1: "beats", 0: "is not clearly different from", -1: "loses to"}[change.sign]
    return f"{name} {relation} {baseline}: {title} {value} ({low} to {high})."
