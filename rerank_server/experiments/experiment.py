"""Decides each search's arm and weights, and keeps the record of what followed."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from rerank_server.core.clock import now_ms
from rerank_server.core.errors import RerankError
from rerank_server.core.events import MAX_ID_CHARACTERS, Event, Fallback
from rerank_server.core.phrases import MAX_QUERY_CHARACTERS
from rerank_server.core.request import KeptScores, Ranking, RankRequest
from rerank_server.core.weights import spell_weights
from rerank_server.experiments.arms import Arm
from rerank_server.experiments.assignment import N_BUCKETS, fingerprint, stable_hash
from rerank_server.experiments.chores import Chore, keep_doing
from rerank_server.experiments.enrolment import Enrolment, Standing
from rerank_server.experiments.first_pages import FirstPages
from rerank_server.experiments.log import ImpressionLog
from rerank_server.experiments.policies import BanditPolicy, Choice
from rerank_server.experiments.settings import EventsConfig, ExperimentConfig
from rerank_server.experiments.store import (
    EventStore,
    Impression,
    StoreError,
    UnreachableError,
    first_page_keys,
)
from rerank_server.experiments.ubi_follower import UbiFollower

# A first page that is asked for again keeps its weights for the reward window, or for this if it is longer.
LEAST_REPEAT_MS = 5000
MAX_SHOWN = 1000
EXPIRE_EVERY_MS, KEEP_UP_EVERY_MS = 3_600_000, 2000
# Replicas that differ in these would learn from, or keep, different things.
SHARED_EVENT_KEYS = ("retention", "reward", "long_dwell", "actions")

_log = logging.getLogger(__name__)


class Visit(NamedTuple):
    """What one request gets. Its impression still lacks what was shown."""

    arm: Arm
    choice: Choice
    impression: Impression
    page: slice
    started: float
    kept: dict[str, KeptScores]

    @property
    def coins(self) -> int:
        """For interleaving. Every page of a search tosses the same ones."""
        return stable_hash(f"{self.impression.key} {self.impression.user}")


class Experiment:
    """Safe to share between threads. Without a config, it logs searches under one arm.

    Nothing is opened or started before the first use, so building one to check a config changes nothing.

    Args:
        design: As `describe_design` gives it.
        clock: A simulation's. No thread is started then, and the caller calls `catch_up`.
    """

    def __init__(
        self,
        config: ExperimentConfig | None,
        arms: Mapping[str, Arm],
        design: Mapping[str, str],
        events: EventsConfig,
        open_store: Callable[[Callable[[], int] | None], EventStore],
        follower: UbiFollower | None = None,
        clock: Callable[[], int] | None = None,
    ) -> None:
        self.arms, self._config, self._events, self._follower = arms, config, events, follower
        self._name, self._open_store = config.name if config else "", open_store
        self._clock, self._has_threads = clock or now_ms, clock is None
        self._splits_anonymous = not config or config.anonymous == "split"
        self._by_bucket: list[Arm] = []
        self._design, self._adopting = design, threading.Lock()
        self._standing: Standing | None = None
        self._threads: list[threading.Thread] = []
        self._lock, self._stopping = threading.Lock(), threading.Event()

    def start(self) -> None:
        with self._lock:
            if self._by_bucket:
                return
            self._store = store = self._open_store(None if self._has_threads else self._clock)
            self._clock, self._first_pages = store.now_ms, FirstPages(store)
            self._enrolment = Enrolment(store, self._config, self._design)
            self._log = ImpressionLog(store, self._clock, self._stamp)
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
            self._adopt_standing()

    def _adopt_standing(self) -> None:
        with self._adopting:
            if (standing := self._enrolment.standing) != self._standing:
                self._standing, self._secret = standing, standing.secret
                owners = standing.split.arms_by_bucket() if standing.split else [*self.arms][:1] * N_BUCKETS
                self._by_bucket = [self.arms[name] for name in owners]

    def _stamp(self, batch: list[Impression]) -> None:
        self._enrolment.stamp(batch)
        self._adopt_standing()

    def _keep_up(self) -> None:
        try:
            self._enrolment.keep_up()
        finally:
            self._adopt_standing()

    def _shared_settings(self) -> dict[str, str]:
        split = self._enrolment.standing.split
        return {
            "experiment.name": fingerprint(self._name),
            **(split.phases[-1].settings if split else {}),
            **{f"events.{key}": fingerprint(getattr(self._events, key)) for key in SHARED_EVENT_KEYS},
        }

    def _list_chores(self) -> list[Chore]:
        store, clock, events = self._store, self._clock, self._events
        chores = [
            *store.chores(self._shared_settings),
            Chore(self._keep_up, KEEP_UP_EVERY_MS),
            Chore(lambda: store.expire(clock() - events.retention), min(EXPIRE_EVERY_MS, events.retention)),
        ]
        if follower := self._follower:
            chores.append(
                Chore(lambda: follower.poll(store, clock(), self.add_events), events.ubi_poll_every)
            )
        for name, arm in self.arms.items():
            if isinstance(policy := arm.policy, BanditPolicy):
                chores.append(self._teaching(name, policy))
        return chores

    def _teaching(self, arm: str, policy: BanditPolicy) -> Chore:
        # Polars is loaded here: only for a bandit, and before any search can wait for it.
        from rerank_server.experiments.learner import Learner

        choices = [choice.weights for choice in policy.choices]
        learner = Learner(self._name, arm, policy.config, choices, self._events)
        try:
            policy.adopt(learner.latest(self._store))
        except UnreachableError:
            policy.adopt(learner.last_known(self._store))

        def teach() -> bool:
            try:
                return learner.update(self._store, self._clock())
            finally:
                policy.adopt(learner.latest(self._store))

        return Chore(teach, policy.config.update_every // 4)

    def catch_up(self) -> None:
        """Do now what the threads would."""
        self.start()
        self._log.flush()
        for chore in self._chores:
            while chore.step():
                pass

    def unsent_ms(self) -> int:
        """Return the age of the oldest record that readers cannot find yet."""
        self.start()
        return max(self._clock() - 1 - self._store.sent_until_ms(), 0)

    def arm_of(self, user_id: str) -> Arm:
        if not self._by_bucket:
            self.start()
        return self._by_bucket[stable_hash(f"{self._name}\0{user_id}") % N_BUCKETS]

    def admit(self, request: RankRequest) -> Visit:
        """An arm that the request names must exist."""
        started = time.perf_counter()
        time_ms, user_id, query = self._clock(), request.user_id, request.query[:MAX_QUERY_CHARACTERS]
        query_id = request.query_id or os.urandom(16).hex()
        if len(query_id) > MAX_ID_CHARACTERS:
            raise RerankError(f"`query_id` may have {MAX_ID_CHARACTERS} characters.")
        arm = self.arms.get(request.arm, self.arm_of(user_id or query_id))
        user = stable_hash(user_id or query_id, self._secret)
        key, pages = stable_hash(f"{self._name}\0{user_id}\0{query}", self._secret), self._first_pages
        left_out = bool(
            request.arm or request.model or request.weights or not (user_id or self._splits_anonymous)
        )
        impression = Impression(query_id, time_ms, user, key, query, not user_id, "", left_out, self._name)
        first = None
        if request.offset and not left_out:
            # Without a user, the best sign of one search is one query id, and the next best is one text.
            first = (None if user_id else pages.find(user, time_ms)) or pages.find(key, time_ms)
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
            known = pages.remembered(key)
            if known and (known.user, known.context) == (user, impression.context):
                first = known if time_ms - known.time_ms < repeat_ms else None
        if first and first.arm == arm.name:
            impression.page_of = first.query_id if request.offset else ""
            if kept := [each for each in policy.choices if each.spelling == first.weights]:
                choice, impression.probability, impression.context = kept[0], first.probability, first.context
        impression.weights = choice.spelling
        if not (first or left_out):
            pages.remember(impression)
        page = slice(request.offset, request.offset + min(request.size or MAX_SHOWN, MAX_SHOWN))
        scores = dict(first.scores) if first and first.scores and request.offset else {}
        return Visit(arm, choice, impression, page, started, scores)

    def record(self, visit: Visit, ranking: Ranking, teams: str, ild: float | None) -> None:
        impression, ids = visit.impression, ranking.candidate_ids
        if impression.left_out:
            impression.arm, impression.weights = ranking.arm, spell_weights(ranking.weights)
        impression.model, impression.model_version = ranking.model, ranking.model_version
        impression.teams, impression.ild = teams[visit.page], ild
        if visit.kept:
            impression.shortened = any(each.is_short for each in visit.kept.values())
            impression.scores = visit.kept if first_page_keys(impression) else None
        impression.latency_us = int((time.perf_counter() - visit.started) * 10**6)
        self._record(impression, [ids[position] for position in ranking.order[visit.page].tolist()])

    def record_failure(self, visit: Visit, request: RankRequest) -> None:
        """Or an arm that fails would be judged only on the searches that it could answer."""
        visit.impression.fallback = "server_error"
        self._record(visit.impression, list(request.ids[visit.page]))

    def _record(self, impression: Impression, shown: list[str]) -> None:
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
            self._first_pages.forget(impression.key)
            impression.time_ms = max(impression.time_ms - age_ms, 0)
            impression.latency_us = int(waited_ms * 1000) if 0 <= waited_ms < 10**6 else 0
            impression.fallback, impression.weights = reason or "unknown", ""
            self._record(impression, list(request.ids[:MAX_SHOWN]))
        self._log.count_lost(n_lost)
        self._log.flush()

    def close(self) -> None:
        with self._lock:
            if not self._by_bucket or self._stopping.is_set():
                return
            self._stopping.set()
        atexit.unregister(self.close)
        self._log.stop()
        try:
            self._log.flush()  # first, since a chore may be waiting for a cluster that hangs
        except StoreError as error:
            _log.error("%s The last impressions are lost.", error)
        for thread in self._threads:
            thread.join()
        self._store.close()
