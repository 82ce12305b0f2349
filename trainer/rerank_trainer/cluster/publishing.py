"""Puts a config and its models where replicas fetch them."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, SecretStr

from rerank_server.config import Config, load_config
from rerank_server.core.errors import RerankError
from rerank_server.core.shelf import Release, Shelf, secrets_in, stays_inside
from rerank_server.reranker import Reranker
from rerank_trainer.cluster.releases import model_paths


class Publication:
    """Making one uploads the files, and changes nothing for the replicas."""

    def __init__(self, config: Config) -> None:
        self._shelf = Shelf(config.require("releases"), config.path.parent)
        self._before, self._is_announced = self._shelf.current(), False
        with tempfile.TemporaryDirectory() as scratch:
            _stage(config, folder := Path(scratch))
            self.release: Release = self._shelf.upload(folder, config.path.name)
        self.title = f"{self._shelf.title}/{self.release.id}"

    def announce(self) -> None:
        if not self._is_announced:
            self._shelf.announce(self.release)
            self._is_announced = True

    def take_back(self) -> None:
        """Or every replica that starts would try a release that has failed."""
        if self._is_announced and self._before:
            self._shelf.announce(self._before)
        elif self._is_announced:
            self._shelf.withdraw()


def _stage(config: Config, folder: Path) -> None:
    """The copy is what gets checked, since training may write to the original at any time."""
    text = config.path.read_text("utf-8", errors="replace")
    variables = [os.environ.get(name, "") for name in re.findall(r"\$\{(\w+)\}", text)]
    for key, secret in _secrets(config):
        if not any(secret in each for each in variables):
            raise RerankError(
                f'{config.path}, {key}: this secret would be published with the config. Write "${{NAME}}", '
                "and set NAME in each replica's environment."
            )
    for path in (Path(config.path.name), *model_paths(config)):
        if not stays_inside(path.as_posix()):
            raise RerankError(
                f"{config.path}: {path} cannot be published. Move it into the config's folder, "
                "and name it by a relative path."
            )
        source, target = config.resolve(path), folder / path
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                shutil.copytree(source, target, dirs_exist_ok=True)
            else:
                shutil.copyfile(source, target)
        except OSError as error:
            raise RerankError(f"{source}: cannot copy it: {error.strerror}. Deploy again.") from error
    try:
        Reranker.from_config(load_config(folder / config.path.name, config.site))
    except RerankError as error:
        problem = str(error).replace(str(folder), str(config.path.parent))
        raise RerankError(f"Nothing was published. {problem}") from None


def _secrets(value: object, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, BaseModel):
        for name, inner in value:
            yield from _secrets(inner, f"{key}.{name}".lstrip("."))
    elif isinstance(value, SecretStr) and value.get_secret_value():
        yield key, value.get_secret_value()
    elif isinstance(value, str) and key.endswith(("url", "releases")):
        yield from ((key, each) for each in secrets_in(value)[:1])
