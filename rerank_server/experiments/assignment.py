"""Which arm a user is in.

A hash of the experiment's name and the user's id picks one of N_BUCKETS, and each bucket belongs to an arm.
The table of owners is in the store. When shares change, only the buckets that an arm must give up move.
"""

import hashlib
from collections.abc import Callable, Mapping

import msgspec
import numpy as np

from rerank_server.experiments.store import FORMAT_VERSION, EventStore

N_BUCKETS = 10_000


class Phase(msgspec.Struct):
    """A stretch of time with one design, whose `parts` are as `describe_design` gives them."""

    number: int
    started_ms: int
    shares: dict[str, float]
    parts: dict[str, str] = {}

    @property
    def settings(self) -> dict[str, str]:
        return {"shares": fingerprint(self.shares), **self.parts}

    @property
    def design(self) -> str:
        return fingerprint(self.settings)

    def changes_from(self, other: "Phase") -> list[str]:
        return differences(self.settings, other.settings)


class Split(msgspec.Struct):
    """`owners` has a byte for each bucket: its arm's position among the last phase's shares."""

    version: int
    phases: list[Phase]
    owners: bytes

    def arms_by_bucket(self) -> list[str]:
        names = list(self.phases[-1].shares)
        return [names[owner] for owner in self.owners]


def stable_hash(text: str, secret: bytes = b"") -> int:
    """Return 63 bits that are the same in every process, and unrelated for related texts."""
    return int.from_bytes(hashlib.blake2b(secret + text.encode(), digest_size=8).digest()) >> 1


def fingerprint(value: object) -> str:
    return f"{stable_hash(msgspec.json.encode(value, order='sorted').decode()):x}"


def differences(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    return [key for key in {**one, **other} if one.get(key) != other.get(key)]


def split_name(experiment: str) -> str:
    return f"split/{experiment}"


def read_split(store: EventStore, experiment: str) -> Split | None:
    return store.snapshot(split_name(experiment)).decoded(Split)


def plan_phase(
    stored: Split | None, experiment: str, shares: Mapping[str, float], parts: dict[str, str], now_ms: int
) -> Split:
    """Return `stored` itself, or a split with one more phase if the shares or the design have changed."""
    quotas, phases = _quotas(shares), stored.phases if stored else []
    exact = {name: quota / N_BUCKETS for name, quota in quotas.items()}
    if stored and (phases[-1].shares, phases[-1].parts) == (exact, parts):
        return stored
    owners = _allot(experiment, quotas, stored.arms_by_bucket() if stored else None)
    return Split(FORMAT_VERSION, [*phases, Phase(len(phases) + 1, now_ms, exact, parts)], owners)


def enter_phase(store: EventStore, experiment: str, plan: Callable[[Split | None], Split]) -> Split:
    """Store what `plan` makes of the stored split, and return it."""
    while True:
        snapshot = store.snapshot(split_name(experiment))
        split = plan(stored := snapshot.decoded(Split))
        if split is stored or store.publish(
            split_name(experiment), msgspec.json.encode(split), snapshot.revision
        ):
            return split


def _quotas(shares: Mapping[str, float]) -> dict[str, int]:
    """Go by name, so that the order of the arms in the config changes nothing."""
    names = sorted(shares)
    ends = np.cumsum([0, *(shares[name] for name in names)])
    return dict(zip(names, np.diff(np.round(N_BUCKETS * ends / ends[-1])).astype(int).tolist(), strict=True))


def _allot(experiment: str, quotas: Mapping[str, int], before: list[str] | None) -> bytes:
    """Give each arm its quota, and move no bucket that need not move.

    Each arm has a random time to reach each bucket, shorter with a larger share. The first to arrive takes a
    new bucket, so that even a server that starts on an empty store keeps most users where they were.
    """
    names, sizes = list(quotas), np.array(list(quotas.values()))
    draws = [hashlib.shake_128(f"{experiment}\0{name}".encode()).digest(4 * N_BUCKETS) for name in names]
    uniform = (np.array([np.frombuffer(draw, "<u4") for draw in draws]) + 0.5) / 2**32
    times = -np.log(uniform) / (sizes[:, None] + 1e-9)
    position = {name: at for at, name in enumerate(names)}
    owners = times.argmin(0) if before is None else np.array([position.get(name, -1) for name in before])
    for arm, size in enumerate(sizes):
        held = np.flatnonzero(owners == arm)
        lead = np.delete(times, arm, 0)[:, held].min(0, initial=np.inf) / times[arm, held]
        owners[held[np.argsort(-lead, kind="stable")[size:]]] = -1
    for arm, size in enumerate(sizes):
        free = np.flatnonzero(owners < 0)
        owners[free[np.argsort(times[arm, free], kind="stable")[: size - (owners == arm).sum()]]] = arm
    return owners.astype(np.uint8).tobytes()
