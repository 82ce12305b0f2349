"""`rerank search`."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, validators

from rerank_cli.commands.judgments import DEFAULT_CONFIG, DEFAULT_OPTIONS, ConfigPath, JudgmentOptions
from rerank_cli.commands.serve import wait_for_signal
from rerank_cli.commands.server_access import DEFAULT_ACCESS, ServerAccess, server_settings
from rerank_cli.output import JsonFlag, note, print_json, print_table, say
from rerank_server.core.errors import RerankError

ContextFlag = Annotated[str | None, Parameter(help='Facts about the request, as in "device=mobile,hour=9".')]


def search(
    query: str = "",
    /,
    *,
    config: ConfigPath = DEFAULT_CONFIG,
    context: ContextFlag = None,
    weights: str | None = None,
    size: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 10,
    judgments: Annotated[list[Path] | None, Parameter(negative="")] = None,
    web: Annotated[bool, Parameter(negative="")] = False,
    host: str = "127.0.0.1",
    port: int = 8000,
    reading: JudgmentOptions = DEFAULT_OPTIONS,
    access: ServerAccess = DEFAULT_ACCESS,
    json: JsonFlag = False,
) -> None:
    """Show a query's hits as the first stage and each model or arm order them, with reasons.

    It needs no plugin, and counts in no experiment.

    Args:
        query: What a user would type.
        weights: Adds a column with these weights, as in "relevance=0.7,freshness=0.3".
        size: How many hits to show.
        judgments: Judgment files, whose grades are shown.
        web: Serve a page for trying queries, until SIGINT or SIGTERM.
        host: Where the page listens. Any address but loopback needs the server's token or mutual TLS.
        port: The page's port. 0 takes a free one.
    """
    from rerank_server.config import load_config
    from rerank_server.core.weights import read_weights
    from rerank_trainer.cluster.pipeline import server_address
    from rerank_trainer.datasets.splits import fold_query
    from rerank_trainer.explore.comparing import comparing

    if not (query or web):
        raise RerankError('Give a query, as in `rerank search "desk lamp"`, or open the page with --web.')
    settings, server, grades = load_config(config), None, dict[str, dict[str, float]]()
    if judgments:
        for text, doc_id, grade in (
            reading.read(judgments, config).table.select("query", "doc_id", "grade").drop_nulls().rows()
        ):
            grades.setdefault(fold_query(text), {})[doc_id] = grade
    with ExitStack() as stack:
        if settings.experiment:
            with suppress(RerankError):  # a server on a free port has no address to call
                server = stack.enter_context(access.client(config, server_address(settings).split(",")[0]))
        comparer = stack.enter_context(comparing(settings, server, grades))
        if not web:
            found = comparer.compare(
                query, read_context(context), read_weights(weights) if weights else None, size
            )
            return print_json(found) if json else _print(found)
        from rerank_server.transport.access import check_exposure
        from rerank_server.transport.http_server import listening
        from rerank_trainer.explore.web import page_app

        check_exposure(rules := server_settings(config, {"host": host, "http_port": port, "workers": 1}))
        with suppress(KeyboardInterrupt), listening(page_app(comparer, rules, query), rules, "--port") as url:
            print_json({"url": url}) if json else say(f"Open {url}")
            wait_for_signal()


def read_context(written: str | None) -> dict[str, str]:
    from rerank_trainer.tradeoffs.settings import parse_pairs

    if written and not all("=" in pair for pair in written.split(",")):
        raise RerankError(f'--context is "{written}"; expected pairs, as in "device=mobile,hour=9".')
    return parse_pairs(written) if written else {}


def _print(found: dict[str, Any]) -> None:
    def cell(hit: dict[str, Any]) -> str:
        move = f" {'▲' if hit['move'] > 0 else '▼'}{abs(hit['move'])}" if hit["move"] else ""
        grade = "" if hit["grade"] is None else f" [grade {hit['grade']:g}]"
        reasons = "".join(f"\n  {each['name']} {each['effect']:+.2f}" for each in hit["reasons"][:2])
        return f"{hit['title']}{move}{grade}{reasons}"

    for text in found["notes"]:
        note(text)
    if not found["n_candidates"]:
        return say("Nothing matches this query.")
    rows = zip(*(map(cell, column["hits"]) for column in found["columns"]), strict=True)
    header = ["#", *(column["name"] for column in found["columns"])]
    print_table(header, ([rank, *row] for rank, row in enumerate(rows, 1)), numeric_from=None)
