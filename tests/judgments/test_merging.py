import pytest

from rerank_server.core.errors import RerankError
from rerank_trainer.judgments.merging import MERGED

HEADER = "query,doc,grade\n"


def test_each_dropped_row_is_counted_under_its_reason_with_its_line(read):
    judgments = read(HEADER + '"two\nlines",p,1\n\n,p,1\na,,1\na,p,n/a\na,q,unrateable\na,p,3\na,p,0\n')
    lines = {reason: [e.split(", ")[-1] for e in lost.examples] for reason, lost in judgments.dropped.items()}
    assert lines == {
        "no query": ["line 5"],
        "no document id": ["line 6"],
        "no grade, so unjudged": ["line 7", "line 8"],
        MERGED: ["line 10"],
    }
    assert judgments.n_read == 7
    assert judgments.table["where"][1].endswith("line 9")


def test_repeats_get_the_mean_and_keep_the_place_of_the_first(read):
    judgments = read("query,doc,grade,weight\nb,p,3,1\na,p,0.1,\nb,p,0,3\na,p,0.1,\n", HEADER + "a,p,0.1\n")
    assert judgments.table.drop("where").rows() == [("b", "b", "p", 1.5, 2), ("a", "a", "p", 0.1, 1)]


def test_files_that_number_their_queries_apart_are_joined_by_text(triples):
    rows = triples("2 qid:1 # p lamp\n1 qid:2 # p shelf\n", "3 qid:1 # p shelf\n")
    assert rows == [("lamp", "p", 2), ("shelf", "p", 2)]


def test_a_file_with_ids_and_texts_links_files_that_have_one_of_them(read):
    table = read(HEADER + "lamp,a,1\n", "7 0 b 1\n", "qid,query,doc,grade\n7,lamp,c,1\n").table
    assert table["query_id", "query"].rows() == [("7", "lamp")] * 3


def test_two_ids_with_one_text_stay_two_queries(read):
    assert read("qid,query,doc,grade\n1,lamp,p,1\n01,lamp,p,0\n").table["query_id"].to_list() == ["1", "01"]


@pytest.mark.parametrize(
    "grades",
    [
        {"Exact": 2, "partial": 1, "IRRELEVANT": 0},
        {"Exact": 100, "Substitute": 10, "Irrelevant": 0},
        {"Relevant": 1, "not_relevant": 0},
        {"Highly relevant": 3, "Relevant": 2, "Non-relevant": 0},
        {"Perfect": 4, "Fair": 1, "Bad": 0},
        {"TRUE": 1, "FALSE": 0},
    ],
)
def test_words_take_one_scale_across_all_files(triples, grades):
    assert [row[2] for row in triples(*(f"{HEADER}a,{word},{word}\n" for word in grades))] == [
        *grades.values()
    ]


def test_a_word_among_numbers_is_not_guessed(triples):
    with pytest.raises(RerankError, match='line 3: the grade is "good"'):
        triples(HEADER + "a,p,1\na,q,good\n")
