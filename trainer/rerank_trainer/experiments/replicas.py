"""What a report says of the servers that wrote its log."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import polars as pl

from rerank_server.experiments.assignment import Phase, differences, fingerprint
from rerank_server.experiments.store import EventStore


def with_phases(searches: pl.DataFrame, phases: Sequence[Phase]) -> pl.DataFrame:
    """Give each search that has only its `design` the phase of that design, if there is one."""
    if searches["design"].null_count() == searches.height:
        return searches
    number, seen = pl.col("phase"), set()
    for phase in phases:
        # A design that came back has several phases, and the search belongs to the one of its time.
        is_begun = pl.col("time_ms") >= (phase.started_ms if phase.design in seen else 0)
        number = pl.when(pl.col("design") == phase.design, is_begun).then(phase.number).otherwise(number)
        seen.add(phase.design)
    return searches.with_columns(phase=number)


def other_configs(searches: pl.DataFrame, chosen: Phase, phases: Sequence[Phase]) -> list[dict[str, Any]]:
    """Count the searches that were served under other phases while `chosen` ran. Phase 0 stands for none."""
    searches = searches.select("phase", "time_ms", "left_out").filter(~pl.col("left_out"))
    own = searches.filter(pl.col("phase") == chosen.number)["time_ms"]
    is_during = pl.col("time_ms") > (own.min() if own.len() else chosen.started_ms)
    if chosen is not phases[-1]:
        is_during &= pl.col("time_ms") < (own.max() if own.len() else chosen.started_ms)
    others = searches.filter(pl.col("phase") != chosen.number, is_during | (pl.col("phase") == 0))
    by_number = {phase.number: phase for phase in phases}
    return [
        {
            "phase": number,
            "n_searches": n_searches,
            "differs_in": by_number.get(number, chosen).changes_from(chosen),
        }
        for number, n_searches in sorted(others["phase"].value_counts().rows())
    ]


def describe_replicas(store: EventStore) -> list[dict[str, Any]]:
    """Each running replica is compared with the config that most of them have."""
    replicas = store.replicas()
    votes = Counter(fingerprint(each.settings) for each in replicas)
    usual = max((each.settings for each in replicas), key=lambda each: votes[fingerprint(each)], default={})
    return [
        {
            "name": each.name,
            "differs_in": differences(each.settings, usual),
            "behind_s": max(store.now_ms() - each.sent_until_ms, 0) / 1000 * bool(each.n_waiting),
        }
        for each in replicas
    ]
