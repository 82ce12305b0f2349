"""The local node, its toolchain and `rerank plugin build`."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
from opensearchpy import OpenSearch

from rerank_cli.commands.plugin import build
from rerank_cli.local import plugin_build, toolchain
from rerank_cli.local.node import local_opensearch
from rerank_cli.local.sharing import is_root, mirror
from rerank_server.core.errors import RerankError
from tests.waiting import eventually, is_running

# Holds a real JVM, without waiting for it to be ready.
HOLD_A_NODE = """
import signal, time
from rerank_cli.local import node
signal.signal(signal.SIGINT, signal.default_int_handler)
node._wait_until_ready = lambda *arguments: ""
with node.local_opensearch() as running:
    print(running.pid, running.log.parent, flush=True)
    time.sleep(60)
"""


def test_the_node_has_the_plugin_and_listens_on_loopback_alone(secured):
    (node,) = OpenSearch(secured.url, timeout=60).nodes.info()["nodes"].values()
    assert node["version"].startswith("2.19.1")
    assert "grpc-rerank" in [plugin["name"] for plugin in node["plugins"]]
    assert [f"http://{address}" for address in node["http"]["bound_address"]] == [secured.url]
    assert [address.split(":")[0] for address in node["transport"]["bound_address"]] == ["127.0.0.1"]


def test_the_plugin_warms_up_without_a_server(opensearch, secured):
    for node in (opensearch, secured):
        eventually(lambda log=node.log: "warmed up" in log.read_text())
        assert "gRPC is warmed up" in node.log.read_text()


@pytest.mark.skipif(not is_root(), reason="only root hands the node to another user")
def test_under_root_the_node_owns_its_data_and_nothing_that_is_cached(secured):
    home = secured.home
    assert (home / "logs" / "http.ports").stat().st_uid != 0
    for path in (home / "lib", *(home / "lib").iterdir()):
        assert (path.stat().st_uid, path.stat().st_mode & 0o002) == (0, 0)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_nothing_is_left_behind_when_python_is_stopped(how):
    command = [sys.executable, "-c", HOLD_A_NODE]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as holder:
        pid, scratch = holder.stdout.readline().strip().split(maxsplit=1)
        assert is_running(pid)
        assert Path(scratch).is_dir()
        holder.send_signal(how)
    deadline = time.monotonic() + 20
    while (is_running(pid) or Path(scratch).exists()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(pid)
    assert not Path(scratch).exists()


def test_a_failed_start_shows_the_end_of_the_log(monkeypatch):
    monkeypatch.setenv("OPENSEARCH_JAVA_OPTS", "-Xmistake")
    with pytest.raises(RerankError, match=r"(?s)exited with status 1.*-Xmistake"), local_opensearch():
        pass


def test_a_mirror_is_readable_by_all_and_leaves_a_private_source_private(tmp_path):
    source = tmp_path / "source"
    (source / "skipped").mkdir(parents=True)
    modes = {"shared": 0o644, "private": 0o600, "program": 0o700, "open": 0o666}
    for name, mode in modes.items():
        (source / name).write_text(name)
        (source / name).chmod(mode)

    mirror(source, tmp_path / "mirror", skip={"skipped"})

    mirrored = {path.read_text(): path.stat().st_mode & 0o777 for path in (tmp_path / "mirror").iterdir()}
    assert mirrored == {"shared": 0o644, "private": 0o644, "program": 0o755, "open": 0o644}
    assert {name: (source / name).stat().st_mode & 0o777 for name in modes} == modes


def test_an_interrupted_install_is_done_again_from_nothing(tmp_path, monkeypatch):
    attempts = []

    async def install(package, version, prefix, with_dependencies):
        attempts.append(prefix)
        prefix.mkdir(parents=True)
        if len(attempts) == 1:
            raise ConnectionError("the line dropped")

    monkeypatch.setattr(toolchain, "cache_dir", lambda: tmp_path)
    monkeypatch.setattr(toolchain, "_install", install)
    with pytest.raises(RerankError, match=r"Cannot install opensearch 3\.5\.0.*the line dropped"):
        toolchain.find_opensearch()
    assert toolchain.find_opensearch() == toolchain.find_opensearch()
    assert len(attempts) == 2


def test_the_machines_jdk_is_used_only_if_it_is_version_21(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "javac").touch()
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", os.devnull)
    monkeypatch.setattr(toolchain, "is_root", lambda: False)
    monkeypatch.setattr(toolchain, "_installed", lambda *names, **options: Path("/installed"))
    for version, home in (("21.0.2", tmp_path.resolve()), ("17.0.15", Path("/installed/lib/jvm"))):
        (tmp_path / "release").write_text(f'IMPLEMENTOR="x"\nJAVA_VERSION="{version}"\n')
        assert toolchain.find_jdk().home == home


def test_the_plugin_is_built_again_only_when_its_sources_or_the_version_change(tmp_path, monkeypatch):
    builds = []

    def maven(project, arguments, show_output):
        builds.append(version := arguments[-1].removeprefix("-Dopensearch.version="))
        (project / "target").mkdir()
        (project / "target" / f"grpc-rerank-{version}.zip").touch()

    for folder in ("plugin", "proto"):
        shutil.copytree(plugin_build._source_root() / folder, tmp_path / folder)
    for module in (toolchain, plugin_build):
        monkeypatch.setattr(module, "cache_dir", lambda: tmp_path / "cache")
    monkeypatch.setattr(plugin_build, "_source_root", lambda: tmp_path)
    monkeypatch.setattr(plugin_build, "run_maven", maven)

    for version in ("3.5.0", "3.5.0", "3.4.0"):
        plugin_build.build_plugin(version)
    next((tmp_path / "proto").rglob("*.proto")).write_text("changed")
    plugin_build.build_plugin()
    assert builds == ["3.5.0", "3.4.0", "3.5.0"]


def test_plugin_build_writes_a_zip_for_the_version(tmp_path, capsys):
    build(out=tmp_path / "dist", json=True)
    path = Path(json.loads(capsys.readouterr().out)["out"])
    assert path == tmp_path.resolve() / "dist" / "grpc-rerank-3.5.0.zip"
    with zipfile.ZipFile(path) as archive:
        assert "opensearch.version=3.5.0" in archive.read("plugin-descriptor.properties").decode()
        assert "plugin-security.policy" in archive.namelist()


@pytest.mark.parametrize("version", ["3.5", "2.18.0", "../3.5.0"])
def test_plugin_build_refuses_other_versions(tmp_path, version):
    with pytest.raises(RerankError, match="exact version"):
        build(opensearch_version=version, out=tmp_path)
    assert list(tmp_path.iterdir()) == []
