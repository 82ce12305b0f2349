"""Each offline job as a command, start-up included, and from Python where the manual shows a call."""

import itertools
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from opensearchpy import OpenSearch, helpers

from benchmarks import click_loading, experiment_speed
from benchmarks.generated import mslr_shaped
from benchmarks.text_projects import RERANK
from benchmarks.timing import glue, scripts
from benchmarks.timing.catalogue import Shop
from benchmarks.timing.race import Row, race
from rerank_server import load_model
from rerank_trainer import LambdaMARTRanker, NeuralRanker
from rerank_trainer.evaluation.runs import evaluate_run

INTERFACES = ("Python", "Command")
SECONDS, N_FEATURES, OUT = 6, 40, "out"


class Contest(NamedTuple):
    """`command` follows `rerank`, and `script` names one of `scripts`. `calls` are ours and the peer's."""

    command: str
    script: str
    calls: tuple[Callable[[], object], Callable[[], object]] | None = None


class Job(NamedTuple):
    """`prepare` writes a size's input to the working folder."""

    name: str
    peer: str
    unit: str
    sizes: tuple[int, int]
    prepare: Callable[[Shop, int], Contest]


def _feature_table(shop: Shop, n_rows: int, name: str = "rows.parquet") -> tuple[Any, Any, Any]:
    data = mslr_shaped(n_rows, n_features=N_FEATURES, seed=int(shop.rng.integers(1000, 10**6)))
    qid, labels = np.arange(n_rows) // scripts.LIST_LENGTH, data.labels.astype(int)
    frame = pl.DataFrame(data.features, schema=[f"Column_{n}" for n in range(N_FEATURES)])
    frame.with_columns(query_id=qid, label=labels).write_parquet(name)
    return data.features, labels, qid


def _trees(shop: Shop, n_rows: int) -> Contest:
    features, labels, qid = _feature_table(shop, n_rows)
    ranker = LambdaMARTRanker(n_estimators=scripts.N_TREES, max_leaves=31, learning_rate=0.1)
    return Contest(
        f"train --data rows.parquet --out {OUT} --n-estimators {scripts.N_TREES} "
        "--max-leaves 31 --learning-rate 0.1",
        "train_trees rows.parquet",
        (partial(ranker.fit, features, labels, qid=qid), partial(scripts.fit_trees, features, labels)),
    )


def _network(shop: Shop, n_rows: int) -> Contest:
    features, labels, qid = _feature_table(shop, n_rows)
    ranker = NeuralRanker(epochs=scripts.N_EPOCHS, hidden=(64, 32), batch_queries=32)
    return Contest(
        f"train --data rows.parquet --out {OUT} --method neural --epochs {scripts.N_EPOCHS} "
        "--hidden 64,32 --batch-queries 32",
        "train_network rows.parquet",
        (partial(ranker.fit, features, labels, qid=qid), partial(scripts.fit_network, features, labels)),
    )


def _tuning(shop: Shop, n_rows: int) -> Contest:
    _feature_table(shop, n_rows)
    _feature_table(shop, n_rows // 4, "valid.parquet")
    return Contest(
        f"tune --data rows.parquet --valid valid.parquet --out {OUT} --trials {scripts.N_TRIALS} "
        f"--n-estimators {scripts.N_TREES}",
        "tune rows.parquet valid.parquet",
    )


def _evaluation(shop: Shop, n_rows: int) -> Contest:
    features, labels, _ = _feature_table(shop, n_rows)
    scripts.fit_trees(features[:5000], labels[:5000]).save_model("model.txt")
    judgments, run = scripts.by_query(labels), scripts.by_query(features[:, 0])
    return Contest(
        "evaluate --data rows.parquet --model model.txt --metric ndcg@10 map",
        "evaluate rows.parquet model.txt",
        (partial(evaluate_run, judgments, run, ["ndcg@10", "map"]), partial(scripts.measure, judgments, run)),
    )


def _import(shop: Shop, n_trees: int) -> Contest:
    import lightgbm

    features, labels, _ = _feature_table(shop, 2000)
    lightgbm.train({"verbose": -1}, lightgbm.Dataset(features, labels), n_trees).save_model("model.txt")
    return Contest(
        f"model import model.txt --out {OUT}",
        "convert model.txt",
        (partial(load_model, "model.txt"), partial(scripts.load_trees, "model.txt")),
    )


def _judgments(shop: Shop, n_queries: int, n_each: int) -> None:
    queries = [f"{shop.query()} {number}" for number in range(n_queries)]
    firsts = shop.rng.integers(len(shop.documents) - n_each, size=(n_queries, 1))
    pl.DataFrame(
        {
            "query": np.repeat(queries, n_each),
            "doc_id": [f"d{number}" for number in (firsts + np.arange(n_each)).ravel()],
            "grade": np.tile(np.arange(n_each) % 4 == 0, n_queries).astype(int),
        }
    ).write_csv("judgments.csv")


def _reading(shop: Shop, n_rows: int) -> Contest:
    _judgments(shop, n_rows // 20, 20)
    return Contest("judgments show judgments.csv", "show_judgments judgments.csv")


def _clicks(_: Shop, n_events: int) -> Contest:
    click_loading.write_log(Path("ubi.ndjson"), n_events, hit_lists=False)
    return Contest("judgments from-clicks ubi.ndjson --out clicks.csv", "click_rates ubi.ndjson")


def _logging(shop: Shop, n_queries: int) -> Contest:
    _judgments(shop, n_queries, 20)
    return Contest(
        "features --judgments judgments.csv --out rows.parquet", f"log_features {shop.url} judgments.csv"
    )


def _search(shop: Shop, n_hits: int) -> Contest:
    shop.project(Path.cwd().name, models={"trees": "../trees.json"}, pipeline={"window": n_hits})
    return Contest("search lamp", f"search {shop.url} {shop.folder} {n_hits}")


def _embedding(shop: Shop, n_documents: int) -> Contest:
    index = f"titles-{n_documents}"
    titles = ({"title": f"{shop.query()} {shop.query()}"} for _ in range(n_documents))
    helpers.bulk(OpenSearch(shop.url), titles, index=index, refresh=True)
    model = {"text_model": glue.BI_ENCODER, "fields": ["title"], "vectors": f"{OUT}.npz"}
    shop.project(
        Path.cwd().name, opensearch={"url": shop.url, "index": index}, features={}, models={"bi": model}
    )
    return Contest("text embed", f"embed {shop.url} {index}")


def _fine_tuning(shop: Shop, n_queries: int) -> Contest:
    _judgments(shop, n_queries, 10)
    return Contest(
        f"text train --base {glue.CROSS_ENCODER} --fields title --judgments judgments.csv --out {OUT} "
        "--test-share 0 --n-negatives 7 --hard-share 1 --refresh-every 0",
        f"fine_tune {shop.url} judgments.csv",
    )


def _report(_: Shop, n_searches: int) -> Contest:
    experiment_speed.write_log(
        experiment_speed.write_config(Path.cwd(), experiment_speed.REPORTED), n_searches
    )
    return Contest("experiment report", "report events.db")


JOBS = (
    Job("Training trees", "LightGBM", "rows", (5000, 1_000_000), _trees),
    Job("Training a network", "PyTorch", "rows", (5000, 1_000_000), _network),
    Job("Tuning", "Optuna, LightGBM", "rows", (2000, 100_000), _tuning),
    Job("Evaluating", "LightGBM, pytrec_eval", "rows", (5000, 1_000_000), _evaluation),
    Job("Importing trees", "LightGBM", "trees", (50, 3000), _import),
    Job("Reading judgments", "pandas", "rows", (1000, 1_000_000), _reading),
    Job("Labels from clicks", "pandas", "events", (10_000, 1_000_000), _clicks),
    Job("Logging features", "opensearch-py", "queries", (50, 3000), _logging),
    Job("One search, explained", "opensearch-py, XGBoost", "hits", (10, 1000), _search),
    Job("Embedding an index", "sentence-transformers", "titles", (50, 5000), _embedding),
    Job("Fine-tuning", "transformers", "queries", (16, 160), _fine_tuning),
    Job("An experiment's report", "pandas, SciPy", "searches", (2000, 500_000), _report),
)


def _run(*command: str) -> None:
    for path in Path().glob(f"{OUT}*"):  # or a job would resume from them
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each start might compile every library's source
    if (ended := subprocess.run(command, capture_output=True, text=True, env=environment)).returncode:
        raise RuntimeError(ended.stderr[-2000:])


def rows(shop: Shop, wanted: Callable[[str], object]) -> Iterator[Row]:
    for job, at in itertools.product((each for each in JOBS if wanted(each.name)), range(2)):
        with chdir(shop.project(f"{job.prepare.__name__}-{at}").parent):
            contest = job.prepare(shop, job.sizes[at])
            script = (sys.executable, "-m", scripts.__name__, *contest.script.split())
            commands = (partial(_run, RERANK, *contest.command.split()), partial(_run, *script))
            cells = {}
            for name, pair in zip(INTERFACES, (contest.calls, commands), strict=True):
                if pair:
                    sides = [lambda _, call=call: call() for call in pair]
                    if not at:  # loads the libraries and compiles the kernels, for both sizes
                        race(*sides, [None], 0)
                    cells[name] = race(*sides, range(5), SECONDS)
        yield Row(job.name, job.peer, f"{job.sizes[at]:,} {job.unit}", cells)
