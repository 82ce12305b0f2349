import gzip
import json
import random

import pytest
from polars.testing import assert_frame_equal

from rerank_server.core.errors import RerankError
from rerank_trainer.clicks import impressions, label_clicks, read_click_files
from rerank_trainer.clicks.impressions import DUPLICATE, LATE, NOT_SHOWN, REORDERED, TOO_LATE, UNKNOWN_SEARCH
from tests.clicks.logs import counts, event, json_lines, labels_of, search, shop_log

LOG = shop_log()
CLICKS = [record for record in LOG if record.get("action_name") == "click"]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return labels_of(tmp_path_factory.mktemp("clean"), LOG)


def shown(labels):
    return labels.table["query", "doc_id", "impressions", "clicks"].rows()


def test_a_clean_log_is_used_whole_and_ids_stay_text(clean):
    assert (clean.n_read, clean.n_used, clean.dropped, clean.noted) == (len(LOG), len(LOG), {}, {})
    assert clean.table["query"].unique(maintain_order=True).to_list() == ["NA", "café", "lamp"]
    assert clean.table.sort("grade").tail(3)["doc_id"].to_list() == ["007"] * 3


def response(documents):
    return {"took": 1, "hits": {"hits": [{"_id": "x", "_source": document} for document in documents]}}


SHAPES = {
    "gzip": lambda: gzip.compress(json_lines(LOG).encode()),
    "bulk": lambda: json_lines(line for record in LOG for line in ({"index": {"_index": "u"}}, record)),
    "hits": lambda: json_lines(response(LOG)["hits"]["hits"]),
    "response": lambda: json.dumps(response(LOG), indent=1),
    "pages": lambda: json_lines([response(LOG[:100]), response(LOG[100:])]),
    "array": lambda: "[\n" + ",\n".join(map(json.dumps, LOG)) + "\n]\n",
    "blank lines and CRLF": lambda: json_lines(LOG).replace("\n", "\r\n\r\n").rstrip(),
    "upper case": lambda: json_lines(LOG).replace('"click"', '"CLICK_THROUGH"'),
    "numeric ids": lambda: json_lines(LOG).replace('"7"', "7"),
    "UBI 1.0": lambda: json_lines(LOG).replace('"ordinal": 2', '"ordinal": {"index": 2}'),
    "from 1": lambda: shop_log(base=lambda n: 1),
    "both bases": lambda: shop_log(base=lambda n: n % 2),
    **{name: lambda name=name: json_lines(LOG).encode(name) for name in ("utf-8-sig", "utf-16", "cp1252")},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_labels(tmp_path, clean, shape):
    labels = labels_of(tmp_path, SHAPES[shape]())
    assert_frame_equal(labels.table, clean.table)
    assert labels.n_read == labels.n_used == len(LOG)


def test_a_messy_log_gives_the_same_labels_and_is_counted(tmp_path, clean, monkeypatch):
    monkeypatch.setattr(impressions, "_PART_ROWS", 300)
    delayed = [{**r, "timestamp": "2031-01-01T00:00:00+01:00"} if r in CLICKS[:4] else r for r in LOG]
    orphans = [event("click", "nobody's", "a", 0), event("click", "s1", "unshown", 0, user_query="other")]
    messy = delayed + LOG[20:70] + orphans
    random.Random(0).shuffle(messy)
    labels = labels_of(tmp_path, messy)
    assert_frame_equal(labels.table, clean.table)
    assert counts(labels.dropped) == {DUPLICATE: 50, NOT_SHOWN: 1, UNKNOWN_SEARCH: 1}
    assert labels.n_used == len(LOG)
    assert labels.dropped[NOT_SHOWN].examples == (f"{tmp_path}/log.json, line {messy.index(orphans[1]) + 1}",)


def test_late_and_reordered_events_are_counted_and_late_ones_can_be_left_out(tmp_path):
    log = [
        event("click", "s", "a", timestamp="2026-03-01T09:00:05.120Z"),
        search("s", "lamp", ["a", "b"], timestamp="2026-03-01T10:00:00+01:00"),
        event("click", "s", "b", timestamp="2026-03-01T11:00:00"),
    ]
    labels = labels_of(tmp_path, log)
    assert counts(labels.noted) == {LATE: 1, REORDERED: 1}
    assert shown(labels) == [("lamp", "a", 1, 1), ("lamp", "b", 1, 1)]
    labels = labels_of(tmp_path, log, max_delay_minutes=119)
    assert counts(labels.dropped) == {TOO_LATE: 1}
    assert shown(labels) == [("lamp", "a", 1, 1), ("lamp", "b", 1, 0)]


def test_lines_that_are_not_events_are_reported(tmp_path, clean):
    labels = labels_of(tmp_path, 'd": 1}\n' + json_lines([*LOG, [1], {"x": 1}]) + '{"action_name": "cli')
    assert_frame_equal(labels.table, clean.table)
    ((reason, lost),) = labels.dropped.items()
    assert (reason[:9], lost.count) == ("malformed", 4)
    assert [int(place.split()[-1]) for place in lost.examples] == [1, len(LOG) + 2, len(LOG) + 3]


@pytest.mark.parametrize("key", ["query_response_object_ids", "query_response_objects_ids"])
def test_impressions_say_what_was_shown_and_else_the_hit_list_does(tmp_path, key):
    log = [
        search("s1", "lamp", ["a", "b", "c"]),
        event("impression", "s1", "b"),
        {"query_id": "s2", "user_query": " lamp ", key: ["c", "b"]},
        event("click", "s2", "b", 99),
    ]
    labels = labels_of(tmp_path, log)
    assert shown(labels) == [("lamp", "b", 2, 1), ("lamp", "c", 1, 0)]
    assert labels.positions["position", "impressions", "clicks"].rows() == [(1, 1, 0), (2, 2, 1)]


def test_a_second_page_takes_its_applications_base(tmp_path):
    pages = [("zero", 0), ("zero", 10), ("one", 1), ("one", 11)]
    log = [event("impression", f"s{at}", "a", at, application=app, user_query="q") for app, at in pages]
    labels = labels_of(tmp_path, [*log, event("click", "s0", "a")])
    assert labels.positions["position", "impressions"].rows() == [(1, 2), (11, 2)]


@pytest.mark.parametrize("query_id", ["reused", None])
def test_events_are_told_apart_by_text_where_the_id_does_not(tmp_path, query_id):
    log = [event("impression", query_id, "a", 0, user_query=text, client_id="u") for text in ("lamp", "desk")]
    labels = labels_of(tmp_path, [*log, event("click", query_id, "a", user_query="desk", client_id="u")])
    assert shown(labels) == [("desk", "a", 1, 1), ("lamp", "a", 1, 0)]


def test_metarank_lists_are_pooled_by_query_or_else_stand_alone(tmp_path):
    items, query = [{"id": "a"}, {"id": "b"}], [{"name": "query", "value": "lamp"}]
    log = [{"event": "ranking", "id": n, "items": items, "fields": query * (n < 2)} for n in range(3)]
    log += [{"event": "interaction", "type": "click", "ranking": n, "item": "b"} for n in (1, 2)]
    table = labels_of(tmp_path, log).table.filter(doc_id="b")
    assert table["query_id", "query", "impressions", "clicks"].rows() == [
        ("2", None, 1, 1),
        ("lamp", "lamp", 2, 1),
    ]


def test_a_log_with_its_own_action_names_says_what_to_do(tmp_path):
    log = [search("s", "lamp", ["a"]), event("Opened", "s", "a")]
    with pytest.raises(RerankError, match=r'(?s)--action NAME=click.*"opened" gives no label .*line 2'):
        labels_of(tmp_path, log)
    assert shown(labels_of(tmp_path, log, actions={"Opened": "click"})) == [("lamp", "a", 1, 1)]
    with pytest.raises(RerankError, match='Did you mean "click"'):
        labels_of(tmp_path, log, actions={"opened": "clik"})


@pytest.mark.parametrize(("content", "message"), [("", "is empty"), ("[]", "no click"), ("{\n", "line 2")])
def test_a_file_without_events_is_refused(tmp_path, content, message):
    with pytest.raises(RerankError, match=message):
        labels_of(tmp_path, content)


def test_the_public_logs_are_read_whole(public_data):
    ubi = label_clicks(read_click_files([public_data / "formats/ubi_queries_events.ndjson.gz"]))
    assert ubi.n_read == 473 + 3448
    assert ubi.positions["position"].to_list() == list(range(1, 21))  # from both bases
    ranklens = label_clicks(read_click_files([public_data / "ranklens/events.jsonl.gz"]))
    assert (ranklens.table.height, ranklens.table["clicks"].sum()) == (9800 * 24, 46_125)
    assert counts(ranklens.dropped) == {'the action "item" gives no label': 2512}


def test_an_event_without_an_action_is_not_taken_for_a_search(tmp_path):
    labels = labels_of(tmp_path, [*LOG, {"query_id": "s0", "event_attributes": {}}])
    assert [reason[:9] for reason in labels.dropped] == ["malformed"]


def test_ids_in_a_hit_list_are_stripped_as_those_of_events_are(tmp_path):
    labels = labels_of(tmp_path, [search("s", "lamp", ["a", " b ", "c"]), event("click", "s", " b ")])
    assert shown(labels) == [("lamp", "a", 1, 0), ("lamp", "b", 1, 1), ("lamp", "c", 1, 0)]
