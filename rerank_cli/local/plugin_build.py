"""Build the OpenSearch plugin, once for each state of its sources.

`python -m rerank_cli.local.plugin_build` also checks the Java format and runs the unit tests.
With `--format` it rewrites the Java sources instead.
"""

import hashlib
import re
import shutil
import sys
import tempfile
from pathlib import Path

from rerank_cli.local.maven import run_maven
from rerank_cli.local.toolchain import OPENSEARCH_VERSION, cache_dir, cache_lock
from rerank_cli.output import note
from rerank_server.core.errors import RerankError
from rerank_server.core.files import replacing

_SHIPPED_SOURCES = ("plugin/pom.xml", "plugin/src/main", "proto")
_TEST_SOURCES = ("plugin/src/test",)


def build_plugin(opensearch_version: str = OPENSEARCH_VERSION) -> Path:
    """Return the plugin's zip for one OpenSearch version. It lies in the cache: copy it, never change it."""
    if not re.fullmatch(r"(2\.19|3\.\d+)\.\d+", opensearch_version):
        raise RerankError(
            f'Cannot build for OpenSearch "{opensearch_version}". '
            f"Give the cluster's exact version, of 3.x or 2.19, such as {OPENSEARCH_VERSION}."
        )
    archive = _cached_zip(opensearch_version)
    if not archive.exists():
        with cache_lock("plugin"):
            if not archive.exists():
                note(f"Building the plugin for OpenSearch {opensearch_version}")
                _build(opensearch_version, archive, verify=False)
    return archive


def verify_plugin() -> None:
    """Build the plugin, run its unit tests and check its format, showing Maven's output."""
    with cache_lock("plugin"):
        _build(OPENSEARCH_VERSION, _cached_zip(OPENSEARCH_VERSION), verify=True)


def _build(version: str, archive: Path, *, verify: bool) -> None:
    root = _source_root()
    with tempfile.TemporaryDirectory(prefix="rerank-plugin-") as scratch:
        for name in _files(_SHIPPED_SOURCES + _TEST_SOURCES if verify else _SHIPPED_SOURCES):
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(root / name, scratch / name)
        project = Path(scratch) / "plugin"
        goal = ["verify"] if verify else ["package", "-Dmaven.test.skip=true"]
        run_maven(project, [*goal, f"-Dopensearch.version={version}"], show_output=verify)
        with replacing(archive) as draft:
            shutil.copyfile(project / "target" / archive.name, draft)


def _cached_zip(version: str) -> Path:
    root, digest = _source_root(), hashlib.sha256()
    for name in _files(_SHIPPED_SOURCES):
        digest.update(name.as_posix().encode() + hashlib.sha256((root / name).read_bytes()).digest())
    return cache_dir() / "plugin" / digest.hexdigest()[:16] / f"grpc-rerank-{version}.zip"


def _files(sources: tuple[str, ...]) -> list[Path]:
    root = _source_root()
    paths = (path for source in sources for path in (root / source, *(root / source).rglob("*")))
    return sorted(path.relative_to(root) for path in paths if path.is_file())


def _source_root() -> Path:
    """Return the folder that holds plugin/ and proto/, in a wheel or a checkout."""
    here = Path(__file__).resolve().parent
    for root in (here.parent.parent, here / "sources"):
        if all((root / source).exists() for source in _SHIPPED_SOURCES):
            return root
    raise RerankError(f"{here / 'sources'}: the plugin's sources are missing. Reinstall rerank-server.")


if __name__ == "__main__":
    try:
        if sys.argv[1:] == ["--format"]:
            run_maven(_source_root() / "plugin", ["--quiet", "spotless:apply"], show_output=True)
        elif sys.argv[1:]:
            sys.exit(__doc__)
        else:
            verify_plugin()
    except RerankError as error:
        sys.exit(f"Error: {error}")
