"""Keeps the finished batches of a feature log, so that an interrupted one goes on where it stopped."""

import hashlib
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from platformdirs import user_cache_dir

from rerank_server.core import clock

# An index's statistics drift, and with them its scores, so older batches are not mixed with new ones.
KEPT_FOR_MS = 24 * 3600 * 1000


class KeptBatches:
    """Batches in the user's cache, under a hash of all that decides their content.

    Where the cache cannot be written, logging works all the same, but does not resume.

    Attributes:
        started_ms: When the first attempt began: the one clock for all batches.
    """

    def __init__(self, identity: str) -> None:
        root, now_ms = Path(user_cache_dir("rerank-server")) / "feature-logs", clock.now_ms()
        key, self.started_ms = hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:32], now_ms
        with suppress(OSError):
            root.mkdir(parents=True, exist_ok=True, mode=0o700)
            for folder in root.glob("*-[0-9]*"):
                owner, _, started = folder.name.partition("-")
                if now_ms - int(started) > KEPT_FOR_MS:
                    shutil.rmtree(folder)
                elif owner == key:
                    self.started_ms = int(started)
        self.folder = root / f"{key}-{self.started_ms}"

    def get(self, batch: int) -> list[np.ndarray] | None:
        with (
            suppress(OSError, EOFError, ValueError, BadZipFile),
            np.load(self.folder / f"{batch}.npz") as kept,
        ):
            return list(kept.values())
        return None  # absent, or cut short by the interruption

    def put(self, batch: int, arrays: Sequence[np.ndarray]) -> None:
        with suppress(OSError):
            self.folder.mkdir(exist_ok=True)
            np.savez(self.folder / f"{batch}.npz", *arrays)

    def forget(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
