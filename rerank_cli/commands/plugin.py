"""`rerank plugin`: the OpenSearch plugin."""

import shutil
from pathlib import Path

from cyclopts import App

from rerank_cli.output import JsonFlag, note, print_json, say

plugin_app = App(name="plugin", help="Build the OpenSearch plugin.")


@plugin_app.command
def build(*, opensearch_version: str = "3.5.0", out: Path = Path(), json: JsonFlag = False) -> None:
    """Build the plugin's zip for one OpenSearch version.

    Args:
        opensearch_version: The cluster's exact version, as `GET /` shows it.
        out: The file to write if it ends in .zip, or else the folder to write into.
    """
    from rerank_cli.local.plugin_build import build_plugin
    from rerank_server.core.files import replacing

    version = opensearch_version.removesuffix("-SNAPSHOT")
    archive = build_plugin(version)
    target = (out if out.suffix == ".zip" and not out.is_dir() else out / archive.name).resolve()
    with replacing(target) as draft:
        shutil.copyfile(archive, draft)
    if json:
        print_json({"out": str(target), "opensearch_version": version})
    else:
        say(str(target))
        note(f"On every node, run this and restart: bin/opensearch-plugin install --batch {target.as_uri()}")
