"""What the text benchmarks share: a public set in a real OpenSearch, worked on by the `rerank` commands."""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.machine import cache_folder
from rerank_cli.demo.collection import Collection
from rerank_cli.demo.run import indexed
from rerank_server import Reranker
from rerank_server.config import load_config
from rerank_server.transport.grpc_server import serving
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.pipeline import deploy, try_search

RERANK = str(Path(sys.executable).with_name("rerank"))
MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def argument_parser(description: str | None, name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="The folder of public sets.")
    parser.add_argument(
        "--work", type=Path, default=cache_folder() / name, help="Keeps models and vectors for later runs."
    )
    return parser


def json_lines(path: Path) -> list[dict[str, Any]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
        return list(map(json.loads, lines))


def run_in(folder: Path, *arguments: object) -> dict[str, Any]:
    print("rerank", *arguments, file=sys.stderr, flush=True)
    command = [RERANK, *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)


class Project:
    """A folder with a rerank.yaml."""

    def __init__(self, folder: Path, written: dict[str, Any]) -> None:
        self.folder, self.written = folder, written
        self.configure()

    def configure(self, **sections: Any) -> None:
        self.written |= sections
        (self.folder / "rerank.yaml").write_text(json.dumps(self.written, indent=1))

    def run(self, *arguments: object) -> dict[str, Any]:
        return run_in(self.folder, *arguments)

    def run_once(self, out: str, *arguments: object) -> dict[str, Any]:
        """Run a command that writes `out`, unless an earlier run has. Returns its result."""
        if not (result := self.folder / f"{out}.json").exists():
            result.write_text(json.dumps(self.run(*arguments, "--out", out)))
        return json.loads(result.read_text())

    @contextmanager
    def deployed(self) -> Iterator[None]:
        config = load_config(self.folder / "rerank.yaml")
        with serving(Reranker.from_config(config)) as address:
            deploy(cluster := Cluster(config), config, address)
            try_search(cluster, config)
            yield


@contextmanager
def project_of(collection: Collection, folder: Path, window: int) -> Iterator[Project]:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, indexed(collection, Path(scratch)) as config:
        cluster = {"url": config.require("opensearch").url, "index": collection.index}
        # Quality is measured here, so no deadline may cut a list short.
        pipeline = {"window": window, "timeout_ms": 60_000}
        yield Project(folder, {"opensearch": cluster, "pipeline": pipeline, **collection.config})


def ndcgs(evaluation: dict[str, Any]) -> dict[str, float]:
    """Return each ranker's NDCG@10, from the result of `rerank evaluate`."""
    return {name: metrics["ndcg@10"] for name, metrics in evaluation["rankers"].items()}
