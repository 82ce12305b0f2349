"""`rerank deploy`."""

from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from rerank_cli.commands.judgments import DEFAULT_CONFIG, ConfigPath
from rerank_cli.commands.serve import DEFAULT_ACCESS, ServerAccess, server_settings
from rerank_cli.output import JsonFlag, note, print_json, say
from rerank_server.core.errors import RerankError

if TYPE_CHECKING:
    from rerank_server.config import Config
    from rerank_trainer.cluster.releases import Releases

RELOAD_TIMEOUT_MS = 600_000


def deploy(
    *,
    config: ConfigPath = DEFAULT_CONFIG,
    dry_run: bool = False,
    rollback: Annotated[bool, Parameter(negative="")] = False,
    publish_only: Annotated[bool, Parameter(negative="")] = False,
    access: ServerAccess = DEFAULT_ACCESS,
    json: JsonFlag = False,
) -> None:
    """Put the config and its models live: write the pipeline, reload the servers, and try one search.

    Args:
        dry_run: Print the cluster setting and the pipeline, and change nothing.
        rollback: First put back the config and the models of the deployment before the last.
        publish_only: Put the files in `releases` for replicas to fetch, and leave the cluster alone.
    """
    from rerank_server.config import load_config
    from rerank_trainer.cluster import pipeline
    from rerank_trainer.cluster.connection import Cluster
    from rerank_trainer.cluster.publishing import Publication
    from rerank_trainer.cluster.releases import Releases
    from rerank_trainer.cluster.rollout import roll_out

    if dry_run and (rollback or publish_only):
        raise RerankError(
            f"{'--rollback' if rollback else '--publish-only'} changes files, so it has no --dry-run."
        )
    releases = Releases(config)
    if rollback and (saved := releases.restore_previous()):
        note(f"Changes that were never deployed are kept in {saved}.")
    settings = load_config(config)
    publication = Publication(settings) if publish_only or (settings.releases and not dry_run) else None
    if publication and (publish_only or settings.pipeline.http_url):
        publication.announce()
    if publication and publish_only:
        _record(releases, settings)
        return (
            print_json({"release": publication.release.id})
            if json
            else say(f"Published {publication.title}.")
        )
    if settings.pipeline.http_url:
        return _deploy_stock(settings, releases, dry_run, json)
    name, address = settings.pipeline_name, pipeline.server_address(settings)
    if dry_run:
        print_json(pipeline.deployment(settings, address))
        return

    def reload(server: str) -> dict[str, str]:
        if publication:  # only now, when the pipeline sends the new features too
            publication.announce()
        with access.client(config, server, RELOAD_TIMEOUT_MS) as client:
            return client.reload()

    cluster = Cluster(settings)
    try:
        behind = roll_out(cluster, settings, reload)
    except RerankError:
        if publication:
            publication.take_back()
        raise
    _record(releases, settings)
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


def _record(releases: "Releases", settings: "Config") -> None:
    try:
        releases.record(settings)
    except RerankError as error:
        note(f"There will be no going back to this deployment. {error}")


def _deploy_stock(settings: "Config", releases: "Releases", dry_run: bool, json: bool) -> None:
    from rerank_trainer.cluster.connection import Cluster
    from rerank_trainer.cluster.stock_pipeline import connector, deploy_stock, stock_pipeline

    if dry_run:
        return print_json(
            {"connector": connector(settings, None), "pipeline": stock_pipeline(settings, "MODEL_ID")}
        )
    cluster, name = Cluster(settings), settings.pipeline_name
    model_id = deploy_stock(cluster, settings, server_settings(settings.path, {}).plain_token)
    _record(releases, settings)
    note("If the config or a model changed, send the server SIGHUP.")
    if json:
        print_json({"pipeline": name, "index": cluster.index, "model_id": model_id})
    else:
        say(f"Deployed {name}, which calls {settings.pipeline.http_url}. Search with:")
        say(f"  POST /{cluster.index}/_search?search_pipeline={name}")
        say('  {"query": ..., "ext": {"ml_inference": {"params": {"query": "what the user typed"}}}}')
