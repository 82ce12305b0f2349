"""A streamed file against the same file read whole."""

import gzip
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from rerank_server import RerankError, load_model
from rerank_trainer.datasets import parquet, streaming
from rerank_trainer.datasets.feature_files import read_feature_file, write_feature_file
from rerank_trainer.datasets.splits import query_keys
from rerank_trainer.datasets.stored import Stored
from tests.distributed.samples import awkward
from tests.evaluation.in_process import run, run_json


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for module in (streaming, parquet):
        monkeypatch.setattr(module, "PIECE_CELLS", 2**17)


def warehouse_table(dataset):
    """Another tool's table: rows in no order, with empty cells, and whole, true-or-false and text columns."""
    frame = pl.DataFrame(dataset.features.astype(float), schema=dataset.feature_names).fill_nan(None)
    return frame.with_columns(
        pl.col("f4").cast(pl.Int16),
        pl.col("f2") > 1,
        qid=np.repeat(np.arange(dataset.n_queries), dataset.sizes).astype(float),
        query=pl.Series(np.repeat(dataset.query_ids, dataset.sizes).tolist()),
        doc_id=pl.Series(dataset.doc_ids.tolist()),
        grade=dataset.labels,
        title=pl.lit("a text"),
    ).sample(fraction=1, shuffle=True, seed=0)


def assert_same(found, expected):
    for name, value in vars(expected).items():
        np.testing.assert_equal(getattr(found.in_memory(), name), value, name)
    by_rows = [query_keys(replace(each, queries=None)) for each in (found, expected)]
    assert np.array_equal(*by_rows)


def test_our_file_streams_as_it_was_written_and_is_written_again_piece_by_piece(tmp_path):
    write_feature_file(dataset := awkward(), tmp_path / "a.parquet")
    streamed = read_feature_file(tmp_path / "a.parquet", stream=True)
    assert len(streamed.features.pieces) == 3
    assert_same(streamed, dataset)
    write_feature_file(streamed, tmp_path / "b.parquet")
    assert_same(read_feature_file(tmp_path / "b.parquet"), dataset)


def test_a_folder_of_shuffled_parts_is_one_table(tmp_path):
    (table := warehouse_table(awkward())).write_parquet("whole.parquet")
    (tmp_path / "parts" / "_temporary").mkdir(parents=True)
    for name, part in {"0": table[:4000], "1": table[:0], "2": table[4000:], "_temporary/3": table}.items():
        part.write_parquet(f"parts/{name}.parquet")
    whole = read_feature_file(tmp_path / "whole.parquet")
    assert_same(read_feature_file(tmp_path / "parts", stream=True), whole)
    assert_same(read_feature_file(tmp_path / "parts"), whole)


def test_only_a_large_file_is_streamed_unasked(tmp_path, monkeypatch):
    write_feature_file(awkward(), path := tmp_path / "a.parquet")
    assert isinstance(read_feature_file(path, stream=None).features, np.ndarray)
    monkeypatch.setattr(streaming, "STREAMED_CELLS", 100_000)
    assert isinstance(read_feature_file(path, stream=None).features, Stored)


@pytest.mark.parametrize(
    "words",
    [
        ("--n-estimators", 10, "--valid", "valid.parquet", "--tradeoff", "mix:relevance=1,f1=1"),
        ("--patience", 2, "--learning-rate", 1, "--test-share", 0.2, "--report", "report.html"),
        ("--method", "rankboost", "--n-estimators", 3, "--folds", 2),
    ],
)
def test_streaming_changes_neither_the_model_nor_its_measures(words, monkeypatch):
    warehouse_table(awkward(9000)).write_parquet("train.parquet")
    valid = warehouse_table(awkward(900, seed=1)).with_columns(query="v" + pl.col("query"))
    valid.select(valid.columns[::-1]).write_parquet("valid.parquet")
    common = ("train", "--data", "train.parquet", "--categorical", "f4", *words)
    whole = run_json(*common, "--out", "whole")
    monkeypatch.setattr(streaming, "STREAMED_CELLS", 0)
    streamed = run_json(*common, "--out", "streamed")
    assert streamed["metrics"] == whole["metrics"] != {}
    first, second = load_model("streamed"), load_model("whole")
    assert first.version == second.version
    assert first.facts.pop("data")["fingerprint"] != second.facts.pop("data")["fingerprint"]
    assert first.facts == second.facts


def test_a_file_that_changes_or_goes_is_noticed(tmp_path):
    write_feature_file(awkward(), path := tmp_path / "a.parquet")
    features = read_feature_file(path, stream=True).features
    write_feature_file(awkward(seed=1), path)
    with pytest.raises(RerankError, match="has changed since it was opened"):
        np.asarray(features)
    path.unlink()
    with pytest.raises(RerankError, match="every node needs it at this path"):
        np.asarray(features)


def test_what_cannot_be_streamed_is_named(tmp_path):
    table = warehouse_table(awkward())
    table.with_columns(table["grade"].clone().scatter(5000, None)).write_parquet("unjudged.parquet")
    table.with_columns(pl.col("f1").cast(pl.String)).write_parquet("worded.parquet")
    table[:9].write_csv("table.csv")
    for folder in ("empty", "mixed"):
        (tmp_path / folder).mkdir()
    table.write_parquet("mixed/a.parquet")
    table.drop("f1").write_parquet("mixed/b.parquet")
    content = (tmp_path / "mixed/a.parquet").read_bytes()
    (tmp_path / "cut.parquet").write_bytes(content[:-100])
    (tmp_path / "packed.parquet.gz").write_bytes(gzip.compress(content, 1))
    for name, message in {
        "unjudged.parquet": "row 5001: grade is empty",
        "worded.parquet": '"f1" holds numbers as text',
        "table.csv": "not plain Parquet",
        "packed.parquet.gz": "not plain Parquet",
        "empty": "without .parquet files",
        "mixed": "b.parquet has other columns",
        "cut.parquet": "not a whole Parquet file",
    }.items():
        with pytest.raises(RerankError, match=message):
            run("train", "--data", name, "--stream", "--out", "m")
