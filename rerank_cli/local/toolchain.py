"""Find OpenSearch, a JDK and Maven, installing from conda-forge whatever the machine lacks."""

import asyncio
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_dir

from rerank_cli.local.sharing import is_root, open_to_all
from rerank_cli.output import note
from rerank_server.core.errors import RerankError

OPENSEARCH_VERSION = "3.5.0"
JAVA_VERSION = 21
OLDEST_MAVEN = (3, 8)


@dataclass(frozen=True)
class Jdk:
    home: Path
    tree: Path  # holds `home` and the native libraries that it loads by relative path

    @property
    def java(self) -> Path:
        return self.home / "bin" / "java"


def cache_dir() -> Path:
    return Path(user_cache_dir("rerank-server")).resolve()


@contextmanager
def cache_lock(name: str) -> Iterator[None]:
    """Keep other processes away from one part of the cache."""
    try:
        (cache_dir() / "locks").mkdir(parents=True, exist_ok=True)
        with FileLock(cache_dir() / "locks" / name):
            yield
    except OSError as error:
        raise RerankError(
            f"{cache_dir()}: cannot use the cache: {error}. Set XDG_CACHE_HOME to a writable folder."
        ) from error


def find_opensearch(version: str = OPENSEARCH_VERSION) -> Path:
    """Return the home folder of the OpenSearch distribution, which must be left unchanged."""
    return _installed("opensearch", version) / "libexec" / "opensearch"


def find_jdk() -> Jdk:
    javac = shutil.which("javac")
    for candidate in (os.environ.get("JAVA_HOME"), javac and Path(javac).resolve().parent.parent):
        if candidate and _is_usable_jdk(home := Path(candidate).resolve()):
            return Jdk(home=home, tree=home)
    libraries = _installed("openjdk", str(JAVA_VERSION), with_dependencies=True) / "lib"
    return Jdk(home=libraries / "jvm", tree=libraries)


def find_maven(jdk: Jdk) -> Path:
    """Return the `mvn` program."""
    if mvn := shutil.which("mvn"):
        environment = {**os.environ, "JAVA_HOME": str(jdk.home)}
        banner = subprocess.run([mvn, "-B", "--version"], env=environment, capture_output=True, text=True)
        version = re.search(r"Apache Maven (\d+)\.(\d+)", banner.stdout)
        if version and tuple(map(int, version.groups())) >= OLDEST_MAVEN:
            return Path(mvn)
    return _installed("maven", "3.9") / "opt" / "maven" / "bin" / "mvn"


def _is_usable_jdk(home: Path) -> bool:
    release = home / "release"
    return (
        (home / "bin" / "javac").exists()
        and release.is_file()
        and re.search(rf'^JAVA_VERSION="{JAVA_VERSION}\b', release.read_text(), re.MULTILINE) is not None
        and (not is_root() or open_to_all(home))
    )


def _installed(package: str, version: str, *, with_dependencies: bool = False) -> Path:
    """Return the folder in which a conda-forge package is installed."""
    prefix = cache_dir() / "tools" / f"{package}-{version}"
    # Packages have their folder's name written into them, so a mark stands in for an atomic rename.
    complete = prefix / ".complete"
    if complete.exists():
        return prefix
    with cache_lock("tools"):
        if not complete.exists():
            note(f"Installing {package} {version} from conda-forge into {prefix}")
            shutil.rmtree(prefix, ignore_errors=True)
            try:
                asyncio.run(_install(package, version, prefix, with_dependencies))
            except Exception as error:  # rattler's errors share no other base class
                raise RerankError(
                    f"Cannot install {package} {version} from conda-forge: {str(error).strip()}\n"
                    "Check the network and the free disk space. Behind a proxy, set HTTPS_PROXY, "
                    "and SSL_CERT_FILE if it has its own certificate authority."
                ) from error
            complete.touch()
    return prefix


async def _install(package: str, version: str, prefix: Path, with_dependencies: bool) -> None:
    import rattler

    client = rattler.Client([rattler.networking.RetryMiddleware(3)])
    records = await rattler.solve(
        ["conda-forge"],
        [f"{package}={version}"],
        gateway=rattler.Gateway(cache_dir=cache_dir() / "conda" / "repodata", client=client),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        [record for record in records if with_dependencies or record.name.normalized == package],
        prefix,
        cache_dir=cache_dir() / "conda" / "packages",
        client=client,
        show_progress=False,
    )
