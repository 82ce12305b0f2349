"""OpenSearch in a container, with the plugin installed as the docs tell."""

import os
import re
import shlex
import shutil
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from docker.errors import DockerException
from opensearchpy import OpenSearch
from testcontainers.core.container import DockerContainer
from testcontainers.core.docker_client import DockerClient

from rerank_cli.local.home import SETTINGS
from rerank_cli.local.node import START_TIMEOUT_S
from rerank_cli.local.plugin_build import build_plugin
from rerank_cli.local.toolchain import OPENSEARCH_VERSION
from tests.cluster.nodes import QUICK_START

IMAGE_VARIABLE = "RERANK_TEST_IMAGE"
JVM_OPTIONS = ("-Xms1g", "-Xmx1g", "-XX:-AlwaysPreTouch", *QUICK_START)


class ContainerNode(NamedTuple):
    url: str
    log: Path


def wants_container():
    """The node calls the tests' servers on loopback, so the engine must share this machine's network."""
    if image := os.environ.get(IMAGE_VARIABLE):  # a named image never gives way to the local node
        return image != "none"
    if sys.platform != "linux":
        return False
    try:
        engine = DockerClient().client
        return (
            engine.api.base_url.startswith("http+docker://local") and engine.info()["Name"] == os.uname()[1]
        )
    except (DockerException, OSError):
        return False


@contextmanager
def container_opensearch():
    image = os.environ.get(IMAGE_VARIABLE) or f"opensearchproject/opensearch:{OPENSEARCH_VERSION}"
    options = shlex.join(f"-E{name}={str(value).lower()}" for name, value in SETTINGS.items())
    script = (
        "exec >>/shared/opensearch.log 2>&1; cd /usr/share/opensearch && rm -rf plugins/* && "
        f"bin/opensearch-plugin install --batch file:///shared/plugin.zip && exec bin/opensearch {options}"
    )
    with tempfile.TemporaryDirectory(prefix="rerank-container-") as private:
        (shared := Path(private) / "shared").mkdir()
        shutil.copyfile(build_plugin(), shared / "plugin.zip")
        (log := shared / "opensearch.log").touch()
        for path, mode in ((shared, 0o755), (shared / "plugin.zip", 0o644), (log, 0o666)):
            path.chmod(mode)
        container = (
            DockerContainer(image, network_mode="host", entrypoint=["bash", "-c", script])
            .with_env("OPENSEARCH_JAVA_OPTS", " ".join(JVM_OPTIONS))
            .with_volume_mapping(shared, "/shared", "rw,z")
        )
        with container:
            yield ContainerNode(_url_when_ready(container.get_wrapped_container(), log), log)


def _url_when_ready(running, log):
    deadline = time.monotonic() + START_TIMEOUT_S
    while not (found := re.search(r"HttpServerTransport.*publish_address \{(.+?)}", log.read_text())):
        running.reload()
        assert running.status != "exited" and time.monotonic() < deadline, log.read_text()[-4000:]
        time.sleep(0.25)
    OpenSearch(url := f"http://{found[1]}", timeout=60).cluster.health(params={"wait_for_status": "yellow"})
    return url
