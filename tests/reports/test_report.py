"""The report, as Chromium shows it."""

from dataclasses import replace

import numpy as np
import pytest

from rerank_server import load_model
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.feature_files import write_feature_file
from tests.evaluation.in_process import run_json
from tests.rankings import learnable

MARKUP = (
    """</style></title><script>document.title='ran'</script><img src=x onerror="alert(1)"> {{ 7 * 7 }} 灯"""
)
FEATURES = [MARKUP, *"bcdef"]


@pytest.fixture
def show(browser):
    """Open a report, which must ask for nothing but itself and raise no complaint."""
    page, events = browser.new_page(offline=True), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))

    def show(path):
        page.goto(path.as_uri())
        assert events == [path.as_uri()]
        return page

    yield show
    page.close()


@pytest.fixture
def dataset():
    X, y, qid = learnable(150)
    return RankingDataset.from_rows(
        X,
        y,
        qid.astype(str),
        FEATURES,
        queries=np.array([f"{MARKUP} {query}" for query in qid], object),
        doc_ids=np.array([f'"><b>{row}-grade-{label}' for row, label in enumerate(y)], object),
        first_stage_scores=X[:, 0],
        provenance={"types": {str(query): MARKUP for query in range(75)}},
    )


def train(dataset, folder, verb="train", *words):
    write_feature_file(dataset, folder / "data.parquet")
    files = ("--data", folder / "data.parquet", "--out", folder / "m", "--report", folder / "report.html")
    return run_json(verb, *files, "--threads", 1, *words)


def test_a_training_report_shows_the_runs_own_figures(dataset, tmp_path, show):
    found = train(dataset, tmp_path, "train", "--test-share", 0.4)["metrics"]["test"]["rankers"]
    page, model = show(tmp_path / "report.html"), load_model(tmp_path / "m")
    assert page.locator(".figure").all_inner_texts() == [f"{each['ndcg@10']:.4f}" for each in found.values()]
    assert page.locator("#metrics tbody .tag").first.inner_text() == "better"
    heights = page.locator(".curve").evaluate("line => [...line.points].map(point => -point.y)")
    assert np.corrcoef(heights, model.facts["history"])[0, 1] > 0.999
    assert f"the {model.forest.n_trees} that were kept" in page.locator(".model figcaption").inner_text()
    widths = [bar.bounding_box()["width"] for bar in page.locator(".bar").all()[:2]]
    first, second, *_ = model.importance().values()
    assert widths[1] / widths[0] == pytest.approx(second / first, abs=0.01)


def test_a_query_opens_to_show_both_rankings(dataset, tmp_path, show):
    train(dataset, tmp_path, "train", "--test-share", 0.4)
    files = ("--data", tmp_path / "data.parquet", "--model", tmp_path / "m", "--report", tmp_path / "e.html")
    (lists,) = run_json("evaluate", *files)["queries"].values()
    query = show(tmp_path / "e.html").locator("details").nth(1)
    assert query.locator(".query").inner_text() == lists["helped"][1]["query"]
    assert not query.locator("li").first.is_visible()
    query.locator("summary").click()
    titles = query.locator("li .title").all_inner_texts()
    rows = slice(*dataset.offsets[int(lists["helped"][1]["query_id"]) :][:2])
    assert titles[:10] == dataset.doc_ids[rows][np.argsort(-dataset.first_stage_scores[rows])][:10].tolist()
    assert query.locator(".grade").all_inner_texts() == [title[-1] for title in titles]
    assert len(titles) == 20


def test_users_text_stays_text_and_fits_a_phone(dataset, tmp_path, show):
    train(dataset, tmp_path, "train", "--test-share", 0.4)
    page = show(tmp_path / "report.html")
    assert page.locator("script, img, li b").count() == 0
    for place in (".query", ".bars .title", "#types"):
        assert MARKUP in page.locator(place).first.inner_text()
    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 380


def test_a_search_shows_its_trials_and_a_lone_ranker_its_worst_queries(dataset, tmp_path, show):
    bare = replace(dataset, first_stage_scores=None, doc_ids=None, queries=None)
    train(bare, tmp_path, "tune", "--trials", 3, "--n-estimators", 10, "--min-samples-leaf", 5)
    page = show(tmp_path / "report.html")
    assert page.locator("#trials circle").count() == 3
    assert page.locator(".queries h3").all_inner_texts() == ["Best", "Worst"]


def test_a_run_without_test_queries_says_so(dataset, tmp_path, show):
    train(dataset, tmp_path, "train", "--n-estimators", 5)
    assert "No held-out queries" in show(tmp_path / "report.html").locator(".warning").inner_text()
