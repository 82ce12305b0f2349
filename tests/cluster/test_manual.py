"""Runs what the README and the tutorial show, block by block, with free ports and an index of its own."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import rerank_server
import rerank_trainer
from rerank_cli.app import create_app
from tests.cluster.shop_index import make_shop
from tests.waiting import free_port

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def follow(text, url, index, folder):
    """Return each command with what it printed."""
    client, printed, grpc_port = make_shop(url, index, folder), [], free_port()
    ours = {
        "http://localhost:9200": url,
        "8080": str(free_port()),
        "products": index,
        "--web": "--web --port 0",
    }
    text = re.sub("|".join(ours), lambda found: ours[found[0]], text)

    def add_to_config(lines):
        with (folder / "rerank.yaml").open("a") as config:
            config.write(lines)

    def run(command):
        options = {"cwd": folder, "env": ENVIRONMENT, "stdout": subprocess.PIPE, "text": True}
        if command.endswith("# leave this running"):
            process = running.enter_context(subprocess.Popen(["bash", "-c", f"exec {command}"], **options))
            running.callback(process.terminate)
            output = process.stdout.readline()
            assert output, command
            return output
        output = subprocess.run(["bash", "-c", command], check=True, **options).stdout
        if command.startswith("rerank init"):  # a busy test machine can miss the default deadline
            add_to_config(f"server: {{grpc_port: {grpc_port}}}\npipeline: {{timeout_ms: 9000}}\n")
        return output

    with ExitStack() as running:
        for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
            if language == "yaml":
                add_to_config(block)
            elif language == "json":
                request, body = block.split("\n", 1)
                printed.append((request, client.transport.perform_request(*request.split(), body=body)))
            else:
                assert language == "sh"
                commands = re.split(r"\n(?=\S)", block.strip())
                printed += [(command, run(command)) for command in commands if not command.startswith("pip ")]
    return printed


def test_the_readmes_steps_end_in_a_reranked_search(opensearch, tmp_path):
    section = re.search(r"## On your own index(.*?)\n## ", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    *_, (_, reply) = follow(section[1], opensearch.url, "readme", tmp_path)
    assert reply["ext"]["grpc_rerank"]["model"] == "ltr"


def test_the_tutorial_ends_in_an_experiment_that_saw_its_click_and_is_rolled_back(opensearch, tmp_path):
    printed = follow((ROOT / "docs" / "tutorial.md").read_text("utf-8"), opensearch.url, "tutorial", tmp_path)
    first, second, stored = (json.loads(output) for command, output in printed if command.startswith("curl"))
    assert first["ext"]["grpc_rerank"]["reranked"] is True
    assert second["ext"]["grpc_rerank"]["arm"] in ("before", "model", "learned")
    assert stored == {"n_stored": 1}
    assert {"report.html", "experiment.html"} <= {path.name for path in tmp_path.iterdir()}
    assert "experiment:" not in (tmp_path / "rerank.yaml").read_text()


@pytest.mark.parametrize(
    "path", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda each: each.name
)
def test_every_link_leads_somewhere(path):
    for target, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text("utf-8")):
        found = path.parent / target if target else path
        assert found.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", found.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_reference_names_every_command_and_public_name():
    text = (ROOT / "docs" / "reference.md").read_text("utf-8")
    app = create_app()
    for verb in (name for name in app if not name.startswith("-")):
        (row,) = (line for line in text.splitlines() if f"`rerank {verb}`" in line)
        assert all(f"`{name}`" in row for name in app[verb] if not name.startswith("-")), verb
    assert all(f"`{name}`" in text for name in (*rerank_server.__all__, *rerank_trainer.__all__))
