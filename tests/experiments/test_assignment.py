import json
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from rerank_server import Reranker
from rerank_server.config import load_config
from rerank_server.experiments.assignment import N_BUCKETS, plan_phase, read_split
from rerank_server.experiments.weight_model import WeightModel
from rerank_trainer.experiments.analysis import analyse
from rerank_trainer.experiments.rehearsal import StandIn
from tests.experiments.world import DOCUMENTS, FRESH, OBJECTIVES, RELEVANT, World, write_config

USERS = [f"user-{n}" for n in range(6000)]


def arms(**shares):
    return {name: {"share": share} for name, share in shares.items()}


def assigned(world):
    return [world.reranker.experiment.arm_of(user).name for user in USERS]


def test_users_split_by_share_and_independently_of_another_experiment(tmp_path):
    first, second = (assigned(World(tmp_path, arms(a=0.2, b=0.8), name=name)) for name in ("exp1", "exp2"))
    assert stats.binomtest(first.count("a"), len(USERS), 0.2).pvalue > 0.01
    assert stats.chi2_contingency(stats.contingency.crosstab(first, second).count).pvalue > 0.01


def test_another_process_with_another_store_and_order_of_arms_agrees(tmp_path):
    path = write_config(tmp_path / "other", arms(c=0.5, b=0.3, a=0.2))
    script = (
        "import json, sys; from rerank_server import Reranker;"
        "arm_of = Reranker.from_config(sys.argv[1]).experiment.arm_of;"
        "print(json.dumps([arm_of(f'user-{n}').name for n in range(6000)]))"
    )
    theirs = json.loads(subprocess.check_output([sys.executable, "-c", script, path]))
    assert theirs == assigned(World(tmp_path, arms(a=0.2, b=0.3, c=0.5)))


@given(
    st.lists(
        st.dictionaries(st.sampled_from("abcde"), st.integers(0, 20)).filter(lambda d: any(d.values())),
        min_size=2,
        max_size=4,
    )
)
def test_a_ramp_moves_only_what_the_shrinking_arms_give_up(ramps):
    split = before = None
    for shares in ramps:
        after = (split := plan_phase(split, "e", shares, {}, 0)).arms_by_bucket()
        for name, share in shares.items():
            assert abs(after.count(name) - N_BUCKETS * share / sum(shares.values())) <= 1
        if before:
            assert sum(map(str.__ne__, before, after)) == (Counter(before) - Counter(after)).total()
        before = after


def test_a_ramp_on_an_empty_store_still_keeps_nearly_everyone_else(tmp_path):
    before, after = (assigned(World(tmp_path / str(b), arms(a=1 - b, b=b))) for b in (0.1, 0.3))
    assert sum(old == "b" and new == "a" for old, new in zip(before, after, strict=True)) == 0


def test_a_phase_starts_when_shares_or_arms_change_and_not_at_a_restart(tmp_path):
    changed = arms(a=0.5, b=0.5) | {"b": {"share": 0.5, "weights": FRESH}}
    for written in (arms(a=0.9, b=0.1), arms(b=0.1, a=0.9), arms(a=0.5, b=0.5), changed, changed):
        world = World(tmp_path, written)
        world.search("u")
        world.wait(0)
    assert [each.phase for each in world.logged()] == [1, 1, 2, 3, 3]
    assert [phase.shares["b"] for phase in read_split(world.config.open_store(), "trial").phases] == [
        0.1,
        0.5,
        0.5,
    ]


def changes_after(folder, version="1", intercept=1.0, user="u", **sections):
    """Serve one search, and return what started each phase so far."""
    WeightModel(1, [RELEVANT, FRESH], [], [intercept, 0.0], {}).save(folder / "weights")
    written = {"a": {"share": 0.5}, "b": {"share": 0.5, "contextual": {"model": "weights"}}}
    config, model = load_config(write_config(folder, written, **sections)), StandIn(())
    model.version = version
    with Reranker({"ltr": model}, config) as reranker:
        reranker.rerank("q", DOCUMENTS, **({"user_id": user} if user else {"arm": "a"}))
    return [phase["changed"] for phase in analyse(config)["phases"]]


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"version": "2"}, "models.ltr"),
        ({"intercept": -1.0}, "experiment.arms.b.contextual.model"),
        ({"objectives": OBJECTIVES | {"freshness": {"field": "published"}}}, "objectives"),
        ({"query_types": {"news": ["latest"]}}, "query_types"),
        ({"experiment": {"time_zone": "UTC"}}, "experiment.time_zone"),
        ({"experiment": {"anonymous": "leave_out"}}, "experiment.anonymous"),
    ],
)
def test_whatever_changes_what_users_see_starts_a_phase(tmp_path, change, key):
    assert changes_after(tmp_path) == changes_after(tmp_path) == [[]]
    assert changes_after(tmp_path, **change) == [[], [key]]


def test_a_team_that_retrains_every_night_can_keep_one_phase(tmp_path):
    for version in "12":
        assert changes_after(tmp_path, version, experiment={"retraining": "same_phase"}) == [[]]


def test_a_server_that_answers_no_real_search_does_not_end_the_phase(tmp_path):
    changes_after(tmp_path)
    assert changes_after(tmp_path, version="2", user=None) == changes_after(tmp_path) == [[]]


def test_two_designs_that_start_together_get_a_phase_each(tmp_path):
    worlds = [World(tmp_path, arms(a=share, b=1 - share)) for share in (0.5, 0.6, 0.7)]
    for world in worlds:
        world.search("u")
    for world in worlds:
        world.wait(0)
    assert [each.phase for each in world.logged()] == [1, 2, 3]


def test_searches_without_a_user_are_spread_and_their_pages_stay_together(tmp_path):
    world = World(tmp_path, arms(a=0.5, b=0.5))
    assert 250 < Counter(world.search().arm for _ in range(600))["a"] < 350
    firsts = [world.search(query_id=f"s{n}") for n in range(20)]
    world.wait(1)
    assert [world.search(query_id=each.query_id, offset=5, on=world.worker()).arm for each in firsts] == [
        each.arm for each in firsts
    ]


@pytest.mark.parametrize(
    ("options", "arm", "weights"),
    [
        ({"arm": "hidden"}, "hidden", {"diversity": 1}),
        ({"model": "first_stage"}, "default", {}),
        ({"user": ""}, "default", {}),
    ],
)
def test_a_search_outside_the_experiment_is_marked_as_left_out(tmp_path, options, arm, weights):
    written = {"a": {"share": 1, "weights": FRESH}, "hidden": {"share": 0, "weights": {"diversity": 1}}}
    world = World(tmp_path, written, experiment={"anonymous": "leave_out"})
    ranking = world.search(**{"user": "u", **options})
    assert (ranking.arm, ranking.weights, world.logged()[0].left_out) == (arm, weights, True)
