"""Rank held-out users' lists in ranklens, with a model trained on other users' clicks.

Users are split 60/20/20 by a hash of their id. Only the training and validation users' events go through
`rerank judgments from-clicks`. There is no query text, so each list is its own query. The features are the
film's fields, its click rate among training users, the same rate averaged over its genres, tags, actors and
director, and its likeness to what the same user clicked in earlier lists. A training row's rates and
co-clicks come from the other four fifths of the training users. The position is no feature. NDCG@10 is
measured against the held-out users' raw clicks, which favour the shown order. Popularity is taken in two
ways: the film's `popularity` field, and its click rate.

The timestamps are not real times, so "earlier" may be wrong. The same model is therefore also scored with
each user's lists in reverse. In neither order do a list's own clicks reach its features.
"""

import gzip
import json
import zlib
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.click_simulation import from_clicks
from benchmarks.click_taste import GROUPS, click_likenesses, content_likenesses, with_taste
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.gains import choose_gain
from rerank_trainer.evaluation.metrics import Metric, per_query
from rerank_trainer.evaluation.offline import rank_rows
from rerank_trainer.lambdamart.training import RunOptions, train_lambdamart

NUMBERS = ("popularity", "vote_avg", "vote_cnt", "budget", "runtime", "release_date")
FEATURES = pl.col(*NUMBERS, "^(rate|taste)_.*$")
N_FOLDS, PRIOR_IMPRESSIONS = 5, 20
PARTS = ("train", "train", "train", "valid", "test")


def user_hash(event: dict) -> int:
    return zlib.crc32(event["user"].encode())


def part_of(event: dict) -> str:
    return PARTS[user_hash(event) % len(PARTS)]


def shown_rows(events: list[dict]) -> pl.DataFrame:
    films = {e["item"]: {f["name"]: f["value"] for f in e["fields"]} for e in events if e["event"] == "item"}
    fields = pl.DataFrame([{"doc_id": key, **film} for key, film in films.items()], infer_schema_length=None)
    clicked = {(e["ranking"], e["item"]) for e in events if e["event"] == "interaction"}
    rows = [
        (
            e["id"],
            e["user"],
            int(e["timestamp"]),
            item["id"],
            at,
            (e["id"], item["id"]) in clicked,
            part_of(e),
            user_hash(e) // len(PARTS) % N_FOLDS,
        )
        for e in events
        if e["event"] == "ranking"
        for at, item in enumerate(e["items"])
    ]
    names = ["query_id", "user", "turn", "doc_id", "position", "click", "part", "fold"]
    shown = pl.DataFrame(rows, names, orient="row").with_columns(film=pl.col("doc_id").rank("dense") - 1)
    return shown.join(fields, on="doc_id", how="left", maintain_order="left")


def with_rates(rows: pl.DataFrame, known: pl.DataFrame) -> pl.DataFrame:
    """Add the smoothed click rates in `known` of each row's film, genres, tags, actors and director."""
    click, mean = pl.col("click"), known["click"].to_numpy().mean()
    rate = (click.sum() + PRIOR_IMPRESSIONS * mean) / (pl.len() + PRIOR_IMPRESSIONS)
    for group in ("doc_id", *GROUPS):
        values = rows.unique("doc_id").select("doc_id", value=pl.concat_list(group)).explode("value")
        seen = known.select(click, value=pl.concat_list(group)).explode("value")
        rates = values.join(seen.group_by("value").agg(rate), on="value").group_by("doc_id").agg(click.mean())
        rows = rows.join(
            rates.rename({"click": f"rate_{group}"}), on="doc_id", how="left", maintain_order="left"
        )
    return rows.with_columns(pl.col("rate_doc_id").fill_null(mean))


def dataset_of(rows: pl.DataFrame, label: str) -> RankingDataset:
    weights = rows["weight"].to_numpy() if label == "grade" else None
    features = rows.select(FEATURES.cast(pl.Float32))
    return RankingDataset.from_rows(
        features.to_numpy(),
        rows[label].to_numpy(),
        rows["query_id"].to_numpy(),
        features.columns,
        weights=weights,
    )


def report_ranklens(path: Path, on: str, scratch: Path) -> None:
    with gzip.open(path) as lines:
        events = [json.loads(line) for line in lines]
    log = scratch / "metarank.jsonl"
    log.write_text("".join(json.dumps(e) + "\n" for e in events if "user" in e and part_of(e) != "test"))
    labels, bias = from_clicks(log)
    rows = shown_rows(events).join(labels, on=["query_id", "doc_id"], how="left", maintain_order="left")
    train, valid, held = (rows.filter(part=part) for part in ("train", "valid", on))
    content = content_likenesses(rows)

    def featured(part: pl.DataFrame, known: pl.DataFrame) -> pl.DataFrame:
        return with_taste(with_rates(part, known), content | click_likenesses(known, rows["film"].n_unique()))

    folds = [featured(train.filter(fold=n), train.filter(pl.col("fold") != n)) for n in range(N_FOLDS)]
    fitted, stopping = (dataset_of(part, "grade") for part in (pl.concat(folds), featured(valid, train)))
    model = train_lambdamart(fitted, stopping, options=RunOptions(n_jobs=1))

    held, backwards = featured(held, train), featured(held.with_columns(-pl.col("turn")), train)
    judged = dataset_of(held, "click")
    scores = {
        "model": model.score(judged.features),
        "model, lists reversed": model.score(dataset_of(backwards, "click").features),
        "shown order": -held["position"].to_numpy(),
        "popularity field": held["popularity"].fill_null(0).to_numpy(),
        "training click rate": held["rate_doc_id"].to_numpy(),
    }
    gain = choose_gain(judged.labels)
    ndcg = {
        name: per_query(Metric("ndcg", 10), rank_rows(judged, each, gain)) for name, each in scores.items()
    }
    users = {e["id"]: e["user"] for e in events if e["event"] == "ranking"}
    lists = pl.DataFrame({"user": [users[key] for key in judged.query_ids], **ndcg}).drop_nans()
    print(
        f"ranklens, {on}, NDCG@10: {lists.height:,} lists of {lists['user'].n_unique():,} users; "
        f"bias from {bias['method']}, {bias['positions'][9]['examination']:.3f} at position 10"
    )
    for name in scores:
        lead = (lists["model"] - lists[name]).to_numpy()
        by_user = lists.with_columns(off=lead - lead.mean()).group_by("user").agg(pl.col("off").sum())
        error = np.linalg.norm(by_user["off"]) / lists.height
        behind = f"  behind by {lead.mean():.4f} ± {1.96 * error:.4f} (95%, by user)"
        print(f"{name:22} {lists[name].to_numpy().mean():.4f}{'' if name == 'model' else behind}")
