"""Text models beside sentence-transformers, on one thread, on MSRD's films.

Every request has a new query, so a cross-encoder finds nothing in a cache. Ours is timed through HTTP.
"""

import http.client
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from benchmarks.machine import cpu_name, print_table
from benchmarks.public_data import folds_of
from benchmarks.text_projects import CROSS_ENCODER, MINILM, RERANK, argument_parser, json_lines
from rerank_server import Reranker
from rerank_server.core.model_store import save_model
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.gains import Gain
from rerank_trainer.evaluation.offline import mean_metrics, rank_rows
from rerank_trainer.lambdamart.training import train_lambdamart

ONE_THREAD = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
WORKER = Path(__file__).with_name("text_speed_worker.py")
BACK_ENDS = ("onnx", "onnx-int8", "openvino")

Call = Callable[[dict[str, Any]], tuple[float, Any]]


@contextmanager
def peer(python: str, back_end: str, work: Path) -> Iterator[Call]:
    """Yield a call that returns the seconds that the library itself took, and its scores."""
    command = [python, WORKER, back_end, MINILM if back_end == "encode" else CROSS_ENCODER, work]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=os.environ | ONE_THREAD, **pipes) as process:

        def call(body: dict[str, Any]) -> tuple[float, Any]:
            print(json.dumps(body), file=process.stdin, flush=True)
            return tuple(json.loads(process.stdout.readline()))

        yield call


@contextmanager
def server(work: Path) -> Iterator[Call]:
    command = [RERANK, "serve", "--grpc-port=0", "--http-port=0", "--threads=1", "--json"]
    with subprocess.Popen(command, cwd=work, stdout=subprocess.PIPE, env=os.environ | ONE_THREAD) as process:
        address = json.loads(process.stdout.readline())["http"].removeprefix("http://")

        def call(body: dict[str, Any]) -> tuple[float, Any]:
            connection = http.client.HTTPConnection(address)
            connection.connect()
            started = time.perf_counter()
            connection.request("POST", "/v1/rerank", json.dumps(body), {"content-type": "application/json"})
            results = json.load(connection.getresponse())["results"]
            seconds = time.perf_counter() - started
            connection.close()
            return seconds, [
                each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])
            ]

        try:
            yield call
        finally:
            process.terminate()


def bodies_of(dataset: RankingDataset, texts: dict[str, str]) -> list[dict[str, Any]]:
    bodies = []
    for query, rows in zip(
        dataset.queries, np.split(np.arange(dataset.n_rows), dataset.offsets[1:-1]), strict=True
    ):
        columns = np.where(np.isnan(dataset.features[rows]), None, dataset.features[rows]).T.tolist()
        documents = [texts[doc_id] for doc_id in dataset.doc_ids[rows]]
        bodies.append(
            {
                "query": query,
                "documents": documents,
                "features": dict(zip(dataset.feature_names, columns, strict=True)),
            }
        )
    return bodies


def compare(calls: dict[str, Call], dataset: RankingDataset, texts: dict[str, str]) -> None:
    """The first call is the reference. Each query goes to all in turn, so that they share any slow spell."""
    found: dict[str, list[tuple[float, Any]]] = {name: [] for name in calls}
    bodies = bodies_of(dataset, texts)
    for call in calls.values():
        call(bodies[0] | {"query": "warm up"})
    for body in bodies:
        for name, call in calls.items():
            found[name].append(call(body))
    reference_seconds, reference = zip(*next(iter(found.values())), strict=True)
    rows = []
    for name, results in found.items():
        seconds, scores = zip(*results, strict=True)
        agreement = [
            spearmanr(*pair).statistic for pair in zip(scores, reference, strict=True) if len(pair[0]) > 1
        ]
        ndcg = mean_metrics(rank_rows(dataset, np.concatenate(scores), Gain("exponential")))["ndcg@10"]
        speed = f"{sum(reference_seconds) / sum(seconds):.1f}x"
        rows.append(
            (name, f"{1000 * np.mean(seconds):.1f}", speed, f"{np.mean(agreement):.4f}", f"{ndcg:.4f}")
        )
    print_table(["Ranker", "Mean ms", "Speed", "Mean Spearman", "NDCG@10"], rows)


def cross_encoders(options: Any, test: RankingDataset, texts: dict[str, str]) -> None:
    with ExitStack() as stack:
        ours = stack.enter_context(server(options.work))
        peers = {"torch": sys.executable} if "predict" in options.only else {}
        peers |= dict.fromkeys(BACK_ENDS if "back-ends" in options.only else (), options.peers)
        calls = {
            f"sentence-transformers, {name}": stack.enter_context(peer(python, name, options.work))
            for name, python in peers.items()
        }
        calls["ours"] = lambda body: ours(
            {"query": body["query"], "documents": body["documents"], "model": "cross"}
        )
        calls["ours, cascade"] = lambda body: ours(body | {"model": "cascade"})
        chosen = np.random.default_rng(0).permutation(test.n_queries) < options.queries
        compare(calls, test.take(chosen), texts)


def bi_encoders(options: Any, test: RankingDataset, texts: dict[str, str]) -> None:
    hits, reranker = list(texts.values())[:100], Reranker(MINILM)
    documents = [{"id": at, "text": text} for at, text in enumerate(hits)]

    def in_process(body: dict[str, Any]) -> tuple[float, Any]:
        started = time.perf_counter()
        ranking = reranker.rerank(body["query"], documents)
        return time.perf_counter() - started, ranking

    with peer(sys.executable, "encode", options.work) as theirs, server(options.work) as ours:
        calls = {
            "sentence-transformers, the query alone": theirs,
            "ours, 100 hits": in_process,
            "ours, 100 hits through HTTP": lambda body: ours(body | {"documents": hits, "model": "bi"}),
        }
        queries, seconds = list(dict.fromkeys(test.queries))[:500], {name: [] for name in calls}
        for block in np.array_split(queries, 10):
            for name, call in calls.items():
                seconds[name] += [call({"query": query})[0] for query in block.tolist()]
    medians = {name: np.median(each[1:]) for name, each in seconds.items()}
    reference = next(iter(medians.values()))
    print_table(
        ["", "Median ms", "Share"],
        ((name, f"{1000 * each:.2f}", f"{each / reference:.2f}") for name, each in medians.items()),
    )


def main() -> None:
    parser = argument_parser(__doc__, "text-speed")
    parser.add_argument("--peers", help="A Python with sentence-transformers[onnx,openvino].")
    parser.add_argument("--queries", type=int, default=150)
    parser.add_argument("--only", nargs="+", choices=("predict", "back-ends", "bi-encoder"))
    options = parser.parse_args()
    options.only = options.only or ["predict", "bi-encoder", *(["back-ends"] if options.peers else [])]
    ((train, valid, test),) = folds_of(options.data, "msrd")
    films = json_lines(options.data / "msrd" / "movies-corpus.jsonl.gz")
    texts = {film["id"]: f"{film['title']} {film['overview'] or ''}".strip() for film in films}

    if not (options.work / "trees").exists():
        save_model(train_lambdamart(train, valid), options.work / "trees")
    models = {"cross": {"text_model": CROSS_ENCODER, "cache_size": 0}, "bi": MINILM, "trees": "trees"}
    (options.work / "rerank.yaml").write_text(
        json.dumps({"models": models | {"cascade": {"cascade": ["trees", "cross"]}}})
    )
    print(cpu_name())
    if {"predict", "back-ends"} & set(options.only):
        cross_encoders(options, test, texts)
    if "bi-encoder" in options.only:
        bi_encoders(options, test, texts)


if __name__ == "__main__":
    main()
