"""How an experiment's results are spelt, in the terminal and on the page alike."""

from collections.abc import Mapping
from typing import Any

from rerank_trainer.experiments.metrics import TITLES as TITLES

LATE_SECONDS = 10
INTERVALS = (
    "Intervals are 95% for all arms together, by user, and stay valid however often you look. "
    "A bandit's result includes the cost of its learning."
)
OFF_POLICY = (
    "The reward if all of this arm's searches had used one choice. Each interval is 95% for one look. "
    "Weights between choices are estimated as a mixture of their neighbours."
)
_EVENTS = {
    "used": "used",
    "duplicate": "duplicate",
    "late": "late",
    "orphan": "of no known search",
    "not_shown": "on a result not shown",
    "other_action": "of other actions",
}


def scope(report: Mapping[str, Any]) -> str:
    n_users, days = sum(arm["n_users"] for arm in report["arms"].values()), report["days"]
    span = (
        f"{days:.1f} days"
        if days >= 1
        else f"{days * 24:.1f} hours"
        if days * 24 >= 1
        else f"{days * 1440:.1f} minutes"
    )
    users = "simulated users" if report.get("simulated") else "users"
    phase = f"Phase {report['phase']} of {len(report['phases'])}"
    changed = ", ".join(report["phases"][report["phase"] - 1]["changed"])
    cause = f" It began with a change to {changed}." * bool(changed)
    return f"{phase}: {report['n_searches']:,} searches by {n_users:,} {users} in {span}.{cause}"


def unlearned(bandit: Mapping[str, Any]) -> str:
    text = f"Searches past their user's votes: {bandit['n_capped']:,}."
    if n_anonymous := bandit["n_anonymous"]:
        text += (
            f" Not learned from, for want of a user id: {n_anonymous:,}."
            " Send a session's id as user_id, or set trust_anonymous."
        )
    if n_late := bandit["n_late"]:
        text += (
            f" Searches with an event that came after the reward window: {n_late:,}."
            " The bandit may have missed those, so send events sooner or raise reward_window."
        )
    return text


def accounts(report: Mapping[str, Any]) -> str:
    counts = [f"{report['events'][key]:,} {name}" for key, name in _EVENTS.items() if report["events"][key]]
    shortened = (
        f" The deadline cut the model short in {arm['n_shortened']:,} searches of {name}."
        for name, arm in report["arms"].items()
        if arm["n_shortened"]
    )
    return (
        f"Events: {', '.join(counts) or 'none'}. Searches left out: {report['n_left_out']:,}; "
        f"not logged: {report['n_lost']:,}. Check of the split: p = {report['split']['p_value']:.3f}."
    ) + "".join(shortened)


def replicas(report: Mapping[str, Any]) -> list[str]:
    """Return a sentence on the running replicas, if there are any, and one on each thing that is amiss."""
    running = report["replicas"]
    remarks = [f"Replicas running: {len(running)}."] * bool(running)
    for each in running:
        if keys := ", ".join(each["differs_in"]):
            remarks.append(
                f"Replicas have different configs: {each['name']} differs from the others in {keys}."
            )
        if each["behind_s"] > LATE_SECONDS:
            remarks.append(f"{each['name']} has not sent its last {each['behind_s']:,.0f} s of records yet.")
    for each in report["other_configs"]:
        keys = ", ".join(each["differs_in"])
        source = (
            "a replica that had not reached the store, with a key or a config of no phase"
            if not each["phase"]
            else f"phase {each['phase']}" + f", on replicas with a different config ({keys})" * bool(keys)
        )
        remarks.append(f"Not counted: {each['n_searches']:,} searches of the same time from {source}.")
    return remarks


def number(metric: str, value: float | None, sign: str = "") -> str:
    if value is None:
        return "-"
    is_share = metric in ("ctr@1", "ctr@5", "conversion", "retention", "fallback_rate")
    if not is_share:
        return f"{value:{sign}.4f}"
    return f"{100 * value:+.2f} pt" if sign else f"{value:.2%}"


def span(metric: str, interval: Mapping[str, Any] | None, sign: str = "+") -> str:
    if not interval or interval["low"] is None:
        return "-"
    return f"{number(metric, interval['low'], sign)} to {number(metric, interval['high'], sign)}"


def latency(arm: Mapping[str, Any]) -> str:
    return " / ".join("-" if value is None else f"{value:.2f}" for value in arm["latency_ms"].values())


def context(cell: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value or '(none)'}" for key, value in cell["context"].items()) or "all searches"
