"""What every scorer must do. Subclass `ScorerContract`, and give it a `scorer` fixture.

Documents have the fields `title`, `text`, `price` and `brand`, and a first-stage `score`.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rerank_server import Client, Reranker
from rerank_server.core.documents import build_request
from rerank_server.transport.grpc_server import serving

THINGS = [
    "desk lamp",
    "oak shelf",
    "brass floor lamp",
    "wool rug",
    "lamp shade",
    "garden chair",
    "reading light",
]
DOCUMENTS = [
    {"id": f"d{n}", "score": 9.0 - n, "title": thing, "text": f"A {thing} for the home", "price": 7 * n % 40,
     "brand": "abc"[n % 3]}
    for n, thing in enumerate(THINGS)
]  # fmt: skip


def values(scorer, documents, query="desk lamp"):
    return scorer.score(build_request(query, documents, time_ms=0)).values


class ScorerContract:
    # Whether a document's score may depend on the others in its list, and how far rounding may move it.
    looks_across_list = False
    tolerance = 1e-5

    def test_gives_a_finite_float32_per_candidate_and_tells_them_apart(self, scorer):
        scores = scorer.score(build_request("desk lamp", DOCUMENTS))
        assert tuple(scores.heads) == scorer.heads
        for each in (scores.values, *scores.heads.values()):
            assert (each.dtype, each.shape) == (np.float32, (len(DOCUMENTS),))
            assert np.isfinite(each).all() and len(set(each.tolist())) > 1

    @pytest.mark.parametrize("n", [0, 1])
    def test_scores_the_shortest_lists(self, scorer, n):
        assert np.isfinite(values(scorer, DOCUMENTS[:n])).sum() == n

    def test_odd_values_give_finite_scores(self, scorer):
        odd = [{"price": value, "title": "", "brand": "new"} for value in (1e38, -1e300, np.inf, None, 1e-44)]
        odd += [{}, {"title": ["台灯", None], "text": "x" * 5000}]
        documents = [*DOCUMENTS, *({"score": 1.0} | each for each in odd)]
        assert (
            np.isfinite(values(scorer, documents)).all() and np.isfinite(values(scorer, documents, "")).all()
        )

    def test_the_order_of_the_input_changes_no_score(self, scorer):
        expected = values(scorer, DOCUMENTS)[::-1]
        assert values(scorer, DOCUMENTS[::-1]) == pytest.approx(expected, abs=self.tolerance)

    def test_neighbours_matter_only_where_they_should(self, scorer):
        alone = np.concatenate([values(scorer, [document]) for document in DOCUMENTS])
        assert np.allclose(alone, values(scorer, DOCUMENTS), atol=self.tolerance) != self.looks_across_list

    def test_threads_get_the_serial_answers(self, scorer):
        calls = [(DOCUMENTS[n % 3 :], THINGS[n % 5]) for n in range(30)]
        with ThreadPoolExecutor(6) as pool:
            together = list(pool.map(lambda call: values(scorer, *call).tolist(), calls))
        assert together == [values(scorer, *call).tolist() for call in calls]

    def test_an_explanation_adds_up_to_the_score(self, scorer):
        scores = scorer.score(build_request("desk lamp", DOCUMENTS, explain=True, time_ms=0))
        assert scores.values.tolist() == values(scorer, DOCUMENTS).tolist()
        if found := scores.explanation:
            assert found.base + found.contributions.sum(axis=1) == pytest.approx(scores.values, abs=1e-4)

    def test_grpc_gives_the_same_ranking(self, scorer):
        reranker = Reranker({"tested": scorer})
        with serving(reranker) as address, Client(address, timeout_ms=60_000) as client:
            local, remote = (
                caller.rerank("desk lamp", DOCUMENTS, time_ms=0) for caller in (reranker, client)
            )
        assert (remote.ids, remote.scores.tolist()) == (local.ids, local.scores.tolist())
        assert remote.model_version == scorer.version and (np.diff(remote.scores) <= 0).all()
