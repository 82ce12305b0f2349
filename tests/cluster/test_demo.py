import signal
import socket
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from opensearchpy import OpenSearch

from tests.commands import refusal, rerank, running


def test_the_demo_improves_search_keeps_serving_and_stops_on_ctrl_c():
    with running("demo", "--serve", stop=signal.SIGINT) as demo:
        assert "generated" in demo["data"]
        assert demo["rankers"]["reranked"]["ndcg@10"] > demo["rankers"]["first_stage"]["ndcg@10"] + 0.2
        body = {"query": {"match": {"title": "kettle"}}, "ext": {"grpc_rerank": {"query": "kettle"}}}
        reply = OpenSearch(demo["opensearch"], timeout=60).search(
            index=demo["index"], body=body, params={"search_pipeline": demo["pipeline"]}
        )
        assert (
            reply["ext"]["grpc_rerank"]["reranked"] is True and "weights" not in reply["ext"]["grpc_rerank"]
        )

        assert (
            demo["experiment"]["simulated"] and demo["experiment"]["bandits"]["learned"]["n_searches"] > 4000
        )
        assert demo["experiment"]["bandits"]["learned"]["n_late"] == 0
        outcomes = []
        for user in range(30):
            body["ext"]["grpc_rerank"]["user_id"] = f"visitor-{user}"
            reply = OpenSearch(demo["opensearch"], timeout=60).search(
                index=demo["index"], body=body, params={"search_pipeline": demo["pipeline"]}
            )
            outcomes.append(reply["ext"]["grpc_rerank"])
        weights = {each["arm"]: each["weights"] for each in outcomes}
        assert weights.keys() == {"baseline", "contextual", "learned"}
        assert weights["baseline"] == {"relevance": 0.7, "diversity": 0.2, "freshness": 0.1}
    for address in (urlsplit(demo["opensearch"]).netloc, demo["grpc"]):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address.split(":"))
    assert not Path(demo["config"]).exists()


def test_the_film_set_reaches_its_target_through_the_live_pipeline(public_data):
    demo = rerank("demo", "--data", public_data / "msrd")
    assert demo["n_queries"] == 3260
    assert demo["rankers"]["first_stage"]["ndcg@10"] == pytest.approx(0.735, abs=0.005)
    assert demo["rankers"]["reranked"]["ndcg@10"] >= 0.885


def test_a_folder_without_the_data_is_refused(tmp_path):
    assert "corpus.jsonl" in refusal("demo", "--data", tmp_path)
