import json

import pytest

from rerank_server import RerankError
from rerank_trainer.setup.ltr_features import read_feature_set

TITLE = {"name": "title", "params": ["keywords"], "template": {"match": {"title": "{{keywords}}"}}}
BRAND = {"name": "1", "params": ["brand"], "template": '{"term": {"brand": "{{ brand }}"}}'}


def read(tmp_path, written, *more):
    (path := tmp_path / "set.json").write_text(written if isinstance(written, str) else json.dumps(written))
    return read_feature_set(path, *more)


@pytest.mark.parametrize("wrap", [lambda body: body, lambda body: {"_index": ".ltrstore", "_source": body}])
def test_the_query_parameter_becomes_the_query_and_the_others_context(tmp_path, wrap):
    assert list(read(tmp_path, wrap({"featureset": {"features": [TITLE, BRAND]}})).items()) == [
        ("title", {"query": {"match": {"title": "{{query}}"}}}),
        ("1", {"query": {"term": {"brand": "{{context.brand}}"}}}),
    ]


def test_an_unusual_query_parameter_must_be_named(tmp_path):
    written = json.dumps({"features": [TITLE, BRAND]}).replace("keywords", "words")
    with pytest.raises(RerankError, match="--query-parameter which of words, brand"):
        read(tmp_path, written)
    assert read(tmp_path, written, "words")["title"] == {"query": {"match": {"title": "{{query}}"}}}


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("{", "expected JSON"),
        ("[]", "expected JSON"),
        ({"features": []}, "no features"),
        ({"features": [TITLE, TITLE]}, 'two features named "title"'),
        (
            {"features": [TITLE | {"template_language": "derived_expression"}]},
            '"title" is a derived_expression',
        ),
        ({"features": [TITLE | {"template": '{"terms": {"a": {{#toJson}}a{{/toJson}}}}'}]}, "by hand"),
        ({"features": [TITLE | {"template": '{"term": {"a": {{keywords}} }}'}]}, "Put quotes"),
    ],
)
def test_what_has_no_equal_is_refused_by_name(tmp_path, written, message):
    with pytest.raises(RerankError, match=message):
        read(tmp_path, written)
