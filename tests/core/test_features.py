import datetime
import itertools
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rerank_server.core.documents import build_request
from rerank_server.core.errors import FeatureMismatchError, RerankError
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.request import RankRequest
from rerank_server.core.tables import category_code

NAN = np.nan
NOW_MS = int(datetime.datetime(2024, 3, 11, tzinfo=datetime.UTC).timestamp() * 1000)
DOCUMENTS = [
    {
        "score": 8,
        "title": "Red Desk-Lamp, red",
        "offers": [{"price": 10}, {"price": "30"}],
        "tags": ["a", "b"],
        "new": True,
        "listed": "2024-03-01",
    },
    {
        "score": 2,
        "title": ["Café", "lamp"],
        "offers": {"price": 0},
        "tags": "b",
        "new": False,
        "listed": "2024-03-10T14:00:00+02:00",
    },
    {"score": 2, "title": None, "offers": [], "listed": ""},
]


def compute(definition, query="red LAMP cafe red", documents=DOCUMENTS):
    features = FeatureSet.from_json({"it": definition, "engine": {"first_stage": "score"}}, "test")
    request = build_request(query, documents, time_ms=NOW_MS, context={"device": "mobile", "hour": 13})
    return features.compute(request)[:, 0]


@pytest.mark.parametrize(
    "definition, expected",
    [
        ({"field": "offers.price"}, [20, 0, NAN]),
        ({"field": "offers.price", "reduce": "min"}, [10, 0, NAN]),
        ({"field": "offers.price", "reduce": "max"}, [30, 0, NAN]),
        ({"field": "offers.price", "reduce": "sum"}, [40, 0, NAN]),
        ({"field": "offers.price", "reduce": "first"}, [10, 0, NAN]),
        ({"field": "tags", "reduce": "count"}, [2, 1, 0]),
        ({"field": "tags.keyword", "contains": "a"}, [1, 0, NAN]),
        ({"field": "tags", "categorical": True}, [category_code("a"), category_code("b"), NAN]),
        ({"field": "new"}, [1, 0, NAN]),
        ({"field": "in_no_document"}, [NAN] * 3),
        ({"age": "listed"}, [10, 0.5, NAN]),
        ({"context": "hour"}, [13] * 3),
        ({"context": "device", "categorical": True}, [category_code("mobile")] * 3),
        ({"context": "country", "categorical": True}, [NAN] * 3),
        ({"query_length": "terms"}, [4] * 3),
        ({"query_length": "characters"}, [17] * 3),
        ({"field_length": "title"}, [4, 2, NAN]),
        ({"overlap": "title"}, [2 / 3, 2 / 3, NAN]),
        ({"overlap": "title", "form": "count"}, [2, 2, NAN]),
        ({"overlap": "title", "form": "field_share"}, [3 / 4, 1, NAN]),
        ({"relative": "engine"}, [1, 0.25, 0.25]),
        ({"relative": "engine", "form": "rank"}, [1, 2, 2]),
        ({"relative": "engine", "form": "z_score"}, [4 / 8**0.5, -2 / 8**0.5, -2 / 8**0.5]),
    ],
)
def test_each_kind_of_feature_by_hand(definition, expected):
    assert compute(definition) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    "listed", ["2024", "2024-01", "20240101T00", 1704067200000, datetime.date(2024, 1, 1)]
)
def test_dates_in_any_usual_spelling(listed):
    assert compute({"age": "listed"}, documents=[{"score": 1, "listed": listed}]) == [31 + 29 + 10]


@given(st.text("ab1 ,-A", max_size=12), st.lists(st.text("ab1 ,-A", max_size=30), min_size=1, max_size=5))
def test_overlap_equals_sets_of_words(query, titles):
    def words(text):
        return set(re.findall(r"\w+", text.lower()))

    found = compute(
        {"overlap": "title", "form": "count"}, query, [{"score": 1, "title": title} for title in titles]
    )
    assert found.tolist() == [len(words(query) & words(title)) for title in titles]


@given(st.text("abc ", max_size=12), st.lists(st.text("abc ,", max_size=30), min_size=1, max_size=5))
def test_overlap_of_pairs_equals_sets_of_neighbouring_words(query, titles):
    def pairs(text):
        return set(itertools.pairwise(re.findall(r"\w+", text)))

    documents = [{"score": 1, "title": title} for title in titles]
    found = compute({"overlap": "title", "form": "pairs"}, query, documents)
    expected = [len(pairs(query) & pairs(title)) / max(len(pairs(query)), 1) for title in titles]
    assert found == pytest.approx(expected)


TITLE, BODY = ({"query": {"match": {field: "{{query}}"}}} for field in ("title", "body"))


def from_pipeline(definitions, values):
    columns = tuple(FeatureSet.from_json(definitions, "test").queries)
    return RankRequest(query="", ids=["1"], time_ms=0, columns=columns, matrix=np.array([values], np.float32))


def test_columns_bind_by_name_whatever_else_the_pipeline_sends():
    model = FeatureSet.from_json({"title": TITLE, "body": BODY}, "test")
    request = from_pipeline({"extra": TITLE, "body": BODY, "title": TITLE}, [9, 2, 1])
    assert model.compute(request).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    "model, message",
    [
        ({"title": BODY}, 'defines the feature "title" otherwise'),
        ({"body": BODY}, 'needs the feature "body"'),
        ({"n": {"field": "n"}}, 'field "n"'),
    ],
)
def test_a_pipeline_with_other_features_is_refused(model, message):
    with pytest.raises(FeatureMismatchError, match=message):
        FeatureSet.from_json(model, "test").compute(from_pipeline({"title": TITLE}, [1]))


@pytest.mark.parametrize("listed", ["01/03/2024", 1704067200, "soon"])
def test_a_date_in_another_format_is_refused_and_not_taken_for_missing(listed):
    with pytest.raises(RerankError, match=f'"listed" is "{listed}"; expected an ISO'):
        compute({"age": "listed"}, documents=[{"score": 1, "listed": listed}])


def test_a_documents_field_never_stands_in_for_a_query_of_the_same_name():
    with pytest.raises(FeatureMismatchError, match="Pass it in `features`"):
        compute(TITLE, documents=[{"score": 1, "it": 5}])
