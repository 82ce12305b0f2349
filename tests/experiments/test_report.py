import math
import random
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy import stats

from rerank_server import RerankError
from rerank_server.core.documents import build_request
from rerank_server.core.events import Fallback
from rerank_trainer.experiments.analysis import analyse
from rerank_trainer.experiments.statistics import always_valid, ratio_by_user, split_p_value
from tests.commands import refusal
from tests.evaluation.in_process import run, run_json
from tests.experiments.world import BANDIT, FRESH, World, event, write_config
from tests.reports.test_report import MARKUP, show  # noqa: F401

EXAMPLE = Path(__file__).parents[2] / "plugin_config" / "experiment.yaml"
TWO = {"old": {"share": 0.5}, "new": {"share": 0.5, "weights": FRESH}}


def report(world, **options):
    world.wait(0)
    return analyse(world.config, **options)


def visit(world, users, click_chance, seed=0):
    """Each user searches once, and clicks the newest or the most relevant result by chance."""
    rng, clicks = random.Random(seed), []
    for user in users:
        ranking = world.search(f"u{user}")
        clicks += [
            event(ranking.query_id, doc) for doc in ranking.ids[:5] if rng.random() < click_chance.get(doc, 0)
        ]
    world.reranker.send_events(clicks)


def test_every_metric_and_every_kind_of_event_by_hand(tmp_path):
    reward = {"click": 1, "reciprocal_rank": 1, "dwell": 1, "cart": 2, "purchase": 5}
    world = World(tmp_path, {"only": {"share": 1}}, events={"reward": reward, "actions": {"Open": "click"}})
    a1, a2, b1 = (world.search(user, query).query_id for user, query in (("a", "x"), ("a", "y"), ("b", "x")))
    b1_next = world.search("b", "x", offset=8).query_id
    forced = world.search("qa", arm="only").query_id
    events = [
        *[event(a1, "d0", dwell_time=31)] * 3,
        *(event(a1, "d2", "purchase"), event(a1, "d2", "add_to_cart")),
        *(event(a2, "d3", "open"), event(a2, "d3", "dwell", dwell_time=29), event(a2, "d9")),
        *(
            event(b1_next, "d9"),
            event(b1, "d0", "product_hover"),
            event("unknown", "d0"),
            event(forced, "d0"),
        ),
    ]
    random.Random(0).shuffle(events)
    world.reranker.send_events(events)
    world.wait(25 * 3600)
    world.reranker.send_events([event(b1, "d0")])
    world.search("a", "z")
    found = report(world)
    assert found["events"] == {
        "used": 7,
        "duplicate": 2,
        "late": 1,
        "orphan": 1,
        "not_shown": 1,
        "other_action": 1,
    }
    assert (found["n_searches"], found["n_left_out"], found["arms"]["only"]["n_users"]) == (4, 1, 2)
    assert found["arms"]["only"]["metrics"] == pytest.approx(
        {
            "reward": (10 + (1 + 1 / 4) + (1 + 1 / 10) + 0) / 10 / 4,
            "ctr@1": 1 / 4,
            "ctr@5": 2 / 4,
            "reciprocal_rank": (1 + 1 / 4 + 1 / 10) / 4,
            "conversion": 1 / 4,
            "session_depth": 4 / 3,
            "retention": 1 / 2,
            "ild": 0,
            "fallback_rate": 0,
        }
    )


def test_intra_list_distance_is_the_mean_over_pairs_shown(tmp_path):
    world = World(tmp_path, {"varied": {"share": 1, "weights": {"diversity": 1}}})
    assert world.search("u").ids[:5] == ["d0", "d10", "d1", "d2", "d3"]
    assert report(world)["arms"]["varied"]["metrics"]["ild"] == pytest.approx(4 / 10)


@pytest.mark.parametrize(
    ("chances", "winner", "text"),
    [
        ({"d0": 0.2, "d19": 0.5}, "new", "new beats old: Reward +"),
        ({"d0": 0.5, "d19": 0.2}, "old", "new loses to old"),
        ({"d0": 0.3, "d19": 0.3}, None, "No winner yet. new is not clearly different"),
    ],
)
def test_the_verdict_follows_the_clicks(tmp_path, chances, winner, text):
    visit(world := World(tmp_path, TWO), range(600), chances)
    verdict = report(world)["verdict"]
    assert verdict["winner"] == winner and verdict["text"].startswith(text)


def test_a_skewed_split_blocks_a_clear_winner(tmp_path):
    world = World(tmp_path, TWO)
    kept = [n for n in range(1000) if n % 3 or world.reranker.experiment.arm_of(f"u{n}").name == "old"]
    visit(world, kept, {"d0": 0.1, "d19": 0.9})
    verdict = report(world)["verdict"]
    assert (verdict["status"], verdict["winner"]) == ("blocked", None) and "skewed" in verdict["text"]


def test_searches_that_could_not_be_logged_block_it_too(tmp_path):
    visit(world := World(tmp_path, TWO), range(300), {"d0": 0.1, "d19": 0.9})
    world.reranker.add_fallbacks([], n_lost=50)
    assert report(world)["verdict"]["text"].startswith("No verdict: 50 searches could not be logged")


def test_fallbacks_count_once_in_their_arm_with_the_page_that_was_shown(tmp_path):
    world = World(tmp_path, {"new": {"share": 1, "weights": FRESH}})
    late = world.search("a").query_id
    with pytest.raises(RerankError):
        world.reranker.rerank("q", [{"id": "no score"}], user_id="c")
    missed = [
        Fallback(
            build_request("q", [{"id": "d0"}, {"id": "d1"}], user_id=user, query_id=query_id), reason, 200
        )
        for user, query_id, reason in (("a", late, "deadline_exceeded"), ("b", "unseen", "unavailable"))
    ]
    world.reranker.send_events([event(late, "d1"), event("unseen", "d0")])
    world.reranker.add_fallbacks(missed * 2)
    arm = report(world)["arms"]["new"]
    assert arm["fallbacks"] == {"deadline_exceeded": 1, "unavailable": 1, "server_error": 1}
    assert (arm["metrics"]["reciprocal_rank"], arm["latency_ms"]["p99"]) == ((1 / 2 + 1) / 3, 200)


def test_each_phase_is_judged_alone_against_its_own_shares(tmp_path):
    world = World(tmp_path, {"old": {"share": 0.9}, "new": {"share": 0.1, "weights": FRESH}})
    visit(world, range(500), {})
    world.wait(0)
    visit(ramped := World(tmp_path, TWO), range(300), {})
    found = [report(ramped), report(ramped, phase=1)]
    assert [(each["phase"], each["n_searches"], each["verdict"]["status"]) for each in found] == [
        (2, 300, "undecided"),
        (1, 500, "undecided"),
    ]


@pytest.mark.parametrize(
    ("chances", "winner"), [({"d0": 0.2, "d19": 0.5}, "new"), ({"d0": 0.4, "d19": 0.4}, None)]
)
def test_interleaving_names_the_team_that_users_click(tmp_path, chances, winner):
    arms = {name: arm | {"share": 0} for name, arm in TWO.items()}
    visit(
        world := World(tmp_path, arms | {"duel": {"share": 1, "interleave": ["old", "new"]}}),
        range(300),
        chances,
    )
    assert report(world)["verdict"]["winner"] == winner
    assert 120 < sum(each.teams[0] == "a" for each in world.logged()) < 180


def test_the_variance_is_a_bootstraps_over_users():
    rng = np.random.default_rng(0)
    counts = rng.integers(1, 60, 400)
    totals = rng.binomial(counts, rng.beta(1, 3, 400))
    draws = rng.integers(400, size=(4000, 400))
    assert ratio_by_user(totals, counts).variance == pytest.approx(
        (totals[draws].sum(1) / counts[draws].sum(1)).var(), rel=0.1
    )
    assert ratio_by_user(np.append(totals, 10**6), np.append(counts, 10**6)).value == (totals.sum() + 100) / (
        counts.sum() + 100
    )


def test_the_interval_ends_where_the_mixture_likelihood_ratio_reaches_one_over_alpha():
    rng = np.random.default_rng(0)
    ratio = ratio_by_user(rng.random(50_000), np.ones(50_000))
    reach, error = always_valid(ratio).high - ratio.value, math.sqrt(ratio.variance)
    mixed = stats.norm.pdf(reach, scale=error * math.sqrt(1 + 50_000 / 250))
    assert mixed / stats.norm.pdf(reach, scale=error) == pytest.approx(1 / 0.05, rel=0.01)
    assert split_p_value([480, 310, 210], [0.5, 0.3, 0.2]) == pytest.approx(
        stats.chisquare([480, 310, 210], [500, 300, 200]).pvalue
    )


def test_daily_looks_at_a_a_tests_with_heavy_users_seldom_name_a_winner():
    from benchmarks.experiment_errors import daily_test

    rng = np.random.default_rng(7)
    ours, _, by_search = np.mean([daily_test(rng, (0, 0), 0.2) for _ in range(120)], 0)
    assert ours <= 0.05 and by_search > 0.5


def test_a_rehearsal_of_the_example_finds_both_adaptive_arms_better(tmp_path, show):  # noqa: F811
    found = run_json("experiment", "simulate", "--config", EXAMPLE, "--report", tmp_path / "page.html")
    assert sorted(found["verdict"]["better"]) == ["contextual", "learned"]
    assert [path.name for path in EXAMPLE.parent.glob("events.db*")] == []
    page = show(tmp_path / "page.html")
    assert page.locator("#verdict").inner_text() == found["verdict"]["text"]
    assert page.locator(".figure").all_inner_texts() == [
        f"{arm['metrics']['reward']:.4f}" for arm in found["arms"].values()
    ]
    assert page.locator("polygon.band").count() == 2 and page.locator(".bandit .chosen").count() == 3


def test_a_searchers_context_stays_text_and_an_empty_log_has_a_report(tmp_path, show):  # noqa: F811
    world = World(
        tmp_path,
        {
            **TWO,
            "new": {"share": 0.5, "bandit": BANDIT},
            "duel": {"share": 0, "interleave": ["old", "x"]},
            "x": {"share": 0},
        },
    )
    words = ("experiment", "report", "--config", world.config.path, "--report", tmp_path / "page.html")
    world.wait(0)
    assert "0 searches" in run(*words)[1]
    for n in range(40):
        world.search(f"u{n}", context={"device": MARKUP})
    world.wait(20)
    code, printed = run(*words, "--weights", "relevance=0.55,freshness=0.45")
    assert code == 0 and printed.strip().splitlines()[-1].startswith("No winner yet")
    assert show(tmp_path / "page.html").locator(".bandit tbody th").first.inner_text() == f"device={MARKUP}"


def test_a_report_without_a_log_says_what_to_do(tmp_path):
    assert "Run `rerank serve`" in refusal("experiment", "report", "--config", write_config(tmp_path, TWO))


def test_the_log_becomes_judgments_at_the_ranks_really_shown(tmp_path):
    world = World(tmp_path, TWO, events={"actions": {"open": "click"}})
    for n in range(60):
        first = world.search(f"u{n}", query_id=f"s{n}")
        second = world.search(f"u{n}", offset=5, query_id=f"s{n}" * (n % 2))
        forced = world.search(f"u{n}", arm="old")
        world.reranker.send_events([event(each.query_id, "d7", "open") for each in (first, second, forced)])
    options = ("--config", world.config.path, "--out", tmp_path / "j.csv", "--bias-exponent", 1)
    found, table = run_json("judgments", "from-clicks", *options), pl.read_csv(tmp_path / "j.csv")
    assert table.sort("grade")["doc_id"][-1] == "d7" and table["clicks"].sum() == sum(
        each.arm == "old" for each in world.logged()[::3]
    )
    assert [each["impressions"] for each in found["bias"]["positions"]] == [60] * 10
    assert found["dropped"]["the search chose its own model, arm or weights"]["count"] == 120


def test_each_bandit_estimates_the_weights_that_it_can_and_counts_events_past_its_window(tmp_path):
    varied = BANDIT | {"choices": {"relevant": {"relevance": 1}, "varied": {"diversity": 1}}}
    world = World(tmp_path, {"a": {"share": 0.5, "bandit": BANDIT}, "b": {"share": 0.5, "bandit": varied}})
    rankings = [world.search(f"u{n}") for n in range(80)]
    clicks = [event(each.query_id, each.ids[0]) | {"timestamp": world.now_ms} for each in rankings]
    world.reranker.send_events(clicks[:50])
    world.wait(11)
    world.reranker.send_events(clicks[50:])
    bandits = report(world, untried=[{"relevance": 0.5, "diversity": 0.5}])["bandits"]
    assert [len(bandits[name]["off_policy"]) for name in "ab"] == [2, 3]
    assert [bandits[name]["n_late"] for name in "ab"] == [
        sum(each.arm == name for each in rankings[50:]) for name in "ab"
    ]
    with pytest.raises(RerankError, match="do not lie between"):
        report(world, untried=[{"freshness": 0.5, "diversity": 0.5}])
