"""Reads the log, and publishes a bandit's policy.

The snapshot holds all of the learner's state and is replaced only by the writer that read it. So any worker
can take over at any time, and no search is learned twice even if two believe that they lead.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import msgspec
import numpy as np
import polars as pl

from rerank_server.core.weights import spell_weights
from rerank_server.experiments.assignment import stable_hash
from rerank_server.experiments.attribution import CONTEXT_PREFIX, attribute, read_events, read_pages
from rerank_server.experiments.evidence import Context, Evidence
from rerank_server.experiments.history import UserHistory
from rerank_server.experiments.posterior import believe, kinship
from rerank_server.experiments.settings import USER_HISTORY, BanditConfig, EventsConfig
from rerank_server.experiments.snapshot import PolicySnapshot
from rerank_server.experiments.store import FORMAT_VERSION, Batch, EventStore, Only, Snapshot
from rerank_server.experiments.voting import Round, Turnout

# A backlog is learned in steps of this size. One that is older than some half-lives is not worth reading.
STEP_BYTES, N_HALF_LIVES = 2**26, 4


class _Memory(msgspec.Struct):
    evidence: list[tuple[Context, list[list[list[float]]]]] = []
    round: Round = msgspec.field(default_factory=Round)
    turnout: Turnout = msgspec.field(default_factory=Turnout)


class _Id(msgspec.Struct, gc=False):
    query_id: str


_decode_ids = msgspec.json.Decoder(_Id).decode_lines


class Learner:
    """One arm's. With other choices, context or reward it is a new learner, which starts from the log."""

    def __init__(
        self,
        experiment: str,
        arm: str,
        config: BanditConfig,
        choices: Sequence[Mapping[str, float]],
        events: EventsConfig,
    ) -> None:
        self._experiment, self._arm, self._config, self._events = experiment, arm, config, events
        self._spellings, self._kinship = [spell_weights(each) for each in choices], kinship(choices)
        design = [self._spellings, config.context, sorted(events.reward.items()), events.long_dwell]
        self._name = f"bandit/{experiment}/{arm}/{stable_hash(msgspec.json.encode(design).decode()):x}"

    def latest(self, store: EventStore) -> PolicySnapshot:
        return self._read(store)[1]

    def last_known(self, store: EventStore) -> PolicySnapshot:
        return self._decoded(store.known_snapshot(self._name))

    def _read(self, store: EventStore) -> tuple[int, PolicySnapshot]:
        stored = store.snapshot(self._name)
        return stored.revision, self._decoded(stored)

    def _decoded(self, stored: Snapshot) -> PolicySnapshot:
        return stored.decoded(PolicySnapshot) or PolicySnapshot.untaught(len(self._spellings))

    def update(self, store: EventStore, now_ms: int) -> bool:
        """Take one step if it is due, and return whether a backlog remains."""
        (revision, old), config = self._read(store), self._config
        after_ms = max(old.learned_until_ms, now_ms - N_HALF_LIVES * config.half_life - config.reward_window)
        if 0 <= now_ms - old.updated_ms < 0.9 * config.update_every or not store.leads(self._name):
            return False
        waiting = store.read(
            "impressions", after_ms, store.settled_ms() - config.reward_window, Only(self._arm)
        )
        ripe, has_more = _one_step(waiting)
        if not ripe:
            return False
        new = self._learn(store, old, ripe)
        new.updated_ms = old.updated_ms if has_more else now_ms
        return store.publish(self._name, msgspec.json.encode(new), revision) and has_more

    def _searches(self, store: EventStore, ripe: list[Batch]) -> pl.DataFrame:
        """Return the arm's searches, each with its `reward` and the position of its `choice`."""
        config, until_ms = self._config, ripe[-1].stored_ms
        window_ms, in_arm = config.reward_window, (pl.col("arm") == self._arm)
        # What came since matters where it adds a page to a ripe search, or says that its reply was not shown.
        since = store.read("impressions", until_ms, until_ms + window_ms, Only(self._arm, amendments=True))
        amendments = [each for each in since if b'"page_of":' in each.lines or b'"fallback":' in each.lines]
        later = read_pages(amendments, config.context).filter(
            pl.col("is_later") | pl.col("fallback").is_not_null()
        )
        pages = pl.concat([read_pages(ripe, config.context), later]).filter(in_arm)
        ids = (page.query_id for _, lines in (*ripe, *amendments) for page in _decode_ids(lines))
        # An event can reach the store before its impression does, or a poll after its window has closed.
        stored = store.read(
            "events",
            ripe[0].stored_ms - window_ms,
            until_ms + window_ms + config.update_every,
            Only(query_ids=ids),
        )
        choice = (
            pl.col("weights")
            .cast(pl.String)
            .replace_strict(self._spellings, range(len(self._spellings)), default=None)
        )
        return (
            attribute(pages, read_events(stored, self._events), self._events, window_ms)
            .searches.filter(
                pl.col("experiment") == self._experiment, ~pl.col("left_out"), pl.col("fallback").is_null()
            )
            .with_columns(choice=choice)
            .drop_nulls("choice")
        )

    def _contexts(self, searches: pl.DataFrame) -> list[Context]:
        columns = [searches[CONTEXT_PREFIX + key].to_list() for key in self._config.context]
        return list(zip(*columns, strict=True)) if columns else [()] * searches.height

    def _learn(self, store: EventStore, old: PolicySnapshot, ripe: list[Batch]) -> PolicySnapshot:
        config, until_ms, searches = self._config, ripe[-1].stored_ms, self._searches(store, ripe)
        memory, history = msgspec.json.decode(old.memory, type=_Memory), old.history
        named, anonymous = (searches.filter(pl.col("anonymous") == each) for each in (False, True))
        voted = named.filter(
            pl.Series(memory.round.admit(named["user"].to_list(), until_ms), dtype=pl.Boolean)
        )
        has_enough = memory.turnout.add(self._contexts(voted), until_ms)
        is_needed = [config.trust_anonymous or each not in has_enough for each in self._contexts(anonymous)]
        counted = pl.concat([voted, anonymous.filter(pl.Series(is_needed, dtype=pl.Boolean))])

        evidence = Evidence(len(self._spellings), {key: np.array(blocks) for key, blocks in memory.evidence})
        evidence.fade(0.5 ** ((until_ms - old.learned_until_ms) / config.half_life))
        n_changes = evidence.add(
            self._contexts(counted), counted["choice"].to_numpy(), counted["reward"].to_numpy()
        )
        memory.evidence = [(key, blocks.round(4).tolist()) for key, blocks in evidence.blocks.items()]
        if USER_HISTORY in config.context:
            kind = 1 + (pl.col("n_clicks") > 0).cast(pl.Int64) + (pl.col("cart") | pl.col("purchase"))
            users = named.group_by("user").agg(kind=kind.max())
            history = UserHistory(history).packed_with(users["user"].to_numpy(), users["kind"].to_numpy())
        cells, chances = believe(evidence, self._kinship, np.random.default_rng(until_ms))
        return PolicySnapshot(
            FORMAT_VERSION,
            chances,
            cells,
            history,
            learned_until_ms=until_ms,
            n_searches=old.n_searches + counted.height,
            n_capped=old.n_capped + named.height - voted.height,
            n_anonymous=old.n_anonymous + is_needed.count(False),
            n_changes=old.n_changes + n_changes,
            memory=msgspec.Raw(msgspec.json.encode(memory)),
        )


def _one_step(batches: Iterator[Batch]) -> tuple[list[Batch], bool]:
    """Return the first batches, which end on a whole millisecond, and whether more follow."""
    taken: list[Batch] = []
    size = 0
    for _, same_time in itertools.groupby(batches, lambda batch: batch.stored_ms):
        if size > STEP_BYTES:
            return taken, True
        taken += (more := list(same_time))
        size += sum(len(batch.lines) for batch in more)
    return taken, False
