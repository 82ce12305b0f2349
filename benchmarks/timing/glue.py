"""What a team writes to rerank without us, on the quickest well-known libraries. It checks no input.

Run as a module, it serves that over plain grpcio and Starlette.
"""

import json
import re
import socket
import sqlite3
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

SEARCHED = ["title", "description"]
NUMBERS = [f"number_{n}" for n in range(12)]
SCORED = [f"{name}_bm25" for name in SEARCHED]
FEATURE_NAMES = ("first_stage", *SCORED, *NUMBERS, "age", "query_in_title")
WEIGHTS = {"relevance": 0.7, "diversity": 0.2, "freshness": 0.1}
CHOICES = [WEIGHTS, {"relevance": 0.5, "diversity": 0.1, "freshness": 0.4}]
BI_ENCODER, CROSS_ENCODER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
_WORD = re.compile(r"\w+")

Body = dict[str, Any]


def ages(documents: list[Body]) -> np.ndarray:
    listed = np.array([each["listed"] for each in documents], "datetime64[ms]").astype(np.int64)
    return (1000 * datetime.now(UTC).timestamp() - listed) / 86_400_000


def matrix(body: Body) -> np.ndarray:
    documents, terms = body["documents"], set(_WORD.findall(body["query"].lower()))
    columns = [
        [each["score"] for each in documents],
        *(body["features"][name] for name in SCORED),
        *([each.get(name, np.nan) for each in documents] for name in NUMBERS),
        ages(documents),
        [len(terms.intersection(_WORD.findall(each["title"].lower()))) / len(terms) for each in documents],
    ]
    return np.ascontiguousarray(np.array(columns, np.float32).T)


def search(client: Any, query: str, size: int, among: list[str] | None = None) -> Body:
    """Fetch hits with opensearch-py, and their features as named queries."""
    named = [{"match": {name: {"query": query, "_name": f"{name}_bm25"}}} for name in SEARCHED]
    first_stage = {"multi_match": {"query": query, "fields": SEARCHED}}
    reply = client.search(
        index="shop",
        body={
            "query": {"bool": {"must": first_stage, "filter": {"ids": {"values": among}} if among else []}},
            "post_filter": {"bool": {"filter": {"match_all": {}}, "should": named}},
            "size": size,
        },
        params={"include_named_queries_score": "true"},
    )
    hits = reply["hits"]["hits"]
    return {
        "query": query,
        "documents": [hit["_source"] | {"score": hit["_score"]} for hit in hits],
        "features": {name: [hit["matched_queries"].get(name) for hit in hits] for name in SCORED},
    }


def _scaled(scores: np.ndarray) -> np.ndarray:
    return (scores - scores.min()) / (np.ptp(scores) or 1)


def _results(scores: np.ndarray, order: Any = None) -> list[Body]:
    order = np.argsort(-scores, kind="stable") if order is None else np.array(order)
    pairs = zip(order.tolist(), scores[order].tolist(), strict=True)
    return [{"index": at, "relevance_score": score} for at, score in pairs]


class Glue:
    """Each public method takes a request as JSON would give it, and returns the results."""

    def __init__(self, folder: Path) -> None:
        import xgboost

        self._folder, self._rng, self._vectors = folder, np.random.default_rng(0), dict[str, np.ndarray]()
        self._trees, self._other = (
            xgboost.Booster({"nthread": 1}, model_file=folder / f"{name}.json") for name in ("trees", "other")
        )
        self._rewards = np.ones((2, len(CHOICES)))

    def trees(self, body: Body) -> list[Body]:
        return _results(self._trees.inplace_predict(matrix(body)))

    def explained(self, body: Body) -> list[Body]:
        import xgboost

        rows = xgboost.DMatrix(matrix(body), nthread=1)
        parts = self._trees.predict(rows, pred_contribs=True, approx_contribs=True, validate_features=False)
        results, listed = _results(parts.sum(1)), parts.tolist()
        for result in results:
            result["explanation"] = dict(zip([*FEATURE_NAMES, "base"], listed[result["index"]], strict=True))
        return results

    def heads(self, body: Body) -> list[Body]:
        import torch

        with torch.inference_mode():
            heads = self._network(torch.from_numpy(matrix(body)).log1p().nan_to_num()).numpy()
        return _results(0.7 * _scaled(heads[:, 0]) + 0.3 * _scaled(heads[:, 1]))

    def blend(self, body: Body, weights: dict[str, float] = WEIGHTS) -> list[Body]:
        """Like ours, it updates diversity for the first 100 positions."""
        documents, codes = body["documents"], dict[str, int]()
        fixed = weights["relevance"] * _scaled(self._trees.inplace_predict(matrix(body)))
        fixed += weights["freshness"] * 0.5 ** (ages(documents) / 90)
        pairs = [
            (at, codes.setdefault(tag, len(codes))) for at, d in enumerate(documents) for tag in d["tags"]
        ]
        has = np.zeros((len(documents), len(codes)), np.float32)
        has[tuple(zip(*pairs, strict=True))] = 1
        sizes, distances, order, scores = has.sum(1), np.ones(len(has)), [], fixed.copy()
        for _ in range(min(len(has), 100)):
            order.append(best := (values := fixed + weights["diversity"] * distances).argmax())
            scores[best], fixed[best], shared = values[best], -np.inf, has @ has[best]
            np.minimum(distances, 1 - shared / (sizes + sizes[best] - shared), out=distances)
        return _results(scores, [*order, *np.argsort(-values)[1 : len(has) - len(order) + 1]])

    def bandit(self, body: Body) -> list[Body]:
        return self._logged(body, self.blend(body, CHOICES[self._rng.beta(*self._rewards).argmax()]))

    def interleaved(self, body: Body) -> list[Body]:
        rows, chosen = matrix(body), dict[int, int]()
        teams = [
            iter(np.argsort(-each.inplace_predict(rows)).tolist()) for each in (self._trees, self._other)
        ]
        for first in self._rng.integers(2, size=(len(rows) + 1) // 2).tolist():
            for team in (first, 1 - first)[: len(rows) - len(chosen)]:
                chosen[next(at for at in teams[team] if at not in chosen)] = team
        return self._logged(body, _results(np.zeros(len(rows)), list(chosen)))

    def bi_encoder(self, body: Body) -> list[Body]:
        titles = [each["title"] for each in body["documents"]]
        if new := [title for title in titles if title not in self._vectors]:
            self._vectors |= zip(new, self._bi_encoder.encode(new), strict=True)
        return _results(
            np.stack([self._vectors[title] for title in titles]) @ self._bi_encoder.encode(body["query"])
        )

    def cross_encoder(self, body: Body) -> list[Body]:
        return _results(self._cross_encoder.predict([(body["query"], d["title"]) for d in body["documents"]]))

    def cascade(self, body: Body) -> list[Body]:
        results = self.trees(body)
        best = self.cross_encoder(body | {"documents": [body["documents"][r["index"]] for r in results[:10]]})
        return [each | {"index": results[each["index"]]["index"]} for each in best] + results[10:]

    def events(self, body: list[Body]) -> list[Body]:
        """They are on disk on return, as ours are."""
        rows = [
            (each["action_name"], each["query_id"], each["event_attributes"]["object"]["object_id"],
             datetime.fromisoformat(each["timestamp"]).timestamp())
            for each in body
        ]  # fmt: skip
        self._log.execute("PRAGMA synchronous = FULL")
        with self._log:
            self._log.executemany("INSERT INTO log VALUES (?, ?, ?, ?)", rows)
        return []

    def _logged(self, body: Body, results: list[Body]) -> list[Body]:
        """A page is not waited for until it is on disk, as ours is not."""
        shown = json.dumps([body["documents"][each["index"]]["id"] for each in results[:10]])
        self._log.execute("PRAGMA synchronous = OFF")
        with self._log:
            self._log.execute("INSERT INTO log VALUES ('page', ?, ?, ?)", (body["query"], shown, time.time()))
        return results

    @cached_property
    def _log(self) -> sqlite3.Connection:
        log = sqlite3.connect(self._folder / f"glue-{id(self)}.db", check_same_thread=False)
        log.executescript("PRAGMA journal_mode = WAL; CREATE TABLE log (kind, search, documents, time)")
        return log

    @cached_property
    def _network(self) -> Any:
        from torch.nn import Linear, ReLU, Sequential

        return Sequential(Linear(len(FEATURE_NAMES), 64), ReLU(), Linear(64, 32), ReLU(), Linear(32, 2))

    @cached_property
    def _bi_encoder(self) -> Any:
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(BI_ENCODER, device="cpu")

    @cached_property
    def _cross_encoder(self) -> Any:
        from sentence_transformers import CrossEncoder

        return CrossEncoder(CROSS_ENCODER, device="cpu")


def serve(glue: Glue) -> None:
    import grpc
    import uvicorn
    from starlette.applications import Starlette
    from starlette.responses import Response
    from starlette.routing import Route

    def answer(name: str) -> Callable[..., bytes]:
        return lambda content, *_: msgspec.json.encode(
            {"results": getattr(glue, name)(msgspec.json.decode(content))}
        )

    async def endpoint(request: Any) -> Response:
        """On the event loop itself, which is quickest, though it would hold up all other requests."""
        return Response(answer(request.path_params["name"])(await request.body()))

    server, names = grpc.server(ThreadPoolExecutor(4)), [name for name in vars(Glue) if name[0] != "_"]
    server.add_registered_method_handlers(
        "Glue", {name: grpc.unary_unary_rpc_method_handler(answer(name)) for name in names}
    )
    grpc_port, listener = server.add_insecure_port("127.0.0.1:0"), socket.create_server(("127.0.0.1", 0))
    server.start()
    addresses = {"grpc": f"127.0.0.1:{grpc_port}", "http": f"http://127.0.0.1:{listener.getsockname()[1]}"}
    print(json.dumps(addresses), flush=True)
    app = Starlette(routes=[Route("/{name}", endpoint, methods=["POST"])])
    uvicorn.Server(uvicorn.Config(app, access_log=False, timeout_keep_alive=600)).run([listener])


if __name__ == "__main__":
    serve(Glue(Path(sys.argv[1])))
