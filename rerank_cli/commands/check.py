"""`rerank check`."""

import sys
from typing import Annotated

from cyclopts import Parameter

from rerank_cli.commands.judgments import DEFAULT_CONFIG, ConfigPath
from rerank_cli.commands.search import ContextFlag, read_context
from rerank_cli.output import JsonFlag, print_json, say


def check(
    *,
    config: ConfigPath = DEFAULT_CONFIG,
    query: Annotated[list[str] | None, Parameter(negative="")] = None,
    context: ContextFlag = None,
    json: JsonFlag = False,
) -> None:
    """Check the config, the models, the cluster, the plugin, the pipeline, the server and live scores.

    It changes nothing, and exits with 1 if a check fails.

    Args:
        query: A query whose live and offline scores to compare. By default, some documents' first words.
    """
    from rerank_trainer.setup.checkup import Checkup

    findings = []
    for finding in Checkup(config, query or (), read_context(context)).run():
        findings.append(finding)
        if not json:
            say(f"{finding.status:8}{finding.check:10}{finding.detail}")
    passed = all(finding.status == "ok" for finding in findings)
    if json:
        print_json({"passed": passed, "checks": [finding._asdict() for finding in findings]})
    if not passed:
        sys.exit(1)
