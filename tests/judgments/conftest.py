import json

import pytest

from rerank_trainer.judgments import read_judgments


@pytest.fixture
def save(tmp_path):
    """Write bytes, text or a JSON value to a file, and return its path."""

    def save(content, name="list.txt"):
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def read(save):
    """Read each content as a file of one list, and check that every row is accounted for."""

    def read(*contents, **options):
        judgments = read_judgments([save(item, f"list{n}.txt") for n, item in enumerate(contents)], **options)
        assert judgments.n_read == len(judgments.table) + sum(d.count for d in judgments.dropped.values())
        return judgments

    return read


@pytest.fixture
def triples(read):
    return lambda *contents, **options: read(*contents, **options).table["query", "doc_id", "grade"].rows()
