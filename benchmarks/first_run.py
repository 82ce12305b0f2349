"""A newcomer's first run on three indexes: the README's commands, with no edit to the generated config.

MSRD has its published mapping. SciFact and CMRC 2018 have the one that OpenSearch guesses.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
from opensearchpy import OpenSearch, helpers

from benchmarks.machine import cpu_name, print_table
from benchmarks.text_projects import RERANK, json_lines, ndcgs, run_in
from rerank_cli.local.node import local_opensearch


class Trial(NamedTuple):
    documents: list[dict[str, Any]]
    index_settings: dict[str, Any]
    training: list[object]
    testing: list[object]


def msrd(data: Path, _: Path) -> Trial:
    folder = data / "msrd"
    judgments = ["--judgments", folder / "movies-judgments.tsv.gz", "--split", folder / "split.tsv"]
    settings = json.loads(next(folder.glob("*settings.json")).read_bytes())
    return Trial(json_lines(folder / "movies-corpus.jsonl.gz"), settings, judgments, judgments)


def scifact(data: Path, _: Path) -> Trial:
    corpus, qrels = json_lines(data / "scifact" / "corpus.jsonl.gz"), data / "scifact" / "qrels"
    documents = [{"id": each["_id"], "title": each["title"], "text": each["text"]} for each in corpus]
    testing = ["--judgments", qrels / "test.tsv", "--among", "index"]
    return Trial(documents, {}, ["--judgments", qrels / "train.tsv"], testing)


def cmrc2018(data: Path, folder: Path) -> Trial:
    """A fifth of the paragraphs are held out with all of their questions."""
    articles = json.loads((data / "cmrc2018" / "cmrc2018_dev.json").read_bytes())["data"]
    paragraphs = [(article["title"], each) for article in articles for each in article["paragraphs"]]
    for name, is_held_out in {"train": False, "test": True}.items():
        rows = [
            {"query": asked["question"], "doc_id": each["id"], "grade": 1}
            for at, (_, each) in enumerate(paragraphs)
            for asked in each["qas"]
            if (at % 5 == 0) == is_held_out
        ]
        pl.DataFrame(rows).write_csv(folder / f"{name}.csv")
    documents = [{"id": each["id"], "title": title, "text": each["context"]} for title, each in paragraphs]
    return Trial(documents, {}, ["--judgments", "train.csv"], ["--judgments", "test.csv", "--among", "index"])


TRIALS: dict[str, Callable[[Path, Path], Trial]] = {"msrd": msrd, "scifact": scifact, "cmrc2018": cmrc2018}


def follow_the_readme(url: str, index: str, trial: Trial, folder: Path) -> tuple[object, ...]:
    client = OpenSearch(url, timeout=120)
    client.indices.create(index=index, body=trial.index_settings)
    actions = ({"_id": each["id"], "_source": each} for each in trial.documents)
    helpers.bulk(client, actions, index=index, refresh=True)
    started = time.monotonic()
    features = run_in(folder, "init", "--url", url, "--index", index)["features"]
    run_in(folder, "train", *trial.training)
    with subprocess.Popen([RERANK, "serve"], cwd=folder, stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            run_in(folder, "deploy")
            seconds = time.monotonic() - started
            run_in(folder, "check")
            found = run_in(folder, "evaluate", "--live", *trial.testing)
        finally:
            server.terminate()
    print(index, found["changes"], flush=True)
    before, after = (f"{value:.4f}" for value in ndcgs(found).values())
    return index, len(features), f"{seconds:.0f}", found["n_queries"], before, after


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="The folder of public sets.")
    parser.add_argument("--only", nargs="+", choices=TRIALS, default=list(TRIALS))
    options, rows = parser.parse_args(), []
    with local_opensearch() as node:
        for name in options.only:
            with tempfile.TemporaryDirectory() as folder:
                trial = TRIALS[name](options.data.resolve(), Path(folder))
                rows.append(follow_the_readme(node.url, name, trial, Path(folder)))
    print(cpu_name())
    print_table(["Index", "Features", "Seconds", "Held-out queries", "First stage", "Reranked"], rows)


if __name__ == "__main__":
    main()
