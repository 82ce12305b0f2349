import subprocess
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[2]
PLACES = {
    "rerank_server/": "rerank_server/",
    "rerank_cli/": "rerank_cli/",
    "trainer/rerank_trainer/": "rerank_trainer/",
    "plugin/pom.xml": "rerank_cli/local/sources/plugin/pom.xml",
    "plugin/src/main/": "rerank_cli/local/sources/plugin/src/main/",
    "proto/": "rerank_cli/local/sources/proto/",
}


def test_the_wheel_carries_the_packages_whole_and_the_plugins_sources(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    names = set(zipfile.ZipFile(wheel).namelist())
    for source, target in PLACES.items():
        files = subprocess.check_output(["git", "ls-files", source], cwd=ROOT, text=True).splitlines()
        assert files and {name.replace(source, target, 1) for name in files} <= names
    assert {"rerank_server/py.typed", "rerank_trainer/py.typed"} <= names
