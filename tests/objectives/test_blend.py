"""The blend against a naive twin and hand arithmetic."""

import datetime
import math
import random

import numpy as np
import pytest

from rerank_server import Reranker, RerankError
from rerank_server.config import Config
from rerank_server.scoring.cascade import CascadeScorer, Stage
from rerank_server.scoring.first_stage import FirstStageScorer
from rerank_server.scoring.scorer import Scores

DAY = 86_400_000
NOW = int(datetime.datetime(2025, 3, 1, tzinfo=datetime.UTC).timestamp() * 1000)
OBJECTIVES = {
    "freshness": {"field": "published", "half_life": "10d"},
    "diversity": {"fields": ["genres", "maker"]},
    "fairness": {"field": "studio", "targets": {"s0": 0.5}},
    "margin": {"field": "margin"},
}


def ranked(documents, weights, objectives=OBJECTIVES, query="q", models=None, **options):
    config = Config.model_validate({"objectives": objectives, "query_types": {"news": ["latest", "新闻"]}})
    return Reranker(models or {}, config).rerank(
        query, documents, weights=weights, time_ms=NOW, explain=True, **options
    )


def values_of(name, documents, objectives=OBJECTIVES, **options):
    parts = ranked([{"score": 1, **each} for each in documents], {name: 1}, objectives, **options).parts
    return parts.values[:, parts.features.index(name)].tolist()


def generated(rng, n):
    return [
        {
            "score": rng.choice([1.0, rng.random()]),
            "published": rng.choice([None, NOW - rng.randrange(-3 * DAY, 60 * DAY)]),
            "genres": rng.choices("abcdef", k=rng.randrange(4)),
            "maker": rng.choice([None, "a", "z\0z"]),
            "studio": rng.choice([None, "s0", "s1", "s2"]),
            "margin": rng.choice([None, rng.uniform(-5, 5)]),
            "vector": rng.choice([None, [0, 0, 0], *[[rng.gauss(0, 1) for _ in range(3)]] * 5]),
        }
        for _ in range(n)
    ]


def spread(values):
    known = [value for value in values if value is not None]
    low, high = min(known, default=0), max(known, default=0)
    return [0 if v is None else (v - low) / (high - low) if high > low else 1 for v in values]


def twin_values(documents, chosen, method):
    """Return each objective's value for each document, given those already placed."""
    relevance = spread([float(np.float32(each["score"])) for each in documents])
    sets = [{*each["genres"], *([("maker", each["maker"])] if each["maker"] else [])} for each in documents]

    def distance(i, j):
        if method == "distance":
            return 1 - len(sets[i] & sets[j]) / len(sets[i] | sets[j]) if sets[i] | sets[j] else 0
        a, b = (np.array(documents[k]["vector"] or [0, 0, 0], float) for k in (i, j))
        if not (a.any() and b.any()):
            return float(a.any() != b.any())
        return min(1 - a @ b / np.linalg.norm(a) / np.linalg.norm(b), 1)

    def coverage(i, placed):
        serves = [0.25 + 0.5 * each for each in relevance]
        return sum(
            sum(serves[d] for d in range(len(sets)) if intent in sets[d])
            * serves[i]
            * math.prod(1 - serves[d] for d in placed if intent in sets[d])
            for intent in sets[i]
        )

    present = {each["studio"] for each in documents} - {None}
    targets = {group: 0.5 if group == "s0" else 0.5 / len(present - {"s0"}) for group in present}
    exposure = dict.fromkeys(present, 0.0)
    for rank, at in enumerate(chosen, 1):
        if documents[at]["studio"]:
            exposure[documents[at]["studio"]] += 1 / math.log2(1 + rank)

    def need(group):
        due = targets[group] / sum(targets.values()) * max(sum(exposure.values()), 1)
        return 0.5 + 0.5 * (due - exposure[group]) / max(due, exposure[group])

    every = range(len(documents))
    if method == "xquad":
        best = max(coverage(i, []) for i in every) or 1
        diversity = [coverage(i, chosen) / best for i in every]
    else:
        diversity = [min((distance(i, j) for j in chosen), default=1) for i in every]
    ages = [each["published"] and max(NOW - each["published"], 0) for each in documents]
    return {
        "relevance": relevance,
        "freshness": [0 if age is None else 0.5 ** (age / (10 * DAY)) for age in ages],
        "margin": spread([each["margin"] for each in documents]),
        "diversity": diversity,
        "fairness": [need(each["studio"]) if each["studio"] else 0.5 for each in documents],
    }


@pytest.mark.parametrize("method", ["distance", "xquad", "embedding"])
@pytest.mark.parametrize("seed", range(12))
def test_each_position_goes_to_the_candidate_that_a_naive_twin_rates_highest(method, seed):
    rng = random.Random(seed)
    documents = generated(rng, rng.randrange(1, 18))
    weights = {name: rng.choice([0, rng.random(), rng.random()]) for name in ("relevance", *OBJECTIVES)}
    weights["diversity"] += 0.1
    source = (
        {"embedding": "vector"} if method == "embedding" else {**OBJECTIVES["diversity"], "method": method}
    )
    ranking = ranked(documents, weights, {**OBJECTIVES, "diversity": source})
    order, ceiling = ranking.order.tolist(), math.inf
    assert sorted(order) == list(range(len(documents)))
    for rank, at in enumerate(order):
        values = twin_values(documents, order[:rank], method)
        gains = {i: sum(weights[name] * values[name][i] for name in weights) for i in order[rank:]}
        assert gains[at] == pytest.approx(max(gains.values()), abs=1e-5)
        ceiling = min(ceiling, gains[at])
        assert ranking.scores[rank] == pytest.approx(ceiling, abs=1e-5)
        assert ranking.parts.contributions[at].sum() == pytest.approx(ceiling, abs=1e-5)


@pytest.mark.parametrize("n", [0, 1, 2, 101, 350])
def test_any_list_keeps_each_candidate_once_with_scores_that_never_rise(n):
    ranking = ranked(generated(random.Random(n), n), dict.fromkeys(("relevance", *OBJECTIVES), 0.2))
    assert sorted(ranking.order.tolist()) == list(range(n))
    assert (np.diff(ranking.scores) <= 0).all() and (ranking.scores >= 0).all()


def test_ties_go_by_relevance_and_then_by_input():
    documents = [{"score": score} for score in (1, 3, 1, 3, -3e38, 3e38)]
    assert ranked(documents, {"relevance": 1}).order.tolist()[::5] == [5, 4]
    assert ranked(documents[:4], {"freshness": 1}).order.tolist() == [1, 3, 0, 2]


def test_without_weights_the_scores_are_the_models_own():
    ranking = ranked([{"score": -2.5}, {"score": 40}], None)
    assert (ranking.scores.tolist(), ranking.weights, ranking.parts) == ([40, -2.5], {}, None)


def test_one_date_in_many_spellings_is_equally_fresh():
    spellings = [
        *(
            "2025-02-19",
            "2025-02-19T00:00:00Z",
            "2025-02-19T02:00:00+02:00",
            "2025-02-19 00:00:00",
            "20250219",
        ),
        *("2025/02/19", "2025-2-19", "February 19, 2025", "19 Feb 2025", "Wed, 19 Feb 2025 00:00:00 GMT"),
        *(NOW - 10 * DAY, (NOW - 10 * DAY) // 1000, float(NOW - 10 * DAY), datetime.date(2025, 2, 19)),
        ["2020-01-01", "2025-02-19"],
    ]
    assert values_of("freshness", [{"published": each} for each in spellings]) == [0.5] * len(spellings)


def test_a_missing_or_unreadable_date_is_stale_and_a_future_one_is_new():
    dates = [None, "", "soon", "01/02/2025", "nan", 0, "2031-01-01"]
    assert values_of("freshness", [{"published": each} for each in dates]) == [0, 0, 0, 0, 0, 0, 1]
    (note,) = ranked([{"score": 1, "published": each} for each in dates], {"freshness": 1}).notes
    assert note.startswith('3 of the dates in "published" count as missing')


@pytest.mark.parametrize(
    ("query", "context", "half_lives"),
    [
        ("LATEST films", {}, 10),
        ("今日新闻", {}, 10),
        ("latestness", {}, 1),
        ("x", {"query.type": "news"}, 10),
    ],
)
def test_the_half_life_follows_the_query_type(query, context, half_lives):
    objectives = {"freshness": {**OBJECTIVES["freshness"], "by_query_type": {"news": "1d"}}}
    found = values_of("freshness", [{"published": NOW - 10 * DAY}], objectives, query=query, context=context)
    assert found == [0.5**half_lives]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0, 9 / 99, 1, 0]),
        ({"prefer": "low"}, [1, 90 / 99, 0, 0]),
        ({"scale": "log"}, [0, 0.5, 1, 0]),
        ({"range": [0, 18]}, [0, 0.5, 1, 0]),
        ({"range": [0, 36], "prefer": "low"}, [1, 0.75, 0, 0]),
        ({"scale": "rank"}, [1 - math.log(3) / math.log(4), 0.5, 1, 0]),
    ],
)
def test_a_numeric_field_is_scaled_as_configured(settings, expected):
    found = values_of("stock", [{"n": n} for n in (0, 9, 99, None)], {"stock": {"field": "n", **settings}})
    assert found == pytest.approx(expected)


def test_fairness_moves_exposure_to_the_targets():
    documents = [{"score": 100 - at, "studio": "big" if at < 50 else "small"} for at in range(100)]
    objectives = {"fairness": {"field": "studio", "targets": {"small": 0.3}}}

    def small_share(weights):
        seen = 1 / np.log2(np.arange(20) + 2)
        return seen[ranked(documents, weights, objectives).order[:20] >= 50].sum() / seen.sum()

    assert small_share({"relevance": 1}) == 0
    assert small_share({"relevance": 0.1, "fairness": 0.9}) == pytest.approx(0.3, abs=0.04)


class TwoHeads(FirstStageScorer):
    heads = ("click", "purchase", "diversity")

    def score(self, request):
        click, other = np.float32([3, 2, 1]), np.float32([-10, 0, 30])
        return Scores(click, {"click": click, "purchase": other, "diversity": other})


@pytest.mark.parametrize("head", ["purchase", "diversity"])
def test_a_models_heads_are_objectives(head):
    ranking = ranked([{}] * 3, {"relevance": 0.4, head: 0.6}, {}, models={"shop": TwoHeads()})
    assert ranking.order.tolist() == [2, 0, 1]
    assert ranking.scores.tolist() == pytest.approx([0.6, 0.4, 0.4 * 0.5 + 0.6 * 0.25])


def test_a_cascades_relevance_goes_by_rank():
    cascade = CascadeScorer([Stage("a", FirstStageScorer()), Stage("b", FirstStageScorer(), 2)])
    ranking = ranked(
        [{"score": score} for score in (900, 899, 2, 1)], {"relevance": 1}, models={"c": cascade}
    )
    assert ranking.scores.tolist() == pytest.approx(
        [1 - math.log(rank) / math.log(4) for rank in (1, 2, 3, 4)]
    )


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"freshnes": 1}, 'weights.freshnes: there is no such objective. Did you mean "freshness"'),
        ({"relevance": -1}, 'The weight of "relevance" is -1'),
        ({"relevance": math.nan}, 'The weight of "relevance" is nan'),
        ({"relevance": 0}, "At least one weight"),
        ({"relevance": "high"}, "must be numbers"),
    ],
)
def test_a_requests_bad_weights_are_refused(weights, message):
    with pytest.raises(RerankError, match=message):
        ranked([{"score": 1}], weights)


def test_vectors_of_unlike_lengths_are_refused():
    with pytest.raises(RerankError, match="differ in length"):
        values_of("diversity", [{"v": [1, 2]}, {"v": [1]}], {"diversity": {"embedding": "v"}})
