import json
import math
from collections import defaultdict

import numpy as np
import polars as pl
import pytest

from rerank_cli.app import create_app
from rerank_server.core.errors import RerankError
from rerank_trainer.clicks import impressions
from rerank_trainer.clicks.position_bias import estimate_bias
from rerank_trainer.judgments import read_judgments
from tests.clicks.logs import event, json_lines, labels_of, search, shop_log

EXAMINATION = np.array([1, 0.7, 0.45, 0.3, 0.22, 0.18, 0.16, 0.15])  # not a power law


def cells_of(n_queries, n_searches, *, disorder):
    """Clicks under a ranker that puts attractive documents first, give or take `disorder`."""
    random = np.random.default_rng(0)
    relevant = random.random((n_queries, 1, 8)) < np.linspace(0.9, 0.1, 8)
    order = np.argsort(np.arange(8) + random.normal(0, disorder, (n_queries, n_searches, 8)))
    clicks = random.random(order.shape) < EXAMINATION * np.take_along_axis(0.01 + 0.7 * relevant, order, 2)
    query, _, position = np.indices(order.shape)
    rows = pl.DataFrame(
        {"pair": (8 * query + order).ravel(), "position": position.ravel(), "c": clicks.ravel()}
    )
    return rows.group_by("pair", "position").agg(impressions=pl.len() * 1.0, clicks=pl.col("c").sum() * 1.0)


@pytest.mark.parametrize(
    ("n_queries", "n_searches", "disorder", "method"),
    [(20_000, 3, 2, "moves"), (1000, 50, 0, "repeats"), (20_000, 1, 1000, "rates")],
)
def test_the_bias_is_told_from_the_rankers_skill(n_queries, n_searches, disorder, method):
    bias = estimate_bias(cells_of(n_queries, n_searches, disorder=disorder))
    assert bias.method == method
    # The click rate at the last position is an eighth of the truth. Stray clicks cost "repeats" a tenth.
    assert bias(np.arange(8)) == pytest.approx(EXAMINATION, rel=0.2)


def test_grades_follow_the_documented_formula(tmp_path):
    log = [search(n, "lamp", ["a", "b", "c"]) for n in range(6)]
    log += [event("click", n, doc) for n, doc in [(0, "a"), (1, "a"), (2, "a"), (0, "b"), (1, "b")]]
    table = labels_of(tmp_path, log, bias_exponent=1).table
    a, b, c = (looks * 5 / (6 + 3 + 2) for looks in (6, 3, 2))
    grades = [math.log2(1 + (3 - a / 2) / (a + 0.2)), math.log2(1 + (2 - b / 2) / (b + 0.2)), 0]
    assert table["grade"].to_list() == pytest.approx(grades, abs=1e-4)
    assert grades[1] > grades[0]  # fewer clicks, from half the looks
    assert table["weight"].to_list() == pytest.approx([x / (x + 2) for x in (a, b, c)], abs=1e-4)
    assert [name for name in table.columns if name.startswith("label.")] == ["label.click"]


def test_carts_purchases_and_dwell_are_missing_where_unknown(tmp_path):
    log = [search(n, "lamp", ["a", "b", "c"]) for n in range(2)]
    log += [event("click", 0, "a", dwell_time=9), event("click", 1, "a"), event("purchase", 1, "a")]
    table = labels_of(tmp_path, [*log, event("add_to_cart", 0, "b")]).table
    assert table["clicks"].to_list() == [2, 1, 0]
    assert table["label.cart"].to_list() == pytest.approx([2 / 3 / 4, (1 + 2 / 3) / 3, None], abs=1e-4)
    assert table["label.purchase"].to_list() == pytest.approx([(1 + 2 / 3) / 4, 2 / 3 / 3, None], abs=1e-4)
    assert table["label.dwell_s"].to_list() == pytest.approx([9, None, None], abs=1e-3)


def test_one_users_flood_counts_as_one_click(tmp_path):
    def with_flood(n_searches, **options):
        log = [search(f"bot{n}", "lamp", ["a", "b"], client_id="bot") for n in range(n_searches)]
        log += [event("click", f"bot{n}", "b") for n in range(n_searches)]
        return labels_of(tmp_path, shop_log() + log, **options).table

    assert with_flood(2000).equals(with_flood(1))
    assert with_flood(2000, votes_per_user=5).equals(with_flood(5, votes_per_user=5))


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.json"])
def test_the_command_writes_judgments_that_are_read_with_no_flag(tmp_path, capsys, name):
    log = [*shop_log(), event("add_to_cart", "s0", "a"), event("hover", "s0", "a")]
    expected = labels_of(tmp_path, log).table
    command = ["judgments", "from-clicks", str(tmp_path / "log.json"), "--out", str(tmp_path / name)]
    create_app()([*command, "--json"], result_action="return_value")
    summary = json.loads(capsys.readouterr().out)
    assert (summary["n_read"], summary["n_used"], summary["n_judgments"]) == (len(log), len(log) - 1, 15)
    columns = ["query", "doc_id", "grade"] + ["weight"] * (name != "out.json")
    assert read_judgments([tmp_path / name]).table[columns].equals(expected[columns])
    create_app()(command, result_action="return_value")
    printed = capsys.readouterr()
    assert "Examination" in printed.out
    assert f'"hover" gives no label ({tmp_path}/log.json, line {len(log)})' in printed.err


def test_the_log_is_not_overwritten(tmp_path):
    (path := tmp_path / "log.json").write_text(json_lines(shop_log(5)))
    with pytest.raises(RerankError, match="one of the files to read"):
        create_app()(["judgments", "from-clicks", str(path), "--out", str(path)])


def test_votes_equal_a_naive_count_over_many_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(impressions, "_PART_ROWS", 200)
    random, log, seen = np.random.default_rng(0), [], defaultdict(list)
    for n in range(400):
        text, user, hits = f"q{random.integers(6)}", f"u{random.integers(9)}", random.choice(list("abcde"), 4)
        log.append(search(n, text, hits.tolist(), client_id=user))
        for doc in dict.fromkeys(hits.tolist()):
            seen[text, doc, user].append(clicked := random.random() < 0.3)
            log += [event("click", n, doc)] * clicked
    expected = defaultdict(lambda: np.zeros(2))
    for (text, doc, _), clicks in sorted(seen.items()):
        expected[text, doc] += min(len(clicks), 5) * np.array([1, np.mean(clicks)])
    table = labels_of(tmp_path, log, votes_per_user=5).table
    assert table["query", "doc_id"].rows() == list(expected)
    assert table["impressions", "clicks"].to_numpy() == pytest.approx(
        np.array([*expected.values()]), abs=1e-4
    )


def test_a_curve_measured_from_moves_is_smoothed_less(tmp_path):
    log = [search(n, "lamp", ["a", *"bcdefgh", "z"][:: 1 if n % 2 else -1]) for n in range(400)]
    log += [event("click", n, "a") for n in range(400)] + [event("click", n, "z") for n in range(80)]
    labels = labels_of(tmp_path, log)
    assert labels.bias_method == "moves"
    seen = labels.positions["examination"]
    x = 480 * (seen[0] + seen[8]) / (2 * seen.sum())
    assert labels.table["grade"][-1] == pytest.approx(math.log2(1 + (80 - 0.75 * x) / (x + 0.1)), abs=1e-4)
