"""A shared folder or an object store from which replicas take their config and models.

Each release has a folder, named by its content. `current.json` is written last and lists every file with its
hash, so a reader gets a whole release or an error, whatever the store guarantees.
"""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Annotated, Any
from urllib.parse import unquote, urlsplit

import msgspec

from rerank_server.core.errors import RerankError
from rerank_server.core.files import replacing

FORMAT_VERSION, N_KEPT, CURRENT = 1, 5, "current.json"
_MAX_MANIFEST_BYTES, _BUCKETS = 2**24, ("s3", "s3a", "gs", "gcs", "az", "abfs")
ReleaseId = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]


class Release(msgspec.Struct, frozen=True):
    """`files` holds a SHA-256 by relative path, and `earlier` the releases still kept, newest first."""

    format_version: int
    id: ReleaseId
    config: str
    files: dict[str, str]
    earlier: list[ReleaseId] = []


class Shelf:
    """`url` is a path, or whatever fsspec opens. Credentials come from its backend's usual settings."""

    def __init__(self, url: str, base: Path = Path()) -> None:
        self._url = url if "://" in url else str((base / Path(url).expanduser()).absolute())
        scheme, mark, rest = self._url.partition("://")
        self.title = scheme + mark + rest.partition("?")[0].rpartition("@")[2]  # without any password

    def current(self) -> Release | None:
        with self._opened() as (files, root):
            try:
                with files.open(f"{root}/{CURRENT}") as stream:
                    content = stream.read(_MAX_MANIFEST_BYTES)
            except FileNotFoundError:
                return None
        with suppress(msgspec.DecodeError):
            release = msgspec.json.decode(content, type=Release)
            is_sound = release.config in release.files and all(map(stays_inside, release.files))
            if is_sound and release.format_version == FORMAT_VERSION:
                return release
        raise RerankError(
            f"{self.title}/{CURRENT} is damaged, or from a newer release of Rerank Server. "
            "Remove it and deploy again, or upgrade."
        )

    def download(self, release: Release, folder: Path) -> None:
        """Make `folder` hold the release, unless it does already."""
        if folder.is_dir() and _hashes(folder) == release.files:
            return
        with replacing(folder) as draft:
            for name, expected in release.files.items():
                (path := draft / name).parent.mkdir(parents=True, exist_ok=True)
                with (
                    self._opened() as (files, root),
                    files.open(f"{root}/{release.id}/{name}") as source,
                    path.open("wb") as target,
                ):
                    shutil.copyfileobj(source, target)
                if _hash(path) != expected:
                    raise RerankError(
                        f"{self.title}/{release.id}/{name} is damaged or half written. Deploy again."
                    )

    def upload(self, folder: Path, config: str) -> Release:
        """Store a folder's files. Replicas take no notice until `announce`."""
        hashes = _hashes(folder)
        name = hashlib.sha256(msgspec.json.encode([config, hashes])).hexdigest()[:16]
        for path in hashes:
            with (folder / path).open("rb") as source, self._writing(f"{name}/{path}") as target:
                shutil.copyfileobj(source, target)
        return Release(FORMAT_VERSION, name, config, hashes)

    def announce(self, release: Release) -> None:
        """Make it the current one, and delete the oldest."""
        before = self.current()
        others = [each for each in ([before.id, *before.earlier] if before else []) if each != release.id]
        with self._writing(CURRENT) as target:
            target.write(msgspec.json.encode(msgspec.structs.replace(release, earlier=others[: N_KEPT - 1])))
        for old in others[N_KEPT - 1 :]:
            with suppress(RerankError), self._opened() as (files, root):
                files.rm(f"{root}/{old}", recursive=True)

    def withdraw(self) -> None:
        with self._opened() as (files, root):
            files.rm(f"{root}/{CURRENT}")

    @contextmanager
    def _writing(self, name: str) -> Iterator[Any]:
        """The file takes its name only once it is whole."""
        with self._opened() as (files, root):
            path = f"{root}/{name}"
            if self._url.partition("://")[0] not in _BUCKETS:  # where this would make a misspelt bucket
                files.makedirs(path.rpartition("/")[0], exist_ok=True)
            with files.open(draft := f"{path}.{os.urandom(4).hex()}.part", "wb") as stream:
                yield stream
            files.mv(draft, path)

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, str]]:
        import fsspec  # which a server without releases need not wait for

        try:
            files, root = fsspec.core.url_to_fs(self._url)
            files.invalidate_cache()
            yield files, root.rstrip("/")
        except Exception as error:  # each backend has errors of its own
            cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            for secret in secrets_in(self._url):
                cause = cause.replace(secret, "...")
            raise RerankError(
                f"Cannot use the releases at {self.title}: {cause[:300]}. "
                "Check the address and the credentials."
            ) from None


def secrets_in(url: str) -> list[str]:
    """
    >>> secrets_in("ftp://ana:a%40b@host/models?sig=1")
    ['a%40b', 'a@b', 'sig=1']
    """
    try:
        parts = urlsplit(url)
    except ValueError:
        return [url]
    return list(dict.fromkeys(filter(None, [parts.password, unquote(parts.password or ""), parts.query])))


def stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not (path.is_absolute() or ".." in path.parts or {*name} & {*"\\:\0"})


def _hashes(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): _hash(path) for path in files}


def _hash(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
