"""Keeps a worker in step with its experiment's phases, whether or not the store answers."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from threading import Lock
from typing import NamedTuple

from rerank_server.experiments.assignment import (
    Phase,
    Split,
    enter_phase,
    plan_phase,
    read_split,
    split_name,
    stable_hash,
)
from rerank_server.experiments.settings import ExperimentConfig
from rerank_server.experiments.store import EventStore, Impression, StoreError, UnreachableError

_log = logging.getLogger(__name__)


class Standing(NamedTuple):
    """Without an experiment there is no `split`. Its last phase may not be stored yet."""

    secret: bytes
    split: Split | None = None
    is_stored: bool = True


class Enrolment:
    """A later phase is stored with its first search. So a server that never answers, as when a reload is
    called off or its port is taken, does not cut the running phase short.

    Args:
        design: As `describe_design` gives it.
    """

    def __init__(self, store: EventStore, config: ExperimentConfig | None, design: Mapping[str, str]) -> None:
        self._store, self._config, self._design, self._lock = store, config, design, Lock()
        self._has_served, self._is_confirmed, self._warned_of = False, True, 0
        self._under_old_key: tuple[int, str] = -1, ""
        try:
            secret, self._started_ms = store.secret(), store.now_ms()
            self.standing = self._look_up(secret)
        except UnreachableError as error:
            _log.error("%s Starting with what this replica last knew.", error)
            self._started_ms, self._is_confirmed = store.now_ms(), False
            known = store.known_snapshot(split_name(config.name)).decoded(Split) if config else None
            self.standing = self._standing(store.known_secret(), known)

    def _plan(self, secret: bytes, stored: Split | None) -> Split:
        assert self._config
        shares = {name: arm.share for name, arm in self._config.arms.items()}
        # Under another key, a returning user would count as a second one.
        parts = {**self._design, "the log's key": f"{stable_hash('', secret):x}"}
        # A first phase takes in what was served before the store could be told of it.
        started_ms = self._started_ms if stored else min(self._started_ms, self._store.sent_until_ms() + 1)
        return plan_phase(stored, self._config.name, shares, parts, started_ms)

    def _standing(self, secret: bytes, stored: Split | None) -> Standing:
        if not self._config:
            return Standing(secret)
        return Standing(secret, split := self._plan(secret, stored), split is stored)

    def _look_up(self, secret: bytes) -> Standing:
        if not self._config:
            return Standing(secret)
        return self._standing(secret, read_split(self._store, self._config.name) or self._enter(secret))

    def _enter(self, secret: bytes) -> Split:
        assert self._config
        return enter_phase(self._store, self._config.name, partial(self._plan, secret))

    def stamp(self, batch: list[Impression]) -> None:
        """Give each its phase's number, or its design if the store cannot be asked for one."""
        if not self.standing.is_stored and not all(each.left_out for each in batch):
            self._has_served = True
            with suppress(StoreError):
                self._store_phase()
        _, split, is_stored = self.standing
        if not split:
            return
        phase, (rekeyed_ms, old_design) = split.phases[-1], self._under_old_key
        mark = (phase.number, "") if is_stored else (0, phase.design)
        for impression in batch:
            is_old = impression.time_ms <= rekeyed_ms and not impression.fallback
            impression.phase, impression.design = (0, old_design) if is_old else mark

    def _store_phase(self) -> None:
        with self._lock:
            secret, _, is_stored = self.standing
            if self._is_confirmed and self._has_served and not is_stored:
                self.standing = Standing(secret, self._enter(secret))

    def keep_up(self) -> None:
        """Learn what a start during an outage could not, and follow the phases that other replicas enter."""
        if not self._is_confirmed:
            old, self.standing = self.standing, self._look_up(self._store.secret())
            if old.split and old.secret != self.standing.secret:
                self._under_old_key = self._store.now_ms(), old.split.phases[-1].design
            self._is_confirmed = True
        self._store_phase()
        secret, own, is_stored = self.standing
        if own and is_stored:
            if (found := self._look_up(secret)).is_stored:
                self.standing = found
            elif found.split:
                self._warn(own.phases[-1], found.split.phases[-2])

    def _warn(self, own: Phase, latest: Phase) -> None:
        if self._warned_of != latest.number:
            self._warned_of, changes = latest.number, ", ".join(latest.changes_from(own))
            _log.warning(
                "Another server has begun phase %d, with other %s. This one stays in phase %d until it "
                "has the same config and models.",
                *(latest.number, changes, own.number),
            )
