import gzip
import json
import subprocess
import sys
from dataclasses import fields

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.datasets import load_svmlight_file

from rerank_server.core.errors import RerankError
from rerank_trainer.datasets import file_header, letor_rows
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.feature_files import read_feature_file, write_feature_file

NAN = float("nan")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def read(content, **options):
        path = tmp_path_factory.mktemp("features") / "data.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_feature_file(path, **options)

    return read


def small_dataset():
    return RankingDataset.from_rows(
        np.array([[0.1, NAN], [0, 7], [-2.5, 1e-30]]),
        np.array([2, 0, 0.5]),
        np.array(["desk lamp", "desk lamp", "NA"], dtype=object),
        ["label", "title bm25"],
        doc_ids=np.array(["007", "a b#c", "d"], dtype=object),
    )


def test_scattered_rows_are_grouped_and_omitted_is_zero_and_nan_is_missing(read):
    data = read("2 qid:b 1:0.5 3:nan\n\n0 qid:a 2:-1e2\n# aside\n1.5 qid:b 3:None 1:+.25")
    np.testing.assert_array_equal(data.features, [[0.5, 0, NAN], [0.25, 0, NAN], [0, -100, 0]])
    assert data.labels.tolist() == [2, 1.5, 0]
    assert (data.query_ids.tolist(), data.offsets.tolist()) == (["b", "a"], [0, 2, 3])
    assert (data.feature_names, data.provenance) == (("f1", "f2", "f3"), {"sparse": True})


def test_a_feature_has_one_name_whatever_else_its_file_holds(read):
    train, test = read("1 qid:1 0:5 2:7 3:1\n"), read("1 qid:1 2:7\n")
    assert dict(zip(train.feature_names, train.features[0], strict=True)) == {
        "f0": 5,
        "f1": 0,
        "f2": 7,
        "f3": 1,
    }
    assert dict(zip(test.feature_names, test.features[0], strict=True)) == {"f1": 0, "f2": 7}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_hello_ltr_comments_are_read_however_the_file_is_saved(read, newline, encoding, pack):
    lines = ["# qid:1: café 2*4*3", "", "3\tqid:1\t1:7.25 # p-1\tcafé", "0\tqid:2\t1:1 # 007\toak shelf"]
    data = read(pack(newline.join(lines).encode(encoding)))
    assert (data.queries.tolist(), data.doc_ids.tolist()) == (["café 2*4", "oak shelf"], ["p-1", "007"])
    assert (data.features.tolist(), data.weights.tolist()) == ([[7.25], [1]], [3, 1])


def test_titles_in_comments_are_not_taken_for_the_query(read):
    data = read("4 qid:1 1:9 # 7555 Rambo\n3 qid:1 1:8 # 1370 Rambo III\n")
    assert (data.queries, data.doc_ids.tolist()) == (None, ["7555", "1370"])


def test_numbers_equal_pythons_even_beside_the_midpoints_of_float32(read):
    random = np.random.default_rng(0)
    singles = random.integers(0, 0x7F7FFFFF, 3000, dtype=np.uint32).view(np.float32)
    midpoints = (singles.astype(np.float64) + np.nextafter(singles, np.float32(np.inf))) / 2
    values = np.r_[singles, midpoints, np.nextafter(midpoints, 0), -np.nextafter(midpoints, np.inf)].tolist()
    texts = [form % value for value in values for form in ("%r", "%.9g", "%.16E", "%.6f", "%.30g")]
    texts += [
        "-0",
        "1.",
        "1e400",
        "1e-400",
        "1e99999",
        "0." + "0" * 90 + "1e91",
        "0" * 40 + "12",
        "-inf",
        "1e39",
    ]
    data = read("".join(f"0 qid:1 1:{text}\n" for text in texts))
    with np.errstate(over="ignore"):
        assert data.features.tobytes() == np.array([float(text) for text in texts], np.float32).tobytes()


@given(st.text("0123456789.eE+-na", max_size=7))
def test_a_value_is_accepted_only_if_python_accepts_it(read, text):
    try:
        with np.errstate(over="ignore"):
            expected = np.float32(float(text))
    except ValueError:
        with pytest.raises(RerankError, match="is not a number"):
            read(f"1 qid:1 1:{text}\n")
    else:
        np.testing.assert_array_equal(read(f"1 qid:1 1:{text}\n").features, [[expected]])


def test_blocks_join_in_order_and_count_lines_throughout(read, monkeypatch):
    monkeypatch.setattr(letor_rows, "BLOCK_BYTES", 41)
    text = "".join(f"{n % 3} qid:{n // 7} {n // 50 + 1}:{n} # d{n}\r\n\r\n" for n in range(200))
    data = read(text)
    assert data.features.sum(axis=1).tolist() == list(range(200))
    assert data.features.argmax(axis=1).tolist() == [n // 50 for n in range(200)]
    assert (data.doc_ids[199], data.n_queries) == ("d199", 29)
    with pytest.raises(RerankError, match="line 401"):
        read(text + "1 qid:1 1:x\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 qid:1 999999999:1", 'line 2: "999999999:1" is past the limit of 10,000'),
        (f"1 qid:1 {2**64 + 1}:1", "past the limit"),
        ("1 qid:1 1:0,5", 'line 2: "0,5" is not a number'),
        ("1 qid:1 1:1 1:2", 'line 2: "1:2" repeats'),
        ("1 qid:1 -1:2", 'line 2: "-1:2" is not an entry'),
        ("1 qid:1 1:1 2", 'line 2: "2" is not an entry'),
        ("1 qid:1 1:", "line 2"),
        ("1 q", "line 2"),
        ("nan qid:1 1:1", 'line 2: "nan" is no label'),
        ("high qid:1 1:1", 'line 2: "high" is not a number'),
        ("1 1:1", "line 2: the row has no qid"),
    ],
)
def test_a_bad_line_is_named(read, line, message):
    with pytest.raises(RerankError, match=message):
        read("0 qid:1 1:1\n" + line)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("1 qid:1 # p1 lamp\n", "no features"),
        ("1 qid:1 9999:1\n" * 30_000, "too sparse"),
        (gzip.compress(b"1 qid:1 1:1\n" * 99)[:-9], "cannot read"),
        (b"PAR1 and no more", "not a whole Parquet file"),
        ("qid,label,x\n1,1,2\n1,0,3\n1,0,3o\n", 'line 4: x is "3o"'),
        ("qid,label,x\n1,,2\n", "line 2: label is empty"),
        ("qid,mark,x\n1,1,2\n", "--grade-column"),
    ],
    ids=range(8),
)
def test_an_unusable_file_is_refused(read, content, message):
    with pytest.raises(RerankError, match=message):
        read(content)


@pytest.mark.parametrize("side", ["train.query", "train.group"])
def test_groups_come_from_a_side_file_that_has_to_fit(tmp_path, side):
    (path := tmp_path / "train").write_text("1 1:1\n0 2:1\n2 1:3\n")
    with pytest.raises(RerankError, match=r"train\.query"):
        read_feature_file(path)
    (tmp_path / side).write_text("2\n2\n")
    with pytest.raises(RerankError, match="counts 4 rows"):
        read_feature_file(path)
    (tmp_path / side).write_text("2\n1\n")
    assert read_feature_file(path).offsets.tolist() == [0, 2, 3]


def test_a_table_gives_its_numeric_columns_but_not_its_ids(read):
    data = read(";QID;Doc ID;rating;Label;title;new\n0;07;11;1.234,5;2;a;true\n1;7;12;;0;b;FALSE\n")
    assert (data.feature_names, data.provenance) == (("rating", "new"), {"ignored_columns": ["title"]})
    np.testing.assert_array_equal(data.features, [[1234.5, 1], [NAN, 0]])
    assert (data.query_ids.tolist(), data.labels.tolist()) == (["07", "7"], [2, 0])


def test_another_tools_parquet_is_read_as_a_table(tmp_path):
    columns = {"session": [5, 6, 5], "clicked": [1, 0, 0], "x": [0.5, None, 2.0], "tags": [[1], [2], []]}
    pl.DataFrame(columns).write_parquet(path := tmp_path / "table.parquet")
    data = read_feature_file(path, query_column="session", grade_column="clicked")
    np.testing.assert_array_equal(data.features, [[0.5], [2], [NAN]])
    assert (data.query_ids.tolist(), data.labels.tolist()) == (["5", "6"], [1, 0, 0])


@st.composite
def datasets(draw):
    text = st.text(max_size=6) | st.sampled_from(
        ["1", "01", "label", "*", "^a$", "a\nb", " score=1", "%20", "#"]
    )
    ids = draw(st.lists(text, min_size=1, max_size=3, unique=True))
    names = draw(st.lists(text, min_size=1, max_size=3, unique=True))
    offsets = np.cumsum([0] + [draw(st.integers(1, 3)) for _ in ids])
    n_rows = int(offsets[-1])

    def texts(size):
        return st.lists(text, min_size=size, max_size=size).map(lambda items: np.array(items, dtype=object))

    doubles = arrays(np.float64, n_rows, elements=st.floats(allow_nan=False, allow_infinity=False))
    return RankingDataset(
        features=draw(arrays(np.float32, (n_rows, len(names)))),
        labels=draw(doubles),
        offsets=offsets,
        feature_names=tuple(names),
        query_ids=np.array(ids, dtype=object),
        queries=draw(st.none() | texts(len(ids))),
        doc_ids=draw(st.none() | texts(n_rows)),
        first_stage_scores=draw(st.none() | arrays(np.float32, n_rows)),
        weights=draw(st.none() | doubles),
        categorical=tuple(names[: draw(st.integers(0, 1))]),
        provenance=draw(st.dictionaries(text, text | st.integers(), max_size=2)),
    )


@pytest.mark.parametrize("name", ["out.parquet", "out.txt", "out.letor.gz"])
@given(dataset=datasets())
def test_our_files_give_back_everything(tmp_path_factory, name, dataset):
    write_feature_file(dataset, path := tmp_path_factory.mktemp("round") / name)
    again = read_feature_file(path)
    for field in fields(dataset):
        expected, actual = getattr(dataset, field.name), getattr(again, field.name)
        if isinstance(expected, np.ndarray):
            np.testing.assert_array_equal(actual, expected, field.name, strict=True)
        else:
            assert actual == expected


def test_scikit_learn_reads_our_letor(tmp_path):
    write_feature_file(dataset := small_dataset(), path := tmp_path / "out.txt")
    features, labels, qids = load_svmlight_file(path, query_id=True, dtype=np.float32)
    np.testing.assert_array_equal(features.toarray(), dataset.features)
    assert (labels.tolist(), qids.tolist()) == ([2, 0, 0.5], [1, 1, 2])


@pytest.mark.parametrize("name", ["out.parquet", "out.txt"])
def test_a_newer_format_is_refused(tmp_path, monkeypatch, name):
    with monkeypatch.context() as future:
        future.setattr(file_header, "FORMAT_VERSION", 99)
        write_feature_file(small_dataset(), tmp_path / name)
    with pytest.raises(RerankError, match="format version 99"):
        read_feature_file(tmp_path / name)


def test_our_letor_cut_off_within_a_row_is_refused(tmp_path, read):
    write_feature_file(small_dataset(), path := tmp_path / "out.txt")
    text = path.read_text()
    for end in (text.rindex(" 2:"), text.rindex(" #")):
        with pytest.raises(RerankError, match="damaged"):
            read(text[:end])


def test_an_unknown_suffix_writes_nothing(tmp_path):
    with pytest.raises(RerankError, match=r"\.parquet"):
        write_feature_file(small_dataset(), tmp_path / "out.csv")
    assert not list(tmp_path.iterdir())


def test_reading_letor_imports_neither_polars_nor_scikit_learn(tmp_path):
    (path := tmp_path / "data.txt").write_text("1 qid:1 1:1\n")
    script = (
        "import json, pathlib, sys; from rerank_trainer.datasets.feature_files import read_feature_file;"
        "read_feature_file(pathlib.Path(sys.argv[1])); print(json.dumps(list(sys.modules)))"
    )
    modules = json.loads(subprocess.check_output([sys.executable, "-c", script, path]))
    assert {"polars", "sklearn", "numba"}.intersection(modules) == {"numba"}


@pytest.mark.parametrize(
    ("pattern", "n_queries"),
    [
        ("mq2008/S?.txt", 784),
        ("ohsumed/S?.txt", 106),
        ("mslr-sample/*.txt", 36),
        ("lightgbm-*/rank.t*[nt]", 251),
    ],
)
def test_public_files_equal_scikit_learns_reading(public_data, pattern, n_queries):
    found = 0
    for path in public_data.glob(pattern):
        data = read_feature_file(path)
        features, labels = load_svmlight_file(path, dtype=np.float32, zero_based=False)
        np.testing.assert_array_equal(data.features, features.toarray())
        np.testing.assert_array_equal(data.labels, labels)
        found += data.n_queries
    assert found == n_queries


def test_hello_ltrs_feature_table_is_read_whole(public_data):
    data = read_feature_file(public_data / "formats/hello_ltr_title_features.csv")
    assert (data.n_rows, data.n_queries) == (1390, 40)
    assert data.feature_names == ("features0", "features1", "features2")
