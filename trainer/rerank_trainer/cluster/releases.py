"""Copies of the last few deployments' files, from which one can be brought back."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rerank_server.config import Config
from rerank_server.core.errors import RerankError
from rerank_server.core.files import replacing

FORMAT_VERSION, N_KEPT, MANIFEST = 1, 5, "release.json"


class Releases:
    """Numbered folders beside the config. Each holds its files by number, and a list of where they belong."""

    def __init__(self, config_path: Path) -> None:
        self._base, self.folder = config_path.parent, config_path.with_name(f"{config_path.name}.releases")

    def record(self, config: Config) -> None:
        """Keep the config and the models that it names, unless they are the last release's."""
        models = (
            path
            for path in model_paths(config)
            if config.resolve(path).resolve() not in self.folder.resolve().parents
        )
        paths = list(dict.fromkeys([Path(config.path.name), *models]))
        manifest = {
            "format_version": FORMAT_VERSION,
            "paths": list(map(str, paths)),
            "sha256": self._checksum(paths),
        }
        if (kept := self._kept()) and _manifest(kept[-1]) == manifest:
            return
        with replacing(self.folder / str(int(kept[-1].name) + 1 if kept else 1)) as draft:
            draft.mkdir()
            for number, path in enumerate(paths):
                _copy(self._base / path, draft / str(number))
            (draft / MANIFEST).write_text(json.dumps(manifest, indent=2), "utf-8")
        for old in kept[: -(N_KEPT - 1)]:
            shutil.rmtree(old)

    def restore_previous(self) -> Path | None:
        """Put back the files of the release before the last. Return where any undeployed ones were saved."""
        if len(kept := self._kept()) < 2:
            raise RerankError(f"{self.folder} holds no earlier deployment to go back to.")
        previous, saved = _manifest(kept[-2]), None
        deployed = {*previous["sha256"], *_manifest(kept[-1])["sha256"]}
        copies = [kept[-2] / str(number) for number in range(len(previous["paths"]))]
        if list(map(_digest, copies)) != previous["sha256"]:
            raise RerankError(
                f"{kept[-2]} is damaged, so nothing was changed. Train or copy the old model again."
            )
        for path, copy in zip(previous["paths"], copies, strict=True):
            if (current := self._base / path).exists():
                if (digest := _digest(current)) == _digest(copy):
                    continue
                if digest not in deployed:
                    saved = self.folder / "undeployed"
                    with replacing(saved / f"{digest[:8]}-{current.name}") as draft:
                        _copy(current, draft)
            if current.is_symlink():  # what it points to is another version's own place
                current.unlink()
            with replacing(current) as draft:
                _copy(copy, draft)
        return saved

    def _kept(self) -> list[Path]:
        return sorted(
            (path.parent for path in self.folder.glob(f"[0-9]*/{MANIFEST}")), key=lambda path: int(path.name)
        )

    def _checksum(self, paths: list[Path]) -> list[str]:
        return [_digest(self._base / path) for path in paths]


def model_paths(config: Config) -> Iterator[Path]:
    """Yield the files and folders that exist, as the config spells them. A hub's model is neither."""

    def named_in(value: object, key: str = "") -> Iterator[Path]:
        if isinstance(value, BaseModel | dict):
            for inner_key, inner in dict(value).items():
                yield from named_in(inner, inner_key)
        elif isinstance(value, Path) or (key == "text_model" and isinstance(value, str)):
            yield Path(value).expanduser()

    for section in (config.models, config.features, config.experiment):
        yield from (path for path in named_in(section) if config.resolve(path).exists())


def _manifest(release: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((release / MANIFEST).read_bytes())
        if manifest["format_version"] == FORMAT_VERSION:
            return manifest
    except (OSError, ValueError, KeyError, TypeError):
        pass
    raise RerankError(
        f"{release} is damaged, or from a newer release of Rerank Server. Remove it, or upgrade."
    )


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(each for each in path.rglob("*") if each.is_file()) if path.is_dir() else [path]:
        try:
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        except OSError as error:
            raise RerankError(f"{file}: cannot read: {error.strerror}.") from error
    return digest.hexdigest()


def _copy(source: Path, target: Path) -> None:
    (shutil.copytree if source.is_dir() else shutil.copy2)(source, target)
