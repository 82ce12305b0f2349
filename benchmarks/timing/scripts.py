"""The scripts that a team writes for the offline jobs without us. Run one as: scripts NAME ARGUMENT...

Each imports only what it needs, and checks no input.
"""

import json
import sys
from pathlib import Path
from typing import Any

N_TREES, N_EPOCHS, N_TRIALS, LIST_LENGTH = 50, 3, 5, 50


def read(path: str) -> tuple[Any, Any]:
    import polars as pl

    frame = pl.read_parquet(path)
    return frame.drop("query_id", "label").to_numpy(order="c"), frame["label"].to_numpy()


def fit_trees(features: Any, labels: Any, **settings: Any) -> Any:
    import lightgbm

    data = lightgbm.Dataset(features, labels, group=[LIST_LENGTH] * (len(labels) // LIST_LENGTH))
    return lightgbm.train({"objective": "lambdarank", "verbose": -1, **settings}, data, N_TREES)


def train_trees(path: str) -> None:
    fit_trees(*read(path)).save_model("peer.txt")


def fit_network(features: Any, labels: Any) -> Any:
    """Our network and batches. It only standardises its inputs, and neither clips nor averages."""
    import torch
    from torch.nn import Linear, ReLU, Sequential

    from benchmarks.padded_loss import padded_lambdarank

    inputs = torch.tensor(features)
    inputs = ((inputs - inputs.mean(0)) / inputs.std(0)).view(-1, LIST_LENGTH, features.shape[1])
    gains = torch.tensor(2.0**labels - 1).float().view(-1, LIST_LENGTH)
    network = Sequential(Linear(features.shape[1], 64), ReLU(), Linear(64, 32), ReLU(), Linear(32, 1))
    optimizer = torch.optim.AdamW(network.parameters(), 0.002, fused=True)
    for _ in range(N_EPOCHS):
        for batch in torch.randperm(len(gains)).split(32):
            optimizer.zero_grad()
            padded_lambdarank(network(inputs[batch])[..., 0], gains[batch], gains[batch] >= 0).backward()
            optimizer.step()
    return network


def train_network(path: str) -> None:
    import torch

    torch.save(fit_network(*read(path)).state_dict(), "peer.pt")


def tune(path: str, validation: str) -> None:
    import optuna
    from sklearn.metrics import ndcg_score

    train, (features, labels) = read(path), read(validation)

    def quality(trial: Any) -> float:
        model = fit_trees(*train, num_leaves=trial.suggest_int("num_leaves", 4, 128, log=True))
        return ndcg_score(
            *(each.reshape(-1, LIST_LENGTH) for each in (labels, model.predict(features))), k=10
        )

    (study := optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))).optimize(
        quality, N_TRIALS
    )
    fit_trees(*train, **study.best_params).save_model("peer.txt")


def measure(judgments: dict[str, Any], run: dict[str, Any]) -> float:
    import pytrec_eval

    results = pytrec_eval.RelevanceEvaluator(judgments, {"ndcg_cut_10", "map"}).evaluate(run)
    return sum(each["ndcg_cut_10"] for each in results.values()) / len(results)


def by_query(values: Any) -> dict[str, Any]:
    names = list(map(str, range(LIST_LENGTH)))
    lists = values.reshape(-1, LIST_LENGTH).tolist()
    return {str(at): dict(zip(names, each, strict=True)) for at, each in enumerate(lists)}


def evaluate(path: str, model: str) -> None:
    import lightgbm

    features, labels = read(path)
    print(measure(by_query(labels), by_query(lightgbm.Booster(model_file=model).predict(features))))


def load_trees(path: str) -> Any:
    import lightgbm

    return lightgbm.Booster(model_file=path)


def convert(path: str) -> None:
    Path("peer.json").write_text(json.dumps(load_trees(path).dump_model()))


def show_judgments(path: str) -> None:
    import pandas as pd

    grades = pd.read_csv(path).groupby(["query", "doc_id"])["grade"].mean()
    print(grades.value_counts(), grades.index.get_level_values("query").nunique())


def click_rates(path: str) -> None:
    """Clicks over expected clicks, the usual first correction for position."""
    import pandas as pd

    with Path(path).open() as lines:
        records = [each for each in map(json.loads, lines) if "action_name" in each]
    events = pd.DataFrame(
        [
            (
                each["action_name"],
                each["query_id"],
                each["user_query"],
                about["object"]["object_id"],
                about["position"]["ordinal"],
            )
            for each in records
            if (about := each["event_attributes"])
        ],
        columns=["action", "search", "query", "doc_id", "position"],
    )
    clicks = events[events["action"] == "click"][["search", "doc_id"]].drop_duplicates().assign(click=1)
    shown = events[events["action"] == "impression"].merge(clicks, how="left").fillna({"click": 0})
    shown["expected"] = shown.groupby("position")["click"].transform("mean")
    sums = shown.groupby(["query", "doc_id"])[["click", "expected"]].sum()
    (sums["click"] / sums["expected"]).to_csv("peer.csv")


def log_features(url: str, path: str) -> None:
    import numpy as np
    import pandas as pd
    from opensearchpy import OpenSearch

    from benchmarks.timing.glue import matrix, search

    client, judged = OpenSearch(url), pd.read_csv(path).groupby("query")["doc_id"].agg(list)
    rows = [matrix(search(client, query, len(ids), ids)) for query, ids in judged.items()]
    pd.DataFrame(np.concatenate(rows)).to_parquet("peer.parquet")


def search(url: str, folder: str, size: str) -> None:
    from opensearchpy import OpenSearch

    from benchmarks.timing import glue

    print(glue.Glue(Path(folder)).explained(glue.search(OpenSearch(url), "red desk lamp", int(size)))[:10])


def embed(url: str, index: str) -> None:
    import numpy as np
    from opensearchpy import OpenSearch, helpers
    from sentence_transformers import SentenceTransformer

    from benchmarks.timing.glue import BI_ENCODER

    titles = [
        hit["_source"]["title"] for hit in helpers.scan(OpenSearch(url), {"_source": ["title"]}, index=index)
    ]
    np.save("peer.npy", SentenceTransformer(BI_ENCODER).encode(titles))


def fine_tune(url: str, path: str) -> None:
    """One epoch on every judged pair, with the word embeddings frozen, as ours are."""
    import pandas as pd
    import torch
    from opensearchpy import OpenSearch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    from benchmarks.timing.glue import CROSS_ENCODER

    judged = pd.read_csv(path)
    found = OpenSearch(url).mget(index="shop", body={"ids": judged["doc_id"].tolist()})["docs"]
    judged["title"] = [each["_source"]["title"] for each in found]
    model, tokenizer = (
        kind.from_pretrained(CROSS_ENCODER) for kind in (AutoModelForSequenceClassification, AutoTokenizer)
    )
    model.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad], 3e-5, fused=True
    )
    for _, batch in judged.groupby(judged.index // 160):
        inputs = tokenizer(
            batch["query"].tolist(), batch["title"].tolist(), padding=True, return_tensors="pt"
        )
        wanted = torch.tensor(batch["grade"].to_numpy() > 0).float()
        torch.nn.functional.binary_cross_entropy_with_logits(model(**inputs).logits[:, 0], wanted).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("peer")


def report(path: str) -> None:
    """One t-test of users' click rates, from our own log."""
    import sqlite3

    import pandas as pd
    from scipy.stats import ttest_ind

    pages, events = (
        pd.DataFrame(
            [
                json.loads(line)
                for (lines,) in sqlite3.connect(path).execute(f"SELECT lines FROM {name}")
                for line in lines.splitlines()
            ]
        )
        for name in ("impressions", "events")
    )
    rates = (
        pages.assign(click=pages["query_id"].isin(events["query_id"]))
        .groupby(["arm", "user"])["click"]
        .mean()
    )
    print(ttest_ind(rates["fixed"], rates["learned"], equal_var=False))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
