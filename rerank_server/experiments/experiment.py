"""Decides each search's arm and weights, and keeps the record of what followed."""

import atexit
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import msgspec

from rerank_server.core.errors import RerankError
from rerank_server.core.events import MAX_ID_CHARACTERS, Event, Fallback
from rerank_server.core.phrases import MAX_QUERY_CHARACTERS
from rerank_server.core.request import RankRequest
from rerank_server.experiments.arms import Arm
from rerank_server.experiments.assignment import N_BUCKETS, enter_phase, stable_hash
from rerank_server.experiments.chores import Chore, keep_doing
from rerank_server.experiments.learner import Learner
from rerank_server.experiments.log import ImpressionLog
from rerank_server.experiments.policies import BanditPolicy, Choice
from rerank_server.experiments.settings import EventsConfig, ExperimentConfig
from rerank_server.experiments.sqlite_store import now_ms
from rerank_server.experiments.store import EventStore, Impression, StoreError
from rerank_server.experiments.ubi_follower import UbiFollower

# A later page keeps its first page's weights for this long. A first page that is asked for again keeps them
# for the reward window, or for the second figure if that is longer.
SEARCH_MS, LEAST_REPEAT_MS = 30 * 60_000, 5000
MAX_REMEMBERED, MAX_SHOWN = 20_000, 1000
EXPIRE_EVERY_MS = 3_600_000

_log = logging.getLogger(__name__)


class Visit(NamedTuple):
    """What one request gets. Its impression still lacks what was shown."""

    arm: Arm
    choice: Choice
    impression: Impression


class Experiment:
    """Safe to share between threads. Without a config, it logs searches under one arm.

    Nothing is opened or started before the first use, so building one to check a config changes nothing.

    Args:
        clock: A simulation's. No thread is started then, and the caller calls `catch_up`.
    """

    def __init__(
        self,
        config: ExperimentConfig | None,
        arms: Mapping[str, Arm],
        events: EventsConfig,
        open_store: Callable[[Callable[[], int]], EventStore],
        follower: UbiFollower | None = None,
        clock: Callable[[], int] | None = None,
    ) -> None:
        self.arms, self._config, self._events, self._follower = arms, config, events, follower
        self._name, self._open_store = config.name if config else "", open_store
        self._clock, self._has_threads = clock or now_ms, clock is None
        self._splits_anonymous = not config or config.anonymous == "split"
        self._by_bucket: list[Arm] = []
        self._recent: dict[int, Impression] = {}
        self._less_recent: dict[int, Impression] = {}
        self._threads: list[threading.Thread] = []
        self._lock, self._stopping = threading.Lock(), threading.Event()

    def start(self) -> None:
        with self._lock:
            if self._by_bucket:
                return
            self._store = store = self._open_store(self._clock)
            self._log, self._phase, owners = (
                ImpressionLog(store, self._clock),
                0,
                [*self.arms][:1] * N_BUCKETS,
            )
            if config := self._config:
                shares = {name: arm.share for name, arm in config.arms.items()}
                split = enter_phase(store, config.name, shares, _design(config), self._clock())
                self._phase, owners = split.phases[-1].number, split.arms_by_bucket()
            self._chores = self._list_chores()
            if self._has_threads:
                tasks: list[Callable[[], None]] = [
                    self._log.keep_flushing,
                    *(partial(keep_doing, each, self._stopping) for each in self._chores),
                ]
                self._threads = [
                    threading.Thread(target=task, name="experiment", daemon=True) for task in tasks
                ]
                for thread in self._threads:
                    thread.start()
                atexit.register(self.close)
            self._by_bucket = [self.arms[name] for name in owners]

    def _list_chores(self) -> list[Chore]:
        store, clock, events = self._store, self._clock, self._events
        chores = [
            Chore(lambda: store.expire(clock() - events.retention), min(EXPIRE_EVERY_MS, events.retention))
        ]
        if follower := self._follower:
            chores.append(
                Chore(lambda: follower.poll(store, clock(), self.add_events), events.ubi_poll_every)
            )
        for name, arm in self.arms.items():
            if isinstance(policy := arm.policy, BanditPolicy):
                choices = [choice.weights for choice in policy.choices]
                learner = Learner(self._name, name, policy.config, choices, events)
                policy.adopt(learner.latest(store))
                chores.append(Chore(partial(self._teach, learner, policy), policy.config.update_every // 4))
        return chores

    def _teach(self, learner: Learner, policy: BanditPolicy) -> bool:
        try:
            return learner.update(self._store, self._clock())
        finally:
            policy.adopt(learner.latest(self._store))

    def catch_up(self) -> None:
        """Do now what the threads would."""
        self.start()
        self._log.flush()
        for chore in self._chores:
            while chore.step():
                pass

    def arm_of(self, user_id: str) -> Arm:
        if not self._by_bucket:
            self.start()
        return self._by_bucket[stable_hash(f"{self._name}\0{user_id}") % N_BUCKETS]

    def admit(self, request: RankRequest) -> Visit:
        """An arm that the request names must exist."""
        time_ms, user_id, query = self._clock(), request.user_id, request.query[:MAX_QUERY_CHARACTERS]
        query_id = request.query_id or os.urandom(16).hex()
        if len(query_id) > MAX_ID_CHARACTERS:
            raise RerankError(f"`query_id` may have {MAX_ID_CHARACTERS} characters.")
        user, key = stable_hash(user_id or query_id), stable_hash(f"{self._name}\0{user_id}\0{query}")
        arm = self.arm_of(user_id or query_id)
        arm = self.arms.get(request.arm, arm)
        left_out = bool(
            request.arm or request.model or request.weights or not (user_id or self._splits_anonymous)
        )
        impression = Impression(
            query_id, time_ms, user, key, query, not user_id, "", left_out, self._name, self._phase
        )
        first = None
        if request.offset and not left_out:
            # Without a user, the best sign of one search is one query id, and the next best is one text.
            first = (None if user_id else self._first_page(user, time_ms)) or self._first_page(key, time_ms)
        if first and not user_id and first.arm in self.arms:
            arm, impression.user = self.arms[first.arm], first.user
        impression.arm, impression.offset, policy = arm.name, request.offset, arm.policy

        draw = 0.0
        if isinstance(policy, BanditPolicy):
            # The same draw in every worker, so that a search asked again gets other weights only if it must.
            repeat_ms = max(policy.config.reward_window, LEAST_REPEAT_MS)
            draw = stable_hash(f"{key} {user} {(time_ms + user) // repeat_ms}") / 2**63
        choice, impression.probability, impression.context = policy.choose(request, user, draw)
        if isinstance(policy, BanditPolicy) and not (first or left_out):
            known = self._remembered(key)
            if known and (known.user, known.context) == (user, impression.context):
                first = known if time_ms - known.time_ms < repeat_ms else None
        if first and first.arm == arm.name:
            impression.page_of = first.query_id if request.offset else ""
            if kept := [each for each in policy.choices if each.spelling == first.weights]:
                choice, impression.probability, impression.context = kept[0], first.probability, first.context
        impression.weights = choice.spelling
        if not (first or left_out):
            self._remember(impression)
        return Visit(arm, choice, impression)

    def _remembered(self, key: int) -> Impression | None:
        return self._recent.get(key) or self._less_recent.get(key)

    def _remember(self, impression: Impression) -> None:
        self._recent[impression.key] = impression = msgspec.structs.replace(
            impression, query=""
        )  # a small copy
        if impression.anonymous:
            self._recent[impression.user] = impression
        if len(self._recent) > MAX_REMEMBERED // 2:
            self._less_recent, self._recent = self._recent, {}

    def _first_page(self, key: int, time_ms: int) -> Impression | None:
        """Another worker may have served it, and this one may not have stored it yet."""
        try:
            stored = self._store.first_page(key)
        except StoreError:
            stored = None
        found = [
            each for each in (self._remembered(key), stored) if each and time_ms - each.time_ms < SEARCH_MS
        ]
        return max(found, key=lambda each: each.time_ms, default=None)

    def record(self, impression: Impression, shown: list[str]) -> None:
        if len("".join(shown)) > MAX_ID_CHARACTERS:
            shown = [doc[:MAX_ID_CHARACTERS] for doc in shown]
        impression.shown = shown
        self._log.add(impression)

    def add_events(self, events: Sequence[Event]) -> None:
        """Return once they are stored. A sender's clock may be wrong, but no event happened in the future."""
        self.start()
        time_ms = self._clock()
        for event in events:
            event.time_ms = min(event.time_ms or time_ms, time_ms)
        self._log.flush()  # or a crash could keep the click and lose its search
        if events:
            self._store.add_events(events)

    def add_fallbacks(self, fallbacks: Sequence[Fallback], n_lost: int) -> None:
        self.start()
        for request, reason, waited_ms, age_ms in fallbacks:
            try:
                impression = self.admit(request).impression
            except RerankError:  # it was refused for its query id
                continue
            self._recent.pop(impression.key, None)
            impression.time_ms = max(impression.time_ms - age_ms, 0)
            impression.latency_us = int(waited_ms * 1000) if 0 <= waited_ms < 10**6 else 0
            impression.fallback, impression.weights = reason or "unknown", ""
            self.record(impression, list(request.ids[:MAX_SHOWN]))
        self._log.count_lost(n_lost)
        self._log.flush()

    def close(self) -> None:
        with self._lock:
            if not self._by_bucket or self._stopping.is_set():
                return
            self._stopping.set()
        atexit.unregister(self.close)
        self._log.stop()
        for thread in self._threads:
            thread.join()
        try:
            self._log.flush()
        except StoreError as error:
            _log.error("%s The last impressions are lost.", error)
        self._store.close()


def _design(config: ExperimentConfig) -> str:
    """Settings at their defaults are left out, so that an upgrade starts no phase."""
    arms = sorted(
        (name, arm.model_dump_json(exclude={"share"}, exclude_defaults=True))
        for name, arm in config.arms.items()
    )
    return f"{stable_hash(repr(arms)):x}"
