"""Let an unprivileged user read cached files, without opening the cache to it."""

import os
import shutil
import stat
from collections.abc import Collection
from pathlib import Path


def is_root() -> bool:
    return hasattr(os, "geteuid") and os.geteuid() == 0


def open_to_all(folder: Path) -> bool:
    """Tell whether any user can reach `folder`."""
    return all(step.stat().st_mode & stat.S_IXOTH for step in (folder, *folder.parents))


def mirror(source: Path, target: Path, *, skip: Collection[str] = ()) -> None:
    """Rebuild a folder at `target`, readable by all and writable by its owner alone.

    Files are hard links where they can be, which costs no time or space. `skip` names folders to leave out.
    """
    target.mkdir()
    target.chmod(0o755)
    for entry in source.iterdir():
        if entry.is_symlink():
            (target / entry.name).symlink_to(entry.readlink())
        elif not entry.is_dir():
            _share(entry, target / entry.name)
        elif entry.name not in skip:
            mirror(entry, target / entry.name, skip=skip)


def _share(source: Path, target: Path) -> None:
    status = source.stat()
    mode = 0o755 if status.st_mode & stat.S_IXUSR else 0o644
    # A link shares the cached file's owner and mode, so it serves only when those are right already.
    if status.st_uid == os.geteuid() and status.st_mode & 0o007 == mode & 0o007:
        try:
            return target.hardlink_to(source)
        except OSError:
            pass  # another file system
    shutil.copyfile(source, target)
    target.chmod(mode)
