import csv
import json

import ir_measures
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rerank_cli.commands.judgments import judgments_app
from rerank_server.core.errors import RerankError
from rerank_trainer.judgments import read_judgments, workbench_judgments
from rerank_trainer.judgments.export import write_judgments

CSV = "query,doc,grade\ndesk lamp,007,3\ndesk lamp,p2,0\n=1+1,@p,-1\n"

TEXTS = (st.text(max_size=6) | st.text("'=+-@#\",;\t\r\n a1é", max_size=5)).filter(str.strip)


def run(*arguments):
    judgments_app(
        [str(argument) for argument in arguments], result_action="return_value", exit_on_error=False
    )


@pytest.mark.parametrize("name", ["out.csv", "out.json"])
@given(rows=st.lists(st.tuples(TEXTS, TEXTS, st.floats(-1e6, 1e6)), min_size=1, max_size=4))
def test_an_export_reads_back_the_same(tmp_path_factory, name, rows):
    entries = [{"query": query, "ratings": [{"docId": doc, "rating": grade}]} for query, doc, grade in rows]
    judgments = workbench_judgments({"judgmentRatings": entries})
    write_judgments(judgments, path := tmp_path_factory.mktemp("export") / name)
    assert set(read_judgments([path]).table.drop("where").rows()) == set(judgments.table.drop("where").rows())


def test_no_text_in_a_csv_starts_a_formula(read, tmp_path):
    write_judgments(read(CSV), path := tmp_path / "out.csv")
    assert list(csv.reader(path.read_text().splitlines()))[-1] == ["'=1+1", "'@p", "-1"]


def test_the_workbench_gets_string_ratings_and_one_entry_per_text(read, tmp_path):
    notes = write_judgments(
        read("qid,query,doc,grade\n1,a,p,3\n2,a,p,0\n2,a,q,1\n"), path := tmp_path / "x.json"
    )
    ratings = [{"docId": "p", "rating": "1.5"}, {"docId": "q", "rating": "1"}]
    expected = {
        "name": "x",
        "type": "IMPORT_JUDGMENT",
        "judgmentRatings": [{"query": "a", "ratings": ratings}],
    }
    assert json.loads(path.read_text()) == expected
    assert "merged" in notes[0]


def test_ir_measures_reads_our_qrels_and_we_find_their_texts_again(read, tmp_path):
    write_judgments(read(CSV), path := tmp_path / "out.qrels")
    qrels = [qrel[:3] for qrel in ir_measures.read_trec_qrels(str(path))]
    assert qrels == [("1", "007", 3), ("1", "p2", 0), ("2", "@p", -1)]
    assert read_judgments([path]).table["query"].to_list() == ["desk lamp", "desk lamp", "=1+1"]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("1 0 p 1\n", "out.json", "--queries"),
        (CSV + "a,p 1,1\n", "out.qrels", "line 5"),
        (CSV, "out.xml", "--format"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_and_nothing_is_written(read, tmp_path, content, name, message):
    with pytest.raises(RerankError, match=message):
        write_judgments(read(content), tmp_path / name)
    assert not list(tmp_path.glob("*out*"))


def test_show_prints_one_json_object_and_the_ledger_apart(save, capsys):
    path = save("ask,film,mark\na,p,gut\na,q,so so\nb,p,gut\nb,q,\n")
    columns = ["--query-column", "ask", "--doc-column", "film", "--grade-column", "mark"]
    run("show", path, *columns, "--grade-map", "gut=10, so so=0.5", "--json")
    out, err = capsys.readouterr()
    summary = json.loads(out)
    assert (summary["n_queries"], summary["n_judgments"], summary["grades"]) == (2, 3, {"0.5": 1, "10": 2})
    assert summary["gain"] == "the grade itself"
    assert f"Left out 1 row: no grade, so unjudged ({path}, line 5)" in err


def test_show_prints_the_columns_and_the_gain(save, capsys):
    run("show", save(CSV))
    out = capsys.readouterr().out
    assert "columns query, doc, grade" in out
    assert "Gain: 2^grade - 1" in out


def test_convert_merges_its_sources_and_never_overwrites_one(save, tmp_path):
    sources = [save(CSV, "a.csv"), save("query,doc,grade\nshelf,p,1\n", "b.csv")]
    run("convert", *sources, "--out", tmp_path / "all", "--format", "workbench")
    assert len(json.loads((tmp_path / "all").read_text())["judgmentRatings"]) == 3
    with pytest.raises(RerankError, match="another name"):
        run("convert", *sources, "--out", sources[0])
