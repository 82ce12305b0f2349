"""MSRD: trees with text features through the live pipeline, DSSM, and distilled models.

Every setting here was chosen on the validation part.
"""

import time
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from benchmarks.machine import cpu_name, print_table
from benchmarks.public_data import folds_of
from benchmarks.text_projects import (
    CROSS_ENCODER,
    MINILM,
    Project,
    argument_parser,
    json_lines,
    ndcgs,
    project_of,
)
from rerank_cli.demo.collection import read_collection
from rerank_server import Reranker

TEXTS = {
    "title": ["title"],
    "plot": ["title", "overview"],
    "people": ["title", "director", "actors", "characters"],
}
COSINES = {
    f"{name}_{form}": {
        "text_model": MINILM,
        "fields": fields,
        "vectors": "films.npz",
        "max_tokens": 64,
        "feedback": form == "feedback",
    }
    for name, fields in TEXTS.items()
    for form in ("cosine", "feedback")
}
# The queries are variants around a thousand films, so free trees learn the films by heart.
TREES = (
    "--n-estimators 150 --learning-rate 0.1 --max-leaves 16 --n-thresholds 1 "
    "--min-samples-leaf 200 --max-features 0.3"
)
UNCONSTRAINED = ("year", "budget", "votes", "rating", "popularity", "query_terms", "title_terms")
# Only judged documents are ranked here, so random negatives would teach little. The folds keep a film's
# queries together, or a twin would know the answers to the queries that it scores for the trees.
TUNING = (
    "--learning-rate 7e-5 --n-negatives 9 --hard-share 1 --refresh-every 0 --frozen-layers 1 "
    "--folds 2 --split-by group"
)
N_DISTILLED = {"train": 1500, "validation": 200, "test": 1000}


def write_parts(folder: Path, work: Path) -> None:
    judgments = pl.read_csv(
        folder / "movies-judgments.tsv.gz", separator="\t", quote_char=None, infer_schema=False
    )
    split = pl.read_csv(folder / "split.tsv", separator="\t")
    table, part = judgments.join(split, on="query_id", maintain_order="left"), pl.col("split")
    table.write_csv(work / "all.csv")
    for name, chosen in {"learn": part != "test", "test": part == "test"}.items():
        table.filter(chosen).drop("split").write_csv(work / f"{name}.csv")
    sample = pl.concat([split.filter(part == name).sample(n, seed=0) for name, n in N_DISTILLED.items()])
    table.join(sample, on="query_id", how="semi", maintain_order="left").write_csv(work / "sample.csv")


def stack(project: Project, name: str, features: dict[str, Any], *method: str) -> dict[str, float]:
    project.configure(features=features, models={name: name})
    project.run("text", "embed")
    project.run_once(f"{name}.parquet", "features", "--judgments", "learn.csv")
    monotone = ",".join(f"{each}=1" for each in features if each not in UNCONSTRAINED)
    project.run(
        "train",
        "--data",
        f"{name}.parquet",
        "--test-share",
        0,
        "--monotone",
        monotone,
        *TREES.split(),
        *method,
    )
    with project.deployed():
        return ndcgs(project.run("evaluate", "--judgments", "test.csv", "--live"))


def tune(project: Project) -> None:
    if not (project.folder / "cross").exists():
        project.run(
            "text",
            "train",
            "--judgments",
            "all.csv",
            "--base",
            CROSS_ENCODER,
            "--fields",
            "title",
            *TUNING.split(),
            "--out",
            "cross",
        )


def measure(project: Project, part: str, lexical: dict[str, Any]) -> dict[str, float]:
    if part == "pretrained":
        return stack(project, part, lexical | COSINES)
    if part == "dssm":
        trained = project.run(
            "text", "train", "--judgments", "all.csv", "--base", "dssm", "--fields", "title", "--out", "dssm"
        )
        return ndcgs(trained["metrics"]["test"])
    tune(project)
    if part == "tuned":
        cross = {"text_model": "cross", "fields": ["title"]}
        return stack(project, part, lexical | COSINES | {"cross": cross}, "--method", "hybrid", "--attention")
    project.configure(features=lexical, models={})
    found = {}
    for name, student in {"bi-encoder": MINILM, "trees": "trees"}.items():
        taught = project.run(
            "text",
            "distil",
            "--judgments",
            "sample.csv",
            "--teacher",
            "cross",
            "--student",
            student,
            "--out",
            name,
        )
        found |= {
            name if key == "model" else key: value for key, value in ndcgs(taught["metrics"]["test"]).items()
        }
        print(name, "on validation, before and after:", taught["history"])
    return found


def time_students(data: Path, work: Path) -> None:
    """In process, for new queries. The trees get their features ready-made, as from the shard."""
    ((_, _, test),) = folds_of(data, "msrd")
    titles = {film["id"]: film["title"] for film in json_lines(data / "msrd" / "movies-corpus.jsonl.gz")}
    reranker = Reranker({name: work / name for name in ("cross", "bi-encoder", "trees")})
    lists = np.split(np.arange(test.n_rows), test.offsets[1:-1])[:300]
    hits = [[{"title": titles[doc_id]} for doc_id in test.doc_ids[rows]] for rows in lists]
    reranker.warm_up()
    for documents in hits:
        reranker.rerank("", documents, model="bi-encoder")
    seconds = dict.fromkeys(reranker.models, 0.0)
    for name in seconds:
        started = time.perf_counter()
        for query, rows, documents in zip(test.queries, lists, hits, strict=False):
            reranker.rerank(
                query, documents, features=test.features[rows] if name == "trees" else None, model=name
            )
        seconds[name] = time.perf_counter() - started
    print(cpu_name())
    rows = (
        (name, f"{1000 * each / len(hits):.2f}", f"{each / seconds['cross']:.3f}")
        for name, each in seconds.items()
    )
    print_table(["Model", "Mean ms", "Share of the teacher's"], rows)


def main() -> None:
    parser, parts = (
        argument_parser(__doc__, "text-msrd"),
        ["pretrained", "tuned", "dssm", "distilled", "timing"],
    )
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    if wanted := [part for part in options.only if part != "timing"]:
        films = read_collection(options.data / "msrd")
        with project_of(films, options.work, 24) as project:
            write_parts(options.data / "msrd", options.work)
            for part in wanted:
                found = measure(project, part, films.config["features"])
                print_table([part, "NDCG@10"], ((name, f"{value:.4f}") for name, value in found.items()))
    if "timing" in options.only:
        time_students(options.data, options.work)


if __name__ == "__main__":
    main()
