"""Turns a hub name or a folder into an exported model, which is made once and then kept."""

import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from rerank_server.core.errors import RerankError
from rerank_server.core.text.manifest import FORMAT_VERSION, is_text_model

# The exporter's exit status when it has printed a message for the user.
REFUSED = 3

_HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*", re.ASCII)
_MODEL_FILES = (".txt", ".json", ".ubj", ".xml", ".model")


def is_hub_name(name: str, base: Path) -> bool:
    """A path that is merely not there yet, such as `models/ltr`, must not be fetched from a stranger."""
    if not (match := _HUB_NAME.fullmatch(name)) or name.endswith(_MODEL_FILES):
        return False
    return match[1] not in ("model", "models") and not (base / match[1]).exists()


def is_original(folder: Path) -> bool:
    """Whether the folder is one that sentence-transformers or transformers saved."""
    return any((folder / name).is_file() for name in ("modules.json", "config.json"))


def names_text_model(name: str | os.PathLike[str], base: Path) -> bool:
    folder = base / Path(name).expanduser()
    return is_text_model(folder) or is_original(folder) or is_hub_name(Path(name).as_posix(), base)


def find(name: str, base: Path) -> Path | str:
    """Return the model's folder, or else its name on the hub."""
    if not names_text_model(name, base):
        raise RerankError(
            f"{base / name}: there is no text model here. Name a folder that `rerank text` or "
            "sentence-transformers wrote, or a model on the Hugging Face hub as OWNER/NAME."
        )
    folder = base / Path(name).expanduser()
    return folder.resolve() if folder.is_dir() else name


def locate(name: str, base: Path) -> Path:
    """Return the folder of the exported model. Relative paths count from `base`."""
    source = find(name, base)
    if isinstance(source, Path) and is_text_model(source):
        return source
    folder = user_cache_path("rerank-server") / "text" / f"{Path(name).name}-{_state_of(source)}"
    if not is_text_model(folder):
        try:
            with FileLock(f"{folder}.lock"):
                if not is_text_model(folder):
                    _export(source, folder)
        except OSError as error:
            raise RerankError(
                f"{folder.parent}: cannot keep the export of {name} here: {error.strerror}. "
                "Run `rerank text export` where you can write, and name the folder that it makes."
            ) from error
    return folder


def _state_of(source: Path | str) -> str:
    """Changes when a folder's files do."""
    files = sorted(path for path in source.rglob("*") if path.is_file()) if isinstance(source, Path) else []
    state = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return hashlib.sha256(ascii((FORMAT_VERSION, str(source), state)).encode()).hexdigest()[:12]


def _export(source: Path | str, folder: Path) -> None:
    """In a process of its own, so that torch's memory and threads never enter a server."""
    print(f"Exporting {source}. This happens once.", file=sys.stderr, flush=True)
    command = [sys.executable, "-P", "-m", "rerank_trainer.text", str(source), str(folder)]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode == REFUSED:
        raise RerankError(done.stdout.strip().rpartition("\n")[2])
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise RerankError(f"{source}: the export failed ({reason}). Run `rerank text export` to see more.")
