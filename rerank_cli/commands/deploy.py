"""`rerank deploy`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from rerank_cli.commands.judgments import DEFAULT_CONFIG, ConfigPath
from rerank_cli.commands.serve import server_settings
from rerank_cli.output import JsonFlag, note, print_json, say
from rerank_server.core.errors import RerankError

RELOAD_TIMEOUT_MS = 600_000


def deploy(
    *,
    config: ConfigPath = DEFAULT_CONFIG,
    dry_run: bool = False,
    rollback: Annotated[bool, Parameter(negative="")] = False,
    ca_cert: Path | None = None,
    client_cert: tuple[Path, Path] | None = None,
    json: JsonFlag = False,
) -> None:
    """Put the config and its models live: write the pipeline, reload the servers, and try one search.

    Args:
        dry_run: Print the cluster setting and the pipeline, and change nothing.
        rollback: First put back the config and the models of the deployment before the last.
        ca_cert: Authorities to trust in calling a server that has TLS; by default the system's.
        client_cert: A certificate and its key, for a server that has mutual TLS.
    """
    from rerank_server.client import Client
    from rerank_server.config import load_config
    from rerank_trainer.cluster import pipeline
    from rerank_trainer.cluster.connection import Cluster
    from rerank_trainer.cluster.releases import Releases
    from rerank_trainer.cluster.rollout import roll_out

    if rollback and dry_run:
        raise RerankError("--rollback changes files, so it has no --dry-run.")
    releases = Releases(config)
    if rollback and (saved := releases.restore_previous()):
        note(f"Changes that were never deployed are kept in {saved}.")
    settings = load_config(config)
    name, address = settings.pipeline_name, pipeline.server_address(settings)
    if dry_run:
        print_json(pipeline.deployment(settings, address))
        return

    def reload(server: str) -> dict[str, str]:
        access = server_settings(config, {})
        token, tls = access.token and access.token.get_secret_value(), ca_cert or bool(access.tls)
        with Client(
            server, timeout_ms=RELOAD_TIMEOUT_MS, token=token, tls=tls, client_cert=client_cert
        ) as client:
            return client.reload()

    cluster = Cluster(settings)
    behind = roll_out(cluster, settings, reload)
    try:
        releases.record(settings)
    except RerankError as error:
        note(f"There will be no going back to this deployment. {error}")
    for why in behind.values():
        note(f"Not reloaded: {why}")
    if behind:
        note("The pipeline keeps any old features too. Deploy again once every server has these files.")
    outcome = pipeline.try_search(cluster, settings)
    if not outcome["reranked"]:
        note(
            f"A trial search was not reranked ({outcome.get('reason')}). "
            f"Check that `rerank serve` runs at {address}."
        )
    if json:
        servers = {"grpc": address, "not_reloaded": list(behind)}
        print_json({"pipeline": name, "index": cluster.index, **servers, "trial": outcome})
    else:
        say(f"Deployed {name}, which calls {address}. Search with:")
        say(f"  POST /{cluster.index}/_search?search_pipeline={name}")
        say('  {"query": ..., "ext": {"grpc_rerank": {"query": "what the user typed"}}}')
