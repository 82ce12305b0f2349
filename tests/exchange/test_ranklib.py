import numpy as np
import pytest
from numpy.testing import assert_allclose

from rerank_server import RerankError
from tests.exchange.probing import edge_rows
from tests.exchange.twins import ranklib_scores


def stump(feature, threshold, left, right, weight=0.5):
    return f"""<tree id="1" weight="{weight}"><split>
        <feature> {feature} </feature><threshold> {threshold} </threshold>
        <split pos="left"><output> {left} </output></split>
        <split pos="right"><output> {right} </output></split>
    </split></tree>"""


def ranklib(*bags, algorithm="LambdaMART"):
    return f"## {algorithm}\n## No. of trees = 1\n\n" + "".join(
        f"<ensemble>{bag}</ensemble>\n" for bag in bags
    )


def test_features_count_from_one_and_missing_is_zero(load):
    model = load(ranklib(stump(3, 0.1, 2, 4) + stump(1, -1, 20, 40)))
    assert model.feature_names == ("f1", "f2", "f3")
    above = np.nextafter(np.float32(0.1), np.float32(1))
    scores = model.score({"f3": [0.1, above, np.nan], "f2": [0, 0, 0], "f1": [-1, 0, np.nan]})
    assert scores.tolist() == [0.5 * (2 + 20), 0.5 * (4 + 40), 0.5 * (2 + 40)]


def test_a_random_forest_averages_its_bags(load):
    model = load(ranklib(stump(1, 0, 2, 4), stump(1, 5, 6, 8), algorithm="Random Forests"))
    assert model.score([[3]]).tolist() == [(0.5 * 4 + 0.5 * 6) / 2]


def test_the_plugins_feature_set_names_the_features_by_position(load):
    inner = {"type": "model/ranklib", "definition": ranklib(stump(2, 0, 2, 4))}
    features = [{"name": name} for name in ("f2", "f1", "unused")]
    model = load({"_source": {"model": {"feature_set": {"features": features}, "model": inner}}})
    assert model.score({"f1": [1], "f2": [0], "unused": [0]}).tolist() == [0.5 * 4]


def test_a_tree_of_any_depth_loads(load):
    depth = 5_000
    opening = "<feature>1</feature><threshold>{0}</threshold><split><output>{0}</output></split><split>"
    tree = "".join(map(opening.format, range(depth))) + "<output>-1</output>" + "</split>" * depth
    model = load(ranklib(f'<tree weight="1"><split>{tree}</split></tree>'))
    assert model.score([[4_321.5], [depth]]).tolist() == [4_322, -1]


def test_entities_are_refused(load):
    with pytest.raises(RerankError, match="XML entities"):
        load(
            '## LambdaMART\n<!DOCTYPE e [<!ENTITY a "1">]><ensemble>' + stump("&a;", 0, 1, 2) + "</ensemble>"
        )


def test_a_linear_model_is_refused_by_name(load):
    with pytest.raises(RerankError, match="Coordinate Ascent"):
        load("## Coordinate Ascent\n## Restart = 5\n1:0.5 2:0.5")


def test_a_published_model_scores_as_in_ranklib(load, public_data):
    text = (public_data / "formats/ranklib_lambdamart_5trees.txt").read_text()
    model = load(text)
    rows = edge_rows(model.forest, np.random.default_rng(0).uniform(0, 25, (50, 2)))
    assert_allclose(model.score(rows), ranklib_scores(text, rows), atol=1e-6)


def test_an_array_may_go_on_past_the_last_feature_used(load):
    assert load(ranklib(stump(2, 0, 2, 4))).score([[0, 1, 0, 0]]).tolist() == [0.5 * 4]
