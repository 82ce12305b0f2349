"""A generated catalogue in a real OpenSearch, with its features and a model of each kind."""

import datetime
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing.glue import FEATURE_NAMES, NUMBERS, SEARCHED
from rerank_cli.demo.collection import Collection
from rerank_cli.demo.run import indexed

N_DOCUMENTS = 2000
WORDS = """oak steel glass linen brass wool paper stone cotton copper small large round square tall light dark
warm plain soft desk lamp chair table shelf kettle pan knife tent bag bottle stove clock mirror rug blanket
basket candle vase frame red blue green white black grey garden kitchen office travel winter summer child
family classic modern quiet strong cheap spare""".split()  # noqa: SIM905
FEATURES = {
    "first_stage": {"first_stage": "score"},
    **{f"{name}_bm25": {"query": {"match": {name: "{{query}}"}}} for name in SEARCHED},
    **{name: {"field": name} for name in NUMBERS},
    "age": {"age": "listed"},
    "query_in_title": {"overlap": "title"},
}
assert tuple(FEATURES) == FEATURE_NAMES


@dataclass(frozen=True)
class Shop:
    """`written` holds the sections of rerank.yaml that every project here shares."""

    folder: Path
    url: str
    documents: list[dict[str, Any]]
    written: dict[str, Any]
    rng: np.random.Generator

    def project(self, name: str, **sections: Any) -> Path:
        """Return the config of a new folder."""
        (folder := self.folder / name).mkdir(exist_ok=True)
        (folder / "rerank.yaml").write_text(json.dumps(self.written | sections))
        return folder / "rerank.yaml"

    def query(self) -> str:
        """It matches thousands of documents, and is most unlikely to have come before."""
        return " ".join(self.rng.choice(WORDS, 4, replace=False))


def _document(number: int, rng: np.random.Generator) -> dict[str, Any]:
    return {
        "id": f"d{number}",
        "title": " ".join(rng.choice(WORDS, rng.integers(4, 12))).capitalize(),
        "description": " ".join(rng.choice(WORDS, rng.integers(15, 45))).capitalize() + ".",
        "tags": [f"tag {n}" for n in rng.choice(20, rng.integers(1, 4), replace=False)],
        "maker": f"maker {rng.integers(15)}",
        "listed": str(datetime.date.today() - datetime.timedelta(int(rng.integers(1000)))),
        **{name: int(rng.integers(500)) for name in NUMBERS[::2]},
        **{name: round(rng.lognormal(), 3) for name in NUMBERS[1::2] if rng.random() < 0.95},
    }


def _train_models(folder: Path, rng: np.random.Generator) -> None:
    """What they learn means nothing. XGBoost grows the trees, so that both sides can score the same ones."""
    import polars as pl
    import xgboost

    from rerank_trainer import MultiTaskRanker

    rows = rng.lognormal(size=(5000, len(FEATURES))) * rng.choice([1, 100], len(FEATURES))
    for name in ("trees", "other"):
        data = xgboost.DMatrix(rows, rng.normal(size=len(rows)), feature_names=list(FEATURES))
        xgboost.train({"max_depth": 6}, data, 300).save_model(folder / f"{name}.json")
    labels = {name: rng.integers(3, size=len(rows)) for name in ("relevance", "click")}
    frame, qid = pl.DataFrame(rows, schema=list(FEATURES)), np.arange(len(rows)) // 20
    MultiTaskRanker(epochs=1).fit(frame, labels, qid=qid).save(folder / "heads")


@contextmanager
def running_shop(folder: Path, seed: int) -> Iterator[Shop]:
    rng = np.random.default_rng([seed, 11])
    documents = [_document(number, rng) for number in range(N_DOCUMENTS)]
    _train_models(folder, rng)
    types = dict.fromkeys(SEARCHED, "text") | {"tags": "keyword", "maker": "keyword", "listed": "date"}
    mappings = {"mappings": {"properties": {name: {"type": kind} for name, kind in types.items()}}}
    sections = {
        "first_stage": {"multi_match": {"query": "{{query}}", "fields": SEARCHED}},
        "features": FEATURES,
    }
    with indexed(Collection("shop", "", mappings, documents, folder, None, sections), folder) as config:
        cluster = {"url": config.opensearch.url, "index": "shop"}
        yield Shop(folder, cluster["url"], documents, {"opensearch": cluster, **sections}, rng)
