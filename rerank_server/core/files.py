"""Write a file or folder whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rerank_server.core.errors import RerankError


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path to write, which takes the place of `target` if the block succeeds.

    A file is swapped in one step. A folder is swapped by two renames, and put back if the second fails.
    """
    target = target.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
            (Path(scratch) / "new").mkdir()
            draft, previous = Path(scratch) / "new" / target.name, Path(scratch) / "previous"
            yield draft
            try:
                if draft.is_dir() and target.is_dir():
                    target.rename(previous)
                draft.replace(target)
            finally:
                if previous.exists() and not target.exists():
                    previous.rename(target)
    except OSError as error:
        raise RerankError(f"{target}: cannot write: {error.strerror or error}.") from error


def check_writable(target: Path) -> None:
    """Refuse a place that `replacing` could not write, before the work for it is spent."""
    folder = next(parent for parent in target.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise RerankError(
            f"{target}: cannot write here, since {folder} is no writable folder. Choose another path."
        )
