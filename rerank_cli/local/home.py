"""Lay out the home folder of a throwaway node."""

import json
import os
import shutil
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rerank_cli.local.sharing import mirror
from rerank_cli.local.toolchain import OPENSEARCH_VERSION

WRITABLE_FOLDERS = ("config", "data", "logs", "tmp")

# Each module lengthens the start, so only those that searching and indexing use are loaded.
_MODULES = (
    "analysis-common",
    "lang-mustache",
    "lang-painless",
    "mapper-extras",
    "parent-join",
    "rank-eval",
    "reindex",
    "search-pipeline-common",
    "transport-netty4",
)

SETTINGS = {
    "cluster.name": "rerank-local",
    "node.name": "local",
    "discovery.type": "single-node",
    "network.host": "127.0.0.1",
    # The system picks the ports and the node writes them to logs/, so nobody can take one in between.
    "http.port": 0,
    "transport.port": 0,
    "node.portsfile": True,
    # A nearly full laptop disk would otherwise block writes.
    "cluster.routing.allocation.disk.threshold_enabled": False,
    # That breaker counts garbage as used, and only G1 is asked to collect before it trips.
    "indices.breaker.total.use_real_memory": False,
}

_LOGGING = """\
status = error
appender.console.type = Console
appender.console.name = console
appender.console.layout.type = PatternLayout
appender.console.layout.pattern = [%d{ISO8601}][%-5p][%c{1.}] [%node_name]%marker %m%n
rootLogger.level = info
rootLogger.appenderRef.console.ref = console
"""


@dataclass(frozen=True)
class NodeSpec:
    """How a node differs from the demo's. `modules`, `plugins` (zips) and `config_files` are additions."""

    version: str = OPENSEARCH_VERSION
    settings: Mapping[str, object] = field(default_factory=dict)
    modules: Sequence[str] = ()
    plugins: Sequence[Path] = ()
    config_files: Sequence[Path] = ()
    jvm_options: Sequence[str] = ()
    has_our_plugin: bool = True


def lay_out_home(home: Path, distribution: Path, plugin_zip: Path, spec: NodeSpec) -> None:
    """Fill `home` with the engine, the plugin and the settings. Any user can read them."""
    for folder in ("", "bin", "extensions", "modules", "plugins", *WRITABLE_FOLDERS):
        (home / folder).mkdir()
        (home / folder).chmod(0o755)
    for folder in ("lib", "agent", *(f"modules/{module}" for module in (*_MODULES, *spec.modules))):
        if (distribution / folder).exists():  # 2.19 has no agent
            mirror(distribution / folder, home / folder, skip={"tools"})

    for plugin in (*[plugin_zip] * spec.has_our_plugin, *spec.plugins):
        with zipfile.ZipFile(plugin) as archive:
            archive.extractall(home / "plugins" / plugin.stem)
    for path in spec.config_files:
        (shutil.copytree if path.is_dir() else shutil.copyfile)(path, home / "config" / path.name)
    (home / "config" / "opensearch.yml").write_text(json.dumps({**SETTINGS, **spec.settings}))
    (home / "config" / "log4j2.properties").write_text(_LOGGING)
    for path in (*(home / "plugins").rglob("*"), *(home / "config").rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)


def hand_over(home: Path, uid: int, gid: int) -> None:
    """Give a user the folders that the node writes to, and no others."""
    for folder in WRITABLE_FOLDERS:
        os.chown(home / folder, uid, gid)
