"""SciFact: BM25's top 100, reranked by the cross-encoder and by trees on text features."""

from pathlib import Path

import polars as pl

from benchmarks.machine import print_table
from benchmarks.text_projects import CROSS_ENCODER, E5, MINILM, argument_parser, json_lines, ndcgs, project_of
from rerank_cli.demo.collection import Collection

FIELDS, QUERY = ["title", "text"], "{{query}}"
SIGNALS = {
    "first_stage": {"first_stage": "score"},
    "title_bm25": {"query": {"match": {"title": QUERY}}},
    "text_bm25": {"query": {"match": {"text": QUERY}}},
    "query_in_text": {"overlap": "text"},
    "e5": {"text_model": E5, "fields": FIELDS, "vectors": "e5.npz"},
    "minilm": {"text_model": MINILM, "fields": FIELDS, "vectors": "minilm.npz"},
}
# BM25 and cosines have another scale for each claim.
FEATURES = SIGNALS | {f"{name}_z": {"relative": name, "form": "z_score"} for name in SIGNALS}


def collection_of(folder: Path, work: Path) -> Collection:
    """The first stage is BEIR's own query. Writes train.csv and test.csv."""
    work.mkdir(parents=True, exist_ok=True)
    claims = {each["_id"]: each["text"] for each in json_lines(folder / "queries.jsonl")}
    for part in ("train", "test"):
        table = pl.read_csv(folder / "qrels" / f"{part}.tsv", separator="\t", infer_schema=False)
        query = pl.col("query-id").replace_strict(claims)
        table.select(query_id="query-id", query=query, doc_id="corpus-id", grade="score").write_csv(
            work / f"{part}.csv"
        )
    documents = [
        {"id": each["_id"], **{name: each[name] for name in FIELDS}}
        for each in json_lines(folder / "corpus.jsonl.gz")
    ]
    mappings = {"properties": {name: {"type": "text", "analyzer": "english"} for name in FIELDS}}
    first_stage = {"multi_match": {"query": QUERY, "fields": FIELDS, "tie_breaker": 0.5}}
    return Collection(
        "scifact",
        "",
        {"mappings": mappings},
        documents,
        work / "train.csv",
        None,
        {"first_stage": first_stage},
    )


def main() -> None:
    parser = argument_parser(__doc__, "scifact")
    parser.add_argument("--only", choices=("cross-encoder", "stack"))
    options, found = parser.parse_args(), {}
    test = ("evaluate", "--judgments", "test.csv", "--convention", "trec_eval")
    with project_of(collection_of(options.data / "scifact", options.work), options.work, 100) as project:
        if options.only != "stack":
            project.configure(models={"cross-encoder": {"text_model": CROSS_ENCODER, "fields": FIELDS}})
            found |= ndcgs(project.run(*test))
        if options.only != "cross-encoder":
            project.configure(features=FEATURES, models={"stack": "stack"})
            project.run("text", "embed")
            project.run_once("train.parquet", "features", "--judgments", "train.csv")
            monotone = ",".join(f"{name}=1" for name in FEATURES)
            project.run("train", "--data", "train.parquet", "--test-share", 0, "--monotone", monotone)
            with project.deployed():
                found |= ndcgs(project.run(*test, "--live", "--among", "index"))
    print_table(["Ranker", "NDCG@10"], ((name, f"{value:.4f}") for name, value in found.items()))


if __name__ == "__main__":
    main()
