"""A replica's own copies of the published releases."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from rerank_server.core.errors import RerankError
from rerank_server.core.files import replacing
from rerank_server.core.shelf import Shelf

FOLDER, N_KEPT = "fetched-releases", 3
T = TypeVar("T")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Mirror:
    """A release is known by its config's path. The event log and certificates count from `home`."""

    shelf: Shelf
    home: Path

    @property
    def site(self) -> Path:
        return self.home / "rerank.yaml"

    def fetch(self) -> Path:
        if not (release := self.shelf.current()):
            raise RerankError(
                f"{self.shelf.title} holds no release yet. Name it as `releases` in the config, "
                "and run `rerank deploy`."
            )
        self.shelf.download(release, folder := self.home / FOLDER / release.id)
        return folder / release.config

    def published(self) -> Path | None:
        """Return what `fetch` would, without fetching it."""
        release = self.shelf.current()
        return self.home / FOLDER / release.id / release.config if release else None

    def last_good(self) -> Path | None:
        try:
            return self.home / FOLDER / self._pointer.read_text("utf-8")
        except OSError:
            return None

    def first_usable(self, load: Callable[[Path], T]) -> tuple[Path, T]:
        """Load the published release, or else the last one that this replica served."""
        try:
            return (config := self.fetch()), load(config)
        except RerankError as error:
            if not (last := self.last_good()):
                raise
            _log.error("Starting with the last good release: %s", error)
            return last, load(last)

    def accept(self, config: Path) -> None:
        """Note that it serves, and delete the oldest copies."""
        with replacing(self._pointer) as draft:
            draft.write_text(config.relative_to(self.home / FOLDER).as_posix(), "utf-8")
        others = [each for each in (self.home / FOLDER).glob("[0-9a-f]" * 16) if each != config.parent]
        for old in sorted(others, key=lambda each: each.stat().st_mtime, reverse=True)[N_KEPT - 1 :]:
            shutil.rmtree(old, ignore_errors=True)

    @property
    def _pointer(self) -> Path:
        return self.home / FOLDER / "last-good"
