import json
import random
from collections import Counter

import numpy as np
import pytest

from rerank_server.core.documents import build_request
from rerank_server.core.events import Fallback
from rerank_server.experiments import posterior
from rerank_server.experiments.evidence import MAX_BLOCKS, MAX_CONTEXTS, Evidence
from rerank_server.experiments.learner import Learner
from tests.experiments.world import BANDIT, FRESH, RELEVANT, World, event

TASTES = {"mobile": FRESH, "desktop": RELEVANT}


def bandit_world(folder, **settings):
    return World(folder, {"learned": {"share": 1, "bandit": BANDIT | settings}})


def snapshot(world):
    bandit = world.config.experiment.arms["learned"].bandit
    learner = Learner("trial", "learned", bandit, list(bandit.choices.values()), world.config.log)
    return learner.latest(world.config.open_store())


def play(world, tastes, n_rounds, seed=0, n_users=10**9):
    """Simulated users click the top result 60% of the time if the weights suit them, and else 20%."""
    rng = random.Random(seed)
    for _ in range(n_rounds):
        clicks = []
        for _ in range(60):
            device = rng.choice(list(tastes))
            on = rng.choice(world.workers)
            ranking = world.search(f"u{rng.randrange(n_users)}", on=on, context={"device": device})
            if rng.random() < (0.6 if ranking.weights == tastes[device] else 0.2):
                clicks.append(event(ranking.query_id, ranking.ids[0]))
        rng.choice(world.workers).send_events(clicks)
        world.wait(6)


def share_suited(world, tastes, on=None):
    picks = [
        world.search(f"probe{n}", on=on, arm="learned", context={"device": device}).weights == taste
        for device, taste in tastes.items()
        for n in range(200)
    ]
    return np.mean(picks)


@pytest.mark.parametrize("n_users", [30, 10**9])
def test_it_learns_each_context_resumes_after_a_restart_and_follows_a_change(tmp_path, n_users):
    world = bandit_world(tmp_path)
    world.worker()
    assert share_suited(world, TASTES) == pytest.approx(0.5, abs=0.1)
    play(world, TASTES, 12, n_users=n_users)
    assert 0.9 < share_suited(world, TASTES) < 1
    assert share_suited(world, TASTES, on=world.worker()) > 0.9
    swapped = {"mobile": RELEVANT, "desktop": FRESH}
    play(world, swapped, 16, seed=1, n_users=n_users)
    assert share_suited(world, swapped) > 0.9


def test_each_search_is_learned_once_after_its_window_with_its_late_click(tmp_path):
    world = bandit_world(tmp_path)
    world.worker()
    rankings = [world.search(f"u{n}") for n in range(30)]
    world.wait(8)
    world.reranker.send_events([event(each.query_id, each.ids[0]) for each in rankings[:10]] * 3)
    assert snapshot(world).n_searches == 0
    world.now_ms += 4000
    world.reranker.send_events([event(each.query_id, each.ids[0]) for each in rankings[10:]])
    for _ in range(3):
        world.wait(6)
    learned = snapshot(world)
    ((_, blocks),) = json.loads(bytes(learned.memory))["evidence"]
    assert (learned.n_searches, np.sum(blocks, (0, 2))[:2].tolist()) == (30, [30, 10])


def test_a_click_on_a_later_page_rewards_the_first_and_a_fallback_teaches_nothing(tmp_path):
    world = bandit_world(tmp_path)
    world.search("reader")
    missed = world.search("unlucky")
    world.wait(5)
    second = world.search("reader", offset=5)
    world.reranker.send_events([event(second.query_id, second.ids[7])])
    page = build_request("q", [{"id": "d0"}], user_id="unlucky", query_id=missed.query_id)
    world.reranker.add_fallbacks([Fallback(page, "deadline_exceeded", 200, 5000)])
    world.wait(6)
    world.wait(20)
    ((_, blocks),) = json.loads(bytes(snapshot(world).memory))["evidence"]
    assert np.sum(blocks, (0, 2))[:2].tolist() == [1, pytest.approx(0.5 + 0.5 / 8)]


def test_logged_probabilities_are_the_rates_at_which_choices_are_served(tmp_path):
    world = bandit_world(tmp_path, floor=0.2)
    play(world, TASTES, 8)
    n_before = len(world.logged())
    for n in range(3000):
        world.search(f"later{n}", context={"device": "mobile"})
    served = Counter((each.weights, each.probability) for each in world.logged()[n_before:])
    assert sorted(chance for _, chance in served) == pytest.approx([0.1, 0.9], abs=0.01)
    for (_, chance), count in served.items():
        assert count / 3000 == pytest.approx(chance, abs=0.02)


@pytest.mark.parametrize("flooder", ["flooder", ""])
def test_one_users_flood_does_not_steer_it_with_or_without_an_id(tmp_path, flooder):
    world = bandit_world(tmp_path, floor=0.2)
    play(world, TASTES, 2, seed=8)
    for burst in range(8):
        play(world, TASTES, 1, seed=burst)
        flood = [world.search(flooder, f"q{burst}-{n}", context={"device": "mobile"}) for n in range(400)]
        world.reranker.send_events(
            [event(each.query_id, each.ids[0]) for each in flood if each.weights != FRESH]
        )
    world.wait(20)
    assert share_suited(world, {"mobile": FRESH}) > 0.8
    learned = snapshot(world)
    assert (learned.n_capped, learned.n_anonymous) == ((8 * 400 - 5, 0) if flooder else (0, 8 * 400))


@pytest.mark.parametrize(
    ("device", "days_later", "is_trusted", "n_learned"),
    [("mobile", 0, False, 0), ("kiosk", 0, False, 30), ("mobile", 1, False, 30), ("mobile", 0, True, 30)],
)
def test_anonymous_searches_teach_where_there_are_too_few_others(
    tmp_path, device, days_later, is_trusted, n_learned
):
    world = bandit_world(tmp_path, trust_anonymous=is_trusted)
    play(world, {"mobile": FRESH}, 1)
    world.wait(20 + days_later * 86_400)
    for _ in range(30):
        world.search(context={"device": device})
    world.wait(20)
    assert snapshot(world).n_searches == 60 + n_learned


@pytest.mark.parametrize("user", ["reader{}", ""])
def test_pages_keep_their_weights_on_any_worker_while_it_learns(tmp_path, user):
    world = bandit_world(tmp_path)
    other, mobile = world.worker(), {"device": "mobile"}
    firsts = [world.search(user.format(n), f"text {n}", context=mobile, query_id=f"s{n}") for n in range(40)]
    assert sum(first.weights == RELEVANT for first in firsts) > 10
    play(world, TASTES, 12)
    for n, first in enumerate(firsts):
        assert world.search(user.format(n), f"text {n}", on=other, context=mobile, offset=5).ids == first.ids


def test_it_can_go_by_a_users_history(tmp_path):
    world = bandit_world(tmp_path, context=["user.history"])
    rankings = {user: world.search(user) for user in ("idle", "keen", "buyer")}
    world.reranker.send_events(
        [
            event(rankings[user].query_id, rankings[user].ids[0], action)
            for user, action in (("keen", "click"), ("buyer", "purchase"))
        ]
    )
    world.wait(11)
    for user in ("idle", "keen", "buyer", "stranger"):
        world.search(user, "another")
    assert [each.context["user.history"] for each in world.logged()[3:]] == [
        "browsed",
        "clicked",
        "bought",
        "new",
    ]


def test_a_new_choice_starts_from_what_the_log_holds(tmp_path):
    world = bandit_world(tmp_path)
    play(world, TASTES, 10)
    wider = bandit_world(tmp_path, choices=BANDIT["choices"] | {"varied": {"diversity": 1}})
    wider.now_ms = world.now_ms
    wider.wait(20)
    assert snapshot(wider).n_searches == 600


def test_old_evidence_fades(tmp_path):
    world = bandit_world(tmp_path, half_life="1h")
    for n in range(100):
        world.search(f"u{n}")
    world.wait(11)
    world.wait(7200 - 11)
    world.search("late")
    world.wait(11)
    assert sum(snapshot(world).cells[0].n_searches) == pytest.approx(100 / 4 + 1, abs=0.2)


def test_the_posterior_is_that_of_one_large_gaussian_process():
    rng, k = np.random.default_rng(0), 3
    contexts = [("mobile", "am"), ("mobile", "pm"), ("desktop", "am")]
    rows, choices, rewards = rng.integers(3, size=90), rng.integers(k, size=90), rng.random(90)
    choices[rows == 2] = 0
    evidence, kin = Evidence(k), posterior.kinship([RELEVANT, FRESH, {"relevance": 1, "freshness": 1}])
    evidence.add([contexts[row] for row in rows], choices, rewards)
    cells = {cell.values: cell for cell in posterior.believe(evidence, kin, rng)[0]}

    level = (rewards.sum() + 0.5) / 91
    variance = ((rewards**2).sum() - rewards.sum() * level + 0.25) / 91
    noise = [
        (rewards[rows == c].var() * (rows == c).sum() + 20 * variance) / ((rows == c).sum() + 20)
        for c in rows
    ]
    alike = [
        [1 if a == b else posterior.SHARED + posterior.BY_VALUE * len({*a} & {*b}) / 2 for b in contexts]
        for a in contexts
    ]
    prior, seen = np.kron(alike, variance * (posterior.CHOICE_SPREAD**2 * kin + 0.25)), rows * k + choices
    gain = prior[:, seen] @ np.linalg.inv(prior[np.ix_(seen, seen)] + np.diag(noise))
    assert [r for c in contexts for r in cells[c].reward] == pytest.approx(
        level + gain @ (rewards - level), abs=1e-4
    )
    errors = np.sqrt(np.diag(prior - gain @ prior[seen]))
    assert [e for c in contexts for e in cells[c].reward_error] == pytest.approx(errors, abs=1e-4)


@pytest.mark.parametrize("rate", [0.02, 0.4])
def test_steady_rewards_are_seldom_taken_for_a_change(rate):
    rng, evidence = np.random.default_rng(1), Evidence(4)
    n_changes = sum(
        evidence.add([()] * 50, rng.integers(4, size=50), 1.0 * (rng.random(50) < rate)) for _ in range(400)
    )
    assert n_changes <= 1 and len(evidence.blocks[()]) <= MAX_BLOCKS


def test_endless_context_values_take_bounded_memory():
    evidence = Evidence(2)
    contexts = [("common",)] * 50 + [(str(n),) for n in range(2000)]
    evidence.add(contexts, np.zeros(2050, int), np.zeros(2050))
    cells, _ = posterior.believe(evidence, np.eye(2), np.random.default_rng(0))
    assert len(cells) == MAX_CONTEXTS and cells[0].values == ("common",)
