"""Measure what training on `rerank judgments from-clicks` gains over training on raw clicks.

    python -m benchmarks.click_debiasing --data DIR [--sets msrd ranklens] [--on valid]

MSRD (Metarank, judged by Toloka workers): clicks are simulated over the training and validation queries. Each
model trains on the first and stops on the second, with its own kind of label, so the click models never see a
judgment. Raw clicks are each document's click rate. All are scored against the test queries' judgments. The
method's constants were chosen with `--on valid`.

ranklens (Metarank, real clicks by Toloka workers): see benchmarks/click_ranklens.py.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.click_ranklens import report_ranklens
from benchmarks.click_simulation import Setting, from_clicks, write_log
from benchmarks.public_data import msrd_features
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.feature_files import read_feature_file
from rerank_trainer.datasets.gains import choose_gain
from rerank_trainer.evaluation.offline import mean_metrics, rank_rows
from rerank_trainer.holdout import divide
from rerank_trainer.lambdamart.params import Params
from rerank_trainer.lambdamart.training import RunOptions, train_lambdamart

SETS = ("msrd", "ranklens")
SETTINGS = {
    "main": Setting(),
    "fixed-order": Setting(drift=0),
    "weak-bias": Setting(exponent=0.6),
    "strong-bias": Setting(exponent=1.5),
    "stopping": Setting(stopping=0.5),
    "sparse": Setting(searches_per_query=10),
}


def relabelled(
    dataset: RankingDataset, table: pl.DataFrame, label: pl.Expr, weighted: bool
) -> RankingDataset:
    """Keep the queries that someone searched for."""
    assert dataset.doc_ids is not None
    keys = {"query": np.repeat(dataset.query_ids, dataset.sizes).tolist(), "doc_id": dataset.doc_ids.tolist()}
    rows = pl.DataFrame(keys).join(table, on=list(keys), how="left", maintain_order="left")
    labels, weights = rows.select(label).to_series().to_numpy(), rows["weight"].to_numpy()
    dataset = replace(dataset, labels=labels, weights=weights if weighted else None)
    return dataset.take(~np.isnan(labels[dataset.offsets[:-1]]))


def report_msrd(dataset: RankingDataset, on: str, settings: list[str], seed: int, scratch: Path) -> None:
    judged = getattr(divide(dataset, None, 0), on)
    splits = dataset.provenance["splits"]
    logged = dataset.take(np.array([splits[query_id] != "test" for query_id in dataset.query_ids.tolist()]))

    def ndcg(scores: np.ndarray) -> float:
        return mean_metrics(rank_rows(judged, scores, choose_gain(judged.labels)))["ndcg@10"] or 0.0

    def trained(labelled: RankingDataset, params: Params) -> float:
        train, valid, _ = divide(labelled, None, 0)
        return ndcg(train_lambdamart(train, valid, params, RunOptions(n_jobs=1)).score(judged.features))

    true = trained(logged, Params())
    print(f"MSRD, {on}, NDCG@10: first stage {ndcg(judged.first_stage_scores):.4f}, judgments {true:.4f}")
    print("Simulated    Bias from  Seen at 10 (set)  Raw clicks  Debiased  Gap closed")
    for name in settings:
        write_log(logged, SETTINGS[name], scratch / "ubi.ndjson", seed)
        table, bias = from_clicks(scratch / "ubi.ndjson")
        rates = relabelled(logged, table, pl.col("clicks") / pl.col("impressions"), weighted=False)
        raw = trained(rates, Params(gain="linear"))
        debiased = trained(relabelled(logged, table, pl.col("grade"), weighted=True), Params())
        print(
            f"{name:12} {bias['method']:10} {bias['positions'][9]['examination']:8.3f} "
            f"({10 ** -SETTINGS[name].exponent:.3f}) {raw:11.4f} {debiased:9.4f} "
            f"{(debiased - raw) / (true - raw):11.0%}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder of public data sets")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--on", choices=("valid", "test"), default="test")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if "msrd" in args.sets:
            dataset = read_feature_file(msrd_features(args.data))
            report_msrd(dataset, args.on, args.settings, args.seed, Path(scratch))
        if "ranklens" in args.sets:
            report_ranklens(args.data / "ranklens" / "events.jsonl.gz", args.on, Path(scratch))


if __name__ == "__main__":
    main()
