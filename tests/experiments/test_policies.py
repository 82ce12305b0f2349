import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from rerank_server import Reranker, RerankError
from rerank_server.experiments.interleaving import team_draft
from tests.evaluation.in_process import run_json
from tests.experiments.test_bandit import TASTES, bandit_world, play
from tests.experiments.world import BANDIT, DOCUMENTS, FRESH, RELEVANT, START_MS, World, event, write_config

VARIED, STORED = {"diversity": 1.0}, Path(__file__).parents[1] / "stored"
RULES = [
    {"when": {"device": ["mobile", "tablet"], "member": True}, "weights": FRESH},
    {"when": {"query": ["gift ideas"]}, "weights": VARIED},
    {"when": {"query.type": "news", "time.of_day": "night", "time.of_week": "weekday"}, "weights": FRESH},
    {"when": {"query.length": "4+"}, "weights": VARIED},
]


@pytest.mark.parametrize(
    ("query", "context", "zone", "weights"),
    [
        ("gift ideas", {"device": "tablet", "member": True}, None, FRESH),
        ("Gift  IDEAS", {"device": "tablet", "member": False}, None, VARIED),
        ("gift", {"member": True}, None, RELEVANT),
        ("latest", {}, "Asia/Tokyo", FRESH),  # START_MS is 15:06 on a Sunday in UTC, and Monday in Tokyo
        ("latest", {}, None, RELEVANT),
        ("a b c d e", {}, None, VARIED),
    ],
)
def test_the_first_rule_that_holds_gives_the_weights(tmp_path, query, context, zone, weights):
    arm = {"share": 1, "weights": RELEVANT, "contextual": {"rules": RULES}}
    world = World(tmp_path, {"a": arm}, query_types={"news": ["latest"]}, experiment={"time_zone": zone})
    assert world.search("u", query, context=context).weights == weights


def test_top_level_weights_need_no_experiment_and_write_nothing(tmp_path):
    config = write_config(tmp_path, weights=FRESH)
    before, reranker = set(tmp_path.iterdir()), Reranker.from_config(config)
    assert reranker.rerank("q", DOCUMENTS, time_ms=START_MS).ids[0] == "d19"
    assert reranker.rerank("q", DOCUMENTS, model="first_stage").scores[0] == 20
    with pytest.raises(RerankError, match="keeps no event log"):
        reranker.send_events([event("q", "d0")])
    assert set(tmp_path.iterdir()) == before


def test_a_weight_model_trained_on_a_bandits_log_serves_each_context(tmp_path):
    play(world := bandit_world(tmp_path, floor=0.5), TASTES, 25)
    held_out = run_json("experiment", "train", "--config", world.config.path, "--out", tmp_path / "w")[
        "held_out"
    ]
    assert held_out["model"] == pytest.approx(0.6, abs=0.1)
    assert held_out["best_single_choice"] == pytest.approx(0.4, abs=0.1)
    world = World(tmp_path, {"a": {"share": 1, "contextual": {"model": "w"}}}, name="next")
    assert {device: world.search("u", context={"device": device}).weights for device in TASTES} == TASTES


def test_the_first_format_of_weight_model_still_opens(tmp_path):
    shutil.copytree(STORED / "weights-1", tmp_path / "w")
    world = World(tmp_path, {"a": {"share": 1, "contextual": {"model": "w"}}})
    assert world.search("u", "lamp", context={"device": "mobile"}).weights == FRESH
    assert world.search("u", "Antique lamp", context={"device": "mobile"}).weights == RELEVANT


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "a later release"),
        ("[0.3, 0.2]", "[0.3]", "one coefficient"),
        ("{", "[", "cannot read"),
    ],
)
def test_a_damaged_weight_model_is_refused(tmp_path, old, new, message):
    (tmp_path / "weights.json").write_text(
        (STORED / "weights-1" / "weights.json").read_text().replace(old, new)
    )
    with pytest.raises(RerankError, match=message):
        World(tmp_path, {"a": {"share": 1, "contextual": {"model": "."}}})


@pytest.mark.parametrize("seed", range(20))
def test_teams_take_turns_at_their_best_free_result(seed):
    rng = random.Random(seed)
    n, n_shared = rng.randrange(3, 140), rng.randrange(3)
    first, second = ([*range(n_shared), *rng.sample(range(n_shared, n), n - n_shared)] for _ in range(2))
    order, teams = team_draft(np.array(first), np.array(second), rng.getrandbits(63))
    assert sorted(order) == list(range(n)) and teams.startswith("-" * n_shared)
    for rank, team in enumerate(teams):
        assert order[rank] == next(
            each for each in (second if team == "b" else first) if each not in order[:rank]
        )
        assert abs(teams[:rank].count("a") - teams[:rank].count("b")) <= 1


ARM = {"share": 1}


@pytest.mark.parametrize(
    ("arms", "sections", "message"),
    [
        (
            {"a": ARM | {"weights": {"freshness": -0.1}}},
            {},
            "experiment.arms.a.weights.freshness: input should be greater",
        ),
        ({"a": ARM | {"weights": {"relevance": 0}}}, {}, "experiment.arms.a.weights: at least one weight"),
        (
            {"a": {"share": 0.5}, "b": {"share": 0.49}},
            {},
            "experiment.arms: the shares add up to 0.99; expected 1",
        ),
        (
            {"a": ARM | {"weights": {"freshnes": 1}}},
            {},
            'experiment.arms.a.weights.freshnes: .* Did you mean "freshness"',
        ),
        (
            {"a": ARM | {"weights": {"fairness": 1}}},
            {},
            "arms.a.weights.fairness: there is no such objective",
        ),
        (
            {"a": ARM | {"bandit": {"choices": {"x": FRESH, "y": {"stock": 1}}}}},
            {},
            "arms.a.bandit.choices.y.stock: there is no",
        ),
        (
            {"a": ARM | {"bandit": {"choices": {"x": FRESH, "y": FRESH}}}},
            {},
            "two choices have the same weights",
        ),
        (
            {"a": ARM | {"bandit": BANDIT | {"reward_window": 10}}},
            {},
            "bandit.reward_window: expected a number with a unit",
        ),
        ({"a": ARM | {"bandit": {}}}, {"objectives": {}}, "arms.a.bandit: there is nothing to choose"),
        ({"a": ARM | {"bandit": BANDIT, "weights": FRESH}}, {}, "arms.a: give only one of"),
        ({"a": ARM | {"model": "ltr2"}}, {}, 'arms.a.model: no model is named "ltr2"'),
        ({"a": ARM | {"interleave": ["a", "b"]}}, {}, "a.interleave must name two"),
        ({"a": ARM | {"contextual": {"model": "absent"}}}, {}, "rerank experiment train"),
        (
            {"a": ARM | {"contextual": {"rules": [{"when": {}, "weights": {"x": 1}}]}}},
            {},
            "rules.0.weights.x: there is no",
        ),
        ({"a": ARM | {"wieghts": FRESH}}, {}, 'arms.a.wieghts: unknown key. Did you mean "weights"'),
        ({"a": ARM}, {"weights": FRESH}, "weights: an experiment's arms have weights"),
        ({"a": ARM}, {"experiment": {"baseline": "b"}}, "the baseline is no arm"),
        ({"a": ARM}, {"experiment": {"time_zone": "Mars"}}, "time_zone: expected a time zone"),
        ({"a": ARM}, {"events": {"reward": {"clicks": 1}}}, "events.reward.clicks: input should be 'click'"),
        ({"a": ARM}, {"events": {"ubi_index": "ubi_events"}}, "needs the `opensearch` section"),
        (None, {"weights": {"margin": 1}}, r"yaml, weights.margin: there is no such objective"),
        (
            None,
            {"objectives": {"freshnes": {"field": "x", "half_life": "1d"}}},
            "objectives.freshnes.half_life: unknown key",
        ),
        (
            None,
            {"objectives": {"fairness": {"field": "x", "targets": {"a": 0.7, "b": 0.7}}}},
            "add up to 1.4",
        ),
    ],
)
def test_a_bad_config_is_refused_at_load_by_key(tmp_path, arms, sections, message):
    with pytest.raises(RerankError, match=message):
        Reranker.from_config(write_config(tmp_path, arms, **sections))
    assert not (tmp_path / "events.db").exists()
