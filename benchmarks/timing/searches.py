"""Each kind of ranking, and feedback, through each interface that serves it."""

import http.client
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

import msgspec
from opensearchpy import OpenSearch

from benchmarks.servers import SERVE, Server, started
from benchmarks.timing import glue
from benchmarks.timing.catalogue import Shop
from benchmarks.timing.glue import Body, Glue
from benchmarks.timing.race import Row, race
from rerank_server import Client, Reranker, Searcher
from rerank_server.config import load_config
from rerank_server.core.templates import render
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.pipeline import deploy

INTERFACES = ("Python", "gRPC", "HTTP", "Pipeline", "`Searcher`")
SECONDS, WARM_UP_SECONDS, JVM_WARM_UP_SECONDS = 0.8, 0.3, 25
Pair = tuple[Callable[[Any], Any], Callable[[Any], Any]]


class Feature(NamedTuple):
    """`method` is the peer's, and `sections` are our config's."""

    name: str
    peer: str
    method: str
    sections: dict[str, Any]
    sizes: tuple[int, int] = (10, 1000)


def _features() -> list[Feature]:
    trees = {"models": {"trees": "../trees.json", "other": "../other.json"}}
    heads = {"models": {"heads": "../heads"}, "weights": {"relevance": 0.7, "click": 0.3}}
    objectives = {"freshness": {"field": "listed", "half_life": "90d"}, "diversity": {"fields": ["tags"]}}
    blend = trees | {"objectives": objectives, "weights": glue.WEIGHTS}
    learning = {"arm": {"share": 1, "bandit": {"choices": dict(zip("ab", glue.CHOICES, strict=True))}}}
    bandit = trees | {"objectives": objectives, "experiment": {"name": "e", "arms": learning}}
    teams = {name: {"share": 0, "model": name} for name in trees["models"]}
    duel = trees | {
        "experiment": {"name": "e", "arms": teams | {"duel": {"share": 1, "interleave": [*teams]}}}
    }
    bi, cross = (
        {"models": {"text": {"text_model": name, "fields": ["title"]}}, "features": {}}
        for name in (glue.BI_ENCODER, glue.CROSS_ENCODER)
    )
    cascade = {
        "models": {"both": {"cascade": ["trees", "text"]}, "trees": "../trees.json", **cross["models"]}
    }
    library = "sentence-transformers"
    return [
        Feature("Trees", "XGBoost", "trees", trees),
        Feature("Trees, explained", "XGBoost", "explained", trees),
        Feature("A network's heads, weighted", "PyTorch", "heads", heads),
        Feature("Trees, diversity and freshness", "XGBoost, NumPy", "blend", blend),
        Feature("Those under a bandit, logged", "Those, SQLite", "bandit", bandit),
        Feature("Interleaving, logged", "XGBoost, SQLite", "interleaved", duel),
        Feature("Bi-encoder, documents cached", library, "bi_encoder", bi),
        Feature("Cross-encoder", library, "cross_encoder", cross, (3, 100)),
        Feature("Cascade", f"XGBoost, {library}", "cascade", cascade),
        Feature("Storing events", "SQLite", "events", {"events": {"store": "events.db"}}),
    ]


def rows(shop: Shop, wanted: Callable[[str], object]) -> Iterator[Row]:
    if not (features := [each for each in _features() if wanted(each.name)]):
        return
    with started(sys.executable, "-m", "benchmarks.timing.glue", shop.folder) as their_server:
        theirs = Glue(shop.folder)
        for feature in features:
            yield from _rows_of(feature, shop, theirs, their_server, warms_the_jvm=feature is features[0])


def _rows_of(
    feature: Feature, shop: Shop, theirs: Glue, their_server: Server, warms_the_jvm: bool
) -> Iterator[Row]:
    path = shop.project(feature.method, **feature.sections)
    with ExitStack() as stack:
        server = stack.enter_context(started(*SERVE, "--config", path, "--http-port", 0))
        reranker = stack.enter_context(Reranker.from_config(path))
        client = stack.enter_context(Client(server.addresses["grpc"], timeout_ms=60_000))
        their_call = their_server.channel.unary_unary(
            f"/Glue/{feature.method}", msgspec.json.encode, msgspec.json.decode
        )
        their_method, their_post = (
            getattr(theirs, feature.method),
            _poster(their_server, f"/{feature.method}"),
        )
        for size in feature.sizes:
            if feature.method == "events":
                inputs, post = partial(_events, shop, size), _poster(server, "/v1/events")
                ours = [reranker.send_events, client.send_events, post]
            else:
                explains, post = feature.method == "explained", _poster(server, "/v1/rerank")
                inputs = partial(_bodies, shop, size, explains)
                ours = [lambda body: reranker.rerank(**body), lambda body: client.rerank(**body), post]
            pairs = dict(
                zip(INTERFACES, zip(ours, (their_method, their_call, their_post), strict=True), strict=False)
            )
            if feature.method == "bi_encoder" and size == feature.sizes[0]:
                _fill_caches(shop, [*pairs["Python"], *pairs["HTTP"]])
            if feature.method == "trees":
                _check_agreement(pairs["HTTP"], next(inputs()))
            if feature.method != "events":
                pairs |= _searching(feature, shop, size, server, reranker, their_method, stack)
            cells = {}
            for name, pair in pairs.items():
                is_first = warms_the_jvm and name == "Pipeline" and size == feature.sizes[0]
                for seconds in (JVM_WARM_UP_SECONDS if is_first else 0, WARM_UP_SECONDS):
                    race(*pair, inputs(), seconds)
                cells[name] = race(*pair, inputs(), SECONDS)
            yield Row(feature.name, feature.peer, f"{size:,}", cells)


def _searching(
    feature: Feature,
    shop: Shop,
    size: int,
    server: Server,
    reranker: Reranker,
    theirs: Callable[[Body], Any],
    stack: ExitStack,
) -> dict[str, Pair]:
    """A search for a page of ten, of a window of `size`. The peer fetches the window and reranks it."""
    settings = {"window": size, "timeout_ms": 60_000}
    config = load_config(shop.project(feature.method, **feature.sections, pipeline=settings))
    deploy(Cluster(config), config, server.addresses["grpc"])
    client, searcher = OpenSearch(shop.url, timeout=60), stack.enter_context(Searcher(config, reranker))

    def ours(search: Callable[[Body], Body], body: Body) -> None:
        asked = {
            "query": render(config.first_stage, {"query": body["query"]}),
            "size": min(size, 10),
            **({"explain": True} if body["explain"] else {}),
            "ext": {"grpc_rerank": {"query": body["query"], "user_id": body["user_id"]}},
        }
        if not (outcome := search(asked)["ext"]["grpc_rerank"])["reranked"]:
            raise RuntimeError(outcome)

    def piped(asked: Body) -> Body:
        return client.search(index="shop", body=asked, params={"search_pipeline": config.pipeline_name})

    def peer(body: Body) -> None:
        theirs(glue.search(client, body["query"], size))

    pairs = {"Pipeline": (partial(ours, piped), peer), "`Searcher`": (partial(ours, searcher.search), peer)}
    return {"Pipeline": pairs["Pipeline"]} if feature.method == "explained" else pairs


def _bodies(shop: Shop, size: int, explains: bool) -> Iterator[Body]:
    for number in itertools.count():
        chosen = shop.rng.choice(len(shop.documents), size, replace=False)
        first_stage, *scored = (10 * shop.rng.random((1 + len(glue.SCORED), size))).round(4).tolist()
        yield {
            "query": shop.query(),
            "documents": [
                shop.documents[at] | {"score": s} for at, s in zip(chosen, first_stage, strict=True)
            ],
            "features": dict(zip(glue.SCORED, scored, strict=True)),
            "user_id": f"u{number}",
            "explain": explains,
        }


def _fill_caches(shop: Shop, calls: list[Callable[[Body], Any]]) -> None:
    for call, first in itertools.product(calls, range(0, len(shop.documents), 1000)):
        call({"query": "a", "documents": shop.documents[first : first + 1000]})


def _events(shop: Shop, size: int) -> Iterator[list[Body]]:
    while True:
        click = {"action_name": "click", "timestamp": datetime.now(UTC).isoformat()}
        yield [
            click | {"query_id": f"s{n}", "event_attributes": {"object": {"object_id": f"d{n % 1000}"}}}
            for n in shop.rng.integers(10**9, size=size).tolist()
        ]


def _poster(server: Server, path: str) -> Callable[[Any], Any]:
    connection = http.client.HTTPConnection(server.addresses["http"].removeprefix("http://"))

    def post(body: Any) -> Any:
        connection.request("POST", path, msgspec.json.encode(body))
        if (response := connection.getresponse()).status != 200:
            raise RuntimeError(response.read())
        return msgspec.json.decode(response.read())

    return post


def _check_agreement(pair: Pair, body: Body) -> None:
    ours, theirs = ([each["index"] for each in call(body)["results"][:5]] for call in pair)
    assert ours == theirs, (ours, theirs)
