import gzip
import io
import re

import polars as pl
import pytest
import xlsxwriter

from rerank_server.core.errors import RerankError
from rerank_trainer.judgments import read_judgments, workbench_judgments

EXPECTED = [("café lamp", "007", 3.0), ("café lamp", "7", 0.0), ("NA", "p9", 1.5)]
CSV = "query,doc_id,grade\ncafé lamp,007,3\ncafé lamp,7,0\nNA,p9,1.5\n"
RECORDS = [{"query": query, "doc_id": doc, "grade": grade} for query, doc, grade in EXPECTED]


def per_query(entry):
    return [entry(query, {d: g for q, d, g in EXPECTED if q == query}) for query in ("café lamp", "NA")]


def listed(grades, id_key):
    return [{id_key: doc, "rating": grade} for doc, grade in grades.items()]


def parquet(data):
    pl.DataFrame(data).write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


def workbook(**sheets):
    with xlsxwriter.Workbook(buffer := io.BytesIO()) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for n, row in enumerate(rows):
                sheet.write_row(n, 1, row)
    return buffer.getvalue()


def request(query, grades):
    body = {"bool": {"must": [{"match": {"title": query}}], "filter": {"match": {"status": "live"}}}}
    return {"id": f"id {query}", "request": {"query": body}, "ratings": listed(grades, "_id")}


WORKBENCH = {"judgmentRatings": per_query(lambda q, g: {"query": q, "ratings": listed(g, "docId")})}
SHEET = [
    [],
    ["Round 2"],
    ["Query", "SKU", "Rating"],
    ["café lamp", "007", 3],
    ["café lamp", 7, 0],
    ["NA", "p9", 1.5],
]
FILES = {
    "workbench": WORKBENCH,
    "workbench get": {"hits": {"hits": [{"_source": {"status": "COMPLETED", **WORKBENCH}}]}},
    "rank_eval": {"requests": per_query(request)},
    "rank_eval template": {
        "requests": per_query(
            lambda q, g: {"id": q, "params": {"field": "x", "query_string": q}, "ratings": listed(g, "_id")}
        )
    },
    "quepid ratings": {"queries": per_query(lambda q, g: {"query": q, "ratings": g})},
    "quepid case": {"queries": per_query(lambda q, g: {"query_text": q, "ratings": listed(g, "doc_id")})},
    "quepid book": {
        "query_doc_pairs": [
            {"query_text": q, "doc_id": d, "judgements": [{"rating": g}, {"rating": 0, "unrateable": True}]}
            for q, d, g in EXPECTED
        ]
    },
    "quepid rre": {
        "queries": per_query(
            lambda q, g: {"placeholders": {"$query": q}, "relevant_documents": {d: {"gain": g[d]} for d in g}}
        )
    },
    "rre by grade": {
        "topics": per_query(
            lambda q, g: {
                "query_groups": [
                    {
                        "queries": [{"placeholders": {"$text": q}}],
                        "relevant_documents": {g[d]: [d] for d in g},
                    }
                ]
            }
        )
    },
    "quepid basic": CSV.replace("doc_id,grade", "docid,rating") + "no ratings,,",
    "quepid detailed": "Team Name,Case Name,Case ID,Query Text,Doc ID,Doc Position,Title,Rating,id,weight\r\n"
    + "".join(f't,c,1,{q},{d},1,"a, b",{g},x,2 kg\r\n' for q, d, g in EXPECTED)
    + "t,c,1,no results\r\n",
    "quepid book csv": "query,docid,Ann,Anonymous\ncafé lamp,007,3,\ncafé lamp,7,,0\nNA,p9,1,2\nNA,p8,,\n",
    "quepid ltr": "3.0 qid:41 # 007 café lamp\n0.0 qid:41 # 7 café lamp\n1.5 qid:42 # p9 NA",
    "json array": RECORDS,
    "json lines": pl.DataFrame(RECORDS).with_columns(topics=[1]).write_ndjson(),
    "parquet": parquet(RECORDS),
    "excel": workbook(Notes=[["Read me"]], Grades=SHEET),
    "gzip": gzip.compress(CSV.encode()),
    "tabs": CSV.replace(",", "\t"),
    "semicolons": "sep=;\n" + CSV.replace(",", ";").replace(".", ","),
    "quoted decimal comma": CSV.replace("1.5", '"1,5"'),
    "title and empty rows": "Round 2 of 3\n,,\n\n" + CSV.replace("\n", "\n\n,,\n"),
    "letter case and spaces": CSV.replace("query,doc_id,grade", "QUERY,Doc ID,Grade").replace(",", " , "),
    "carriage returns": CSV.replace("\n", "\r"),
    "joined files": CSV.replace("NA,", "query,doc_id,grade\nNA,"),
    "lookalike characters": CSV.replace("é l", "e\u0301\u00a0l", 1),
    **{encoding: CSV.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")},
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_of_one_list_reads_the_same(triples, name):
    assert triples(FILES[name]) == EXPECTED


def test_workbench_failures_are_unjudged_not_zero():
    entry = {"query": "lamp", "ratings": [{"docId": "p1", "rating": "0.900"}], "failures": [{"docId": "p7"}]}
    judgments = workbench_judgments({"judgmentRatings": [entry]}, "lamps")
    assert judgments.table["doc_id", "grade"].rows() == [("p1", 0.9)]
    assert judgments.dropped["no grade, so unjudged"].examples == ("lamps, judgmentRatings[0], failures[0]",)


def test_stray_quotes_in_tsv_are_text_and_eat_no_rows(triples):
    rows = triples('query\tdoc\tgrade\n"12 inch\ta\t1\nlamp\tb\t0\npipe 3"\tc\t2\n')
    assert rows == [('"12 inch', "a", 1), ("lamp", "b", 0), ('pipe 3"', "c", 2)]


def test_ids_that_pandas_made_floats_are_whole_again(triples):
    assert triples("query,doc,grade\na,7555.0,1\na,,1\n") == [("a", "7555", 1)]
    assert [row[1] for row in triples("query,doc,grade\na,1.0,1\na,1.10,1\n")] == ["1.0", "1.10"]


def test_esci_keeps_its_split_and_its_published_gains(read):
    columns = {"example_id": [0, 1, 2, 3], "query": "lamp", "query_id": 8, "product_id": list("abcd")}
    table = read(parquet({**columns, "esci_label": list("ESCI"), "split": "test"})).table
    assert table["grade"].to_list() == [100, 10, 1, 0]
    assert table.drop("where").row(0) == ("8", "lamp", "a", 100, "test")


@pytest.mark.parametrize(
    ("name", "content", "queries_name", "queries"),
    [
        (
            "qrels/test.tsv",
            "query-id\tcorpus-id\tscore\n51\tp\t2\n",
            "queries.jsonl",
            '{"_id": "51", "text": "a b"}',
        ),
        (
            "label.csv",
            "id\tquery_id\tproduct_id\tlabel\n0\t51\tp\tExact\n",
            "query.csv",
            "query_id\tquery\n51\ta b\n",
        ),
    ],
)
def test_beir_and_wands_texts_are_found_beside_the_judgments(save, name, content, queries_name, queries):
    save(queries, queries_name)
    assert read_judgments([save(content, name)]).table.drop("where").rows() == [("51", "a b", "p", 2)]


@pytest.mark.parametrize(
    "topics",
    [
        "<top>\n<num> Number: 051\n<title> Topic: a\n& b\n<desc> Description:\nlong\n</top>",
        '<topics><topic number="51" type="x"><query>a &amp; b</query></topic></topics>',
        "50\tother\n51\ta & b\r\n",
        "qid,text\n51,a & b\n",
    ],
)
def test_qrels_take_texts_from_a_named_file(triples, save, topics):
    rows = triples("# pool 1\n51 0 p -1\n52 Q0 p 3.0\n", queries=save(topics))
    assert rows == [("a & b", "p", -1), (None, "p", 3)]


@pytest.mark.parametrize(
    ("content", "message", "options", "expected"),
    [
        ("query,doc,grade,rating\na,p,1,2\n", "--grade-column", {"grade_column": "Rating"}, ("a", "p", 2)),
        ("ask,doc,grade\na,p,1\n", "--query-column", {"query_column": "ask"}, ("a", "p", 1)),
        ("query,film,grade\na,p,1\n", "--doc-column", {"doc_column": "film"}, ("a", "p", 1)),
        ("query,doc,Al,Bo\na,p,1,2\n", "--grade-column", {"grade_column": ["Al", "Bo"]}, ("a", "p", 1.5)),
        ('query,doc,grade\na,p,"1,250"\n', "--decimal-comma", {"decimal_comma": True}, ("a", "p", 1.25)),
        (
            "query\tdoc\tgrade\na\tp\t1,250\n",
            "--no-decimal-comma",
            {"decimal_comma": False},
            ("a", "p", 1250),
        ),
        ("query,doc,grade\na,p,Gut\n", "--grade-map", {"grade_map": {"gut": 2}}, ("a", "p", 2)),
        (
            "qid,query,doc,grade\n1,a,p,1\n1,b,p,0\n",
            "--query-id-column",
            {"query_id_column": "query"},
            ("a", "p", 1),
        ),
        (workbook(One=SHEET, Two=SHEET), "--sheet", {"sheet": "Two"}, EXPECTED[0]),
        (
            CSV.replace("é", "e").encode("utf-16-le"),
            "--encoding",
            {"encoding": "utf-16-le"},
            ("cafe lamp", "007", 3),
        ),
    ],
    ids=range(10),
)
def test_an_ambiguous_file_names_the_flag_that_settles_it(triples, content, message, options, expected):
    with pytest.raises(RerankError, match=message):
        triples(content)
    assert triples(content, **options)[0] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "is empty"),
        ("query,doc,grade\n", "Found no judgments"),
        (CSV + "a,p,hgih\n", 'line 5: the grade is "hgih"'),
        (CSV + "a,p,inf\n", "line 5: the grade is inf"),
        (CSV + "a, b,p,1\n", "line 5: the row has 4 cells"),
        (CSV + '"a,p,1\nb,p,1\n', "line 5: cannot split"),
        (CSV + "a,1.23457E+12,1\n", "line 5: doc_id is"),
        ("query,doc,grade,weight\na,p,1,-2\n", 'line 2: weight is "-2"'),
        ("query,doc,grade,split\na,p,1,tset\n", 'line 2: split is "tset"'),
        ("query,doc,grade,grade\na,p,1,2\n", "could both be"),
        ("lamp,p1,3\nlamp,p2,0\n", "add a header row"),
        ("1 0 p 1\n1 0 q\n", "line 2: found 3 fields"),
        ('{"judgmentRatings": [\n{"query": ', "line 2: not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ([RECORDS[0], 2], "record 2"),
        ([{"query": "a", "doc": ["p", "q"], "grade": 1}], "Give each cell one value"),
        ({"judgmentRatings": [{"query": "a"}]}, "GET the list by id"),
        ({"judgmentRatings": [{"query": "a", "ratings": [3]}]}, '"ratings" to be a list of objects'),
        ({"judgmentRatings": [{"query": "a", "ratings": [{"docId": ["p"], "rating": 1}]}]}, "ratings[0]"),
        ({"status": "PROCESSING", **WORKBENCH}, "status is PROCESSING"),
        ({"querySetQueries": []}, "query set"),
        (b"PK\x03\x04 cut", "not a readable spreadsheet"),
        (workbook(One=[*SHEET, [], ["a", "p", "x"]]), 'sheet "One", row 8'),
    ],
    ids=range(23),
)
def test_bad_input_says_where_and_what(read, content, message):
    with pytest.raises(RerankError, match=re.escape(message)):
        read(content)


def test_a_missing_file_and_a_folder_are_user_errors(tmp_path):
    for path in (tmp_path / "absent.csv", tmp_path):
        with pytest.raises(RerankError, match="cannot read"):
            read_judgments([path])


@pytest.mark.parametrize(
    ("pattern", "n_read", "n_queries", "has_text"),
    [
        ("msrd/movies-judgments.tsv.gz", 384_755, 16_279, True),
        ("scifact/qrels/train.tsv", 919, 809, True),
        ("scifact/qrels/test.tsv", 339, 300, True),
        ("cmrc2018/cmrc2018_dev.json", 3_219, 3_219, True),
        ("formats/srw_esci_judgments.json", 6_678, 150, True),
        ("formats/srw_llm_judgments.json", 1_080, 27, True),
        ("formats/hello_ltr_title_judgments.txt", 1_390, 40, True),
        ("formats/hello_ltr_title_features.csv", 1_390, 40, True),
        ("formats/rre_ratings.json", 30, 1, True),
        ("formats/trec_qrels_graded.txt", 3_681, 3, False),
        ("mq2008/S?.txt", 15_211, 784, False),
        ("ohsumed/S?.txt", 16_140, 106, False),
        ("lightgbm-lambdarank/rank.t*[nt]", 3_773, 251, False),
    ],
)
def test_public_lists_are_read_whole(public_data, pattern, n_read, n_queries, has_text):
    judgments = read_judgments(sorted(public_data.glob(pattern)))
    table = judgments.table
    assert (judgments.n_read, len(table), table["query_id"].n_unique()) == (n_read, n_read, n_queries)
    assert table["query"].count() == n_read * has_text


def test_the_workbenchs_sample_that_lists_each_query_twice_is_merged(public_data):
    judgments = read_judgments([public_data / "formats/srw_import_judgments_small.json"])
    assert (judgments.n_read, len(judgments.table)) == (80, 40)


def test_wands_query_file_gives_texts(public_data, triples):
    labels = "id\tquery_id\tproduct_id\tlabel\n" + "".join(f"{n}\t{n}\tp\tPartial\n" for n in range(488))
    rows = triples(labels, queries=public_data / "formats/wands_query.csv")
    assert sum(query is not None for query, _, _ in rows) == 480
