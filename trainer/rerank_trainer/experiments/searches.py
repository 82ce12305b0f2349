"""Reads a config's event log as searches with their rewards."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import polars as pl

from rerank_server.config import Config
from rerank_server.core.errors import RerankError
from rerank_server.experiments.attribution import (
    CONTEXT_PREFIX,
    Attributed,
    attribute,
    read_events,
    read_pages,
)
from rerank_server.experiments.replicas.store import OpenSearchStore
from rerank_server.experiments.settings import BanditConfig
from rerank_server.experiments.store import EventStore


@contextmanager
def opened_log(config: Config) -> Iterator[EventStore]:
    def missing(where: str) -> RerankError:
        return RerankError(f"{config.path}, events.store: there is no log {where} yet. Run `rerank serve`.")

    if isinstance(config.log.store, Path) and not (path := config.resolve(config.log.store)).exists():
        raise missing(f"at {path}")
    with closing(config.open_store()) as store:
        if isinstance(store, OpenSearchStore) and not store.exists():
            raise missing(store.title)
        yield store


def bandits_of(config: Config) -> dict[str, BanditConfig]:
    return {name: arm.bandit for name, arm in config.require("experiment").arms.items() if arm.bandit}


def read_searches(config: Config, store: EventStore, after_ms: int = -1, **more: Any) -> Attributed:
    """`more` are further fields of the impressions, by type."""
    keys = list(dict.fromkeys(key for bandit in bandits_of(config).values() for key in bandit.context))
    pages = read_pages(store.read("impressions", after_ms), keys, {"probability": pl.Float64, **more})
    events = read_events(store.read("events", after_ms), config.log)
    return attribute(
        pages.with_columns(pl.col("probability").fill_null(1)), events, config.log, config.log.max_delay
    )


def bandit_searches(searches: pl.DataFrame, bandit: BanditConfig, spellings: list[str]) -> pl.DataFrame:
    """Return those that showed one of the choices, with its position as `choice`, and a `context` from 0."""
    choice = pl.col("weights").cast(pl.String).replace_strict(spellings, range(len(spellings)), default=None)
    values = [pl.col(CONTEXT_PREFIX + key).to_physical() for key in bandit.context]
    context = pl.struct(values).hash().rank("dense") - 1 if values else pl.lit(0, pl.UInt32)
    served = searches.filter(pl.col("fallback").is_null()).with_columns(choice=choice).drop_nulls("choice")
    return served.with_columns(context=context)
