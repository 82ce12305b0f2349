"""Start and stop a real OpenSearch node that has the plugin."""

import os
import shlex
import shutil
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rerank_cli.local.home import NodeSpec, hand_over, lay_out_home
from rerank_cli.local.plugin_build import build_plugin
from rerank_cli.local.sharing import is_root, mirror, open_to_all
from rerank_cli.local.toolchain import Jdk, find_jdk, find_opensearch
from rerank_server.core.errors import RerankError

START_TIMEOUT_S = 180
STOP_TIMEOUT_S = 10

# What bin/opensearch works out with four more JVMs, less the pre-touching and the collector's log.
_JVM_OPTIONS = (
    "-Xms1g",
    "-Xmx1g",
    "-Xss1m",
    "-XX:+UseParallelGC",
    "-XX:-UsePerfData",
    "-XX:MaxDirectMemorySize=512m",
    "-XX:ErrorFile=logs/crash.log",
    "--add-opens=java.base/java.nio=ALL-UNNAMED",
    "-Dfile.encoding=UTF-8",
    "-Dio.netty.allocator.numDirectArenas=0",
    "-Dio.netty.noKeySetOptimization=true",
    "-Dio.netty.noUnsafe=true",
    "-Dio.netty.recycler.maxCapacityPerThread=0",
    "-Djava.awt.headless=true",
    "-Djna.nosys=true",
    "-Dlog4j.shutdownHookEnabled=false",
    "-Dlog4j2.disable.jmx=true",
    "-Dopensearch.bundled_jdk=false",
    "-Dopensearch.distribution.type=tar",
    "-Dorg.apache.lucene.store.MMapDirectory.sharedArenaMaxPermits=1",
)
_JVM_OPTIONS_BY_MAJOR = {
    "2": ("-Djava.security.manager=allow", "-Djava.locale.providers=SPI,COMPAT"),
    "3": ("-javaagent:agent/opensearch-agent.jar", "-Djava.locale.providers=SPI,CLDR"),
}

# Reads the JVM's id, and then a line that says it has stopped. End of input before that means we were killed.
_WATCHDOG = 'if read pid && ! read stopped; then kill -9 "$pid"; sleep 1; fi; rm -rf "$1"'


@dataclass(frozen=True)
class LocalNode:
    url: str
    pid: int
    log: Path  # gone once the node has stopped, as is the next
    home: Path


@contextmanager
def local_opensearch(spec: NodeSpec | None = None) -> Iterator[LocalNode]:
    """Run a node on loopback for the length of the block, and then remove it with its data.

    OPENSEARCH_JAVA_OPTS adds options for its JVM, such as `-Xmx4g`.
    """
    if os.name != "posix":
        raise RerankError("The local OpenSearch runs on Linux and macOS. On Windows, use WSL.")
    spec = spec or NodeSpec()
    plugin_zip, distribution, jdk = build_plugin(spec.version), find_opensearch(spec.version), find_jdk()
    with _scratch_folder() as (scratch, tell_watchdog):
        home, log = scratch / "opensearch", scratch / "opensearch.log"
        try:
            lay_out_home(home, distribution, plugin_zip, spec)
            process = _launch(home, _reachable_java(jdk, scratch), log, spec)
        except OSError as error:
            raise RerankError(
                f"Cannot start OpenSearch in {scratch}: {error}. Set TMPDIR to try another folder."
            ) from error
        try:
            tell_watchdog(str(process.pid))
            yield LocalNode(_wait_until_ready(process, home, log), process.pid, log, home)
        finally:
            _stop(process)
            tell_watchdog("stopped")


@contextmanager
def _scratch_folder() -> Iterator[tuple[Path, Callable[[str], None]]]:
    """Yield a folder, and a line to the shell that clears it and the JVM away however this process ends."""
    scratch = Path(tempfile.mkdtemp(prefix="rerank-opensearch-", dir=_scratch_parent())).resolve()
    try:
        if is_root():
            scratch.chmod(0o755)
        with subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "rerank-watchdog", scratch],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath},
            start_new_session=True,
        ) as watchdog:

            def tell(line: str) -> None:
                assert watchdog.stdin is not None
                with suppress(BrokenPipeError):
                    watchdog.stdin.write(f"{line}\n".encode())

            yield scratch, tell
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _scratch_parent() -> Path | None:
    """Under root, pick a folder that another user can reach, and run a JDK from."""
    if not is_root():
        return None
    no_exec = getattr(os, "ST_NOEXEC", 0)
    for name in (tempfile.gettempdir(), "/tmp", "/var/tmp"):
        folder = Path(name).resolve()
        if folder.is_dir() and open_to_all(folder) and not os.statvfs(folder).f_flag & no_exec:
            return folder
    raise RerankError(
        "OpenSearch refuses to run as root, and no temporary folder lets another user run it. "
        "Set TMPDIR to one that does, or run as an ordinary user."
    )


def _reachable_java(jdk: Jdk, scratch: Path) -> Path:
    """Return a `java` that the node's user can run. Root's cache is usually closed to it."""
    if not is_root() or open_to_all(jdk.home):
        return jdk.java
    mirror(jdk.tree, scratch / "jdk", skip={"jmods", "legal", "man", "include"})
    return scratch / "jdk" / jdk.java.relative_to(jdk.tree)


def _launch(home: Path, java: Path, log: Path, spec: NodeSpec) -> subprocess.Popen[bytes]:
    account: dict[str, Any] = {}
    if is_root():
        uid, gid = _nobody()
        hand_over(home, uid, gid)
        account = {"user": uid, "group": gid, "extra_groups": []}
    command = [
        str(java),
        *_JVM_OPTIONS,
        *_JVM_OPTIONS_BY_MAJOR[spec.version.partition(".")[0]],
        *spec.jvm_options,
        f"-Djava.io.tmpdir={home / 'tmp'}",
        f"-Dopensearch.path.home={home}",
        f"-Dopensearch.path.conf={home / 'config'}",
        *shlex.split(os.environ.get("OPENSEARCH_JAVA_OPTS", "")),
        *("-cp", str(home / "lib" / "*")),
        "org.opensearch.bootstrap.OpenSearch",
    ]
    with log.open("wb") as output:
        return subprocess.Popen(
            command,
            cwd=home,
            env={"PATH": os.defpath, "LC_ALL": "C.UTF-8"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C reaches us alone, so that we stop things in order
            **account,
        )


def _nobody() -> tuple[int, int]:
    import pwd

    try:
        entry = pwd.getpwnam("nobody")
    except KeyError:
        return 65534, 65534
    return entry.pw_uid, entry.pw_gid


def _wait_until_ready(process: subprocess.Popen[bytes], home: Path, log: Path) -> str:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + START_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            url = f"http://{(home / 'logs' / 'http.ports').read_text().split()[0]}"
            direct.open(f"{url}/_cluster/health?wait_for_status=yellow&timeout=1s", timeout=5).close()
            return url
        time.sleep(0.05)
    what = (
        f"was not ready after {START_TIMEOUT_S} s"
        if process.returncode is None
        else f"exited with status {process.returncode} while starting"
    )
    lines = [line for line in log.read_text(errors="replace").splitlines() if not line.startswith("\tat ")]
    raise RerankError("\n".join([f"OpenSearch {what}. Its log ends:", *lines[-20:]]))


def _stop(process: subprocess.Popen[bytes]) -> None:
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_TIMEOUT_S)
    finally:
        process.kill()
        process.wait()
