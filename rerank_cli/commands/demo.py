"""`rerank demo`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from rerank_cli.commands.experiment import print_report
from rerank_cli.commands.results import print_metrics
from rerank_cli.commands.serve import wait_for_signal
from rerank_cli.output import JsonFlag, note, print_json, print_table, say


def demo(
    *,
    data: Path | None = None,
    serve: Annotated[bool, Parameter(negative="")] = False,
    json: JsonFlag = False,
) -> None:
    """Index, log, train, serve, deploy, evaluate and experiment, on a local OpenSearch.

    Args:
        data: A folder laid out like the MSRD film set; by default a generated shop.
        serve: Keep everything running until SIGINT or SIGTERM.
    """
    from rerank_cli.demo.run import running_demo

    with running_demo(data) as result:
        if json:
            print_json(result)
        else:
            _print(result)
        if serve:
            note(
                "Search at "
                f"{result['opensearch']}/{result['index']}/_search?search_pipeline={result['pipeline']}"
            )
            note(f"The config is {result['config']}. Ctrl-C stops everything and removes it.")
            with suppress(KeyboardInterrupt):
                wait_for_signal()


def _print(result: dict[str, Any]) -> None:
    def cell(hit: dict[str, Any]) -> str:
        return f"{'?' if hit['grade'] is None else format(hit['grade'], 'g')}  {hit['title']}"

    for example in result["examples"]:
        say(f'\n"{example["query"]}", with each hit\'s grade')
        rows = zip(map(cell, example["first_stage"]), map(cell, example["reranked"]), strict=True)
        print_table(("First stage", "Reranked"), rows, numeric_from=None)
    say(f"\nData: {result['data']}.")
    say(f"The judged documents of {result['n_queries']:,} held-out queries, ranked by live searches:")
    print_metrics(result["rankers"])
    say(result["convention"])
    if result["experiment"]:
        say("")
        print_report(result["experiment"], brief=True)
