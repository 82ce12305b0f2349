"""`rerank deploy`."""

from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from rerank_cli.commands.judgments import DEFAULT_CONFIG, ConfigPath
from rerank_cli.commands.server_access import DEFAULT_ACCESS, ServerAccess, server_settings
from rerank_cli.output import JsonFlag, note, print_json, say
from rerank_server.core.errors import RerankError

if TYPE_CHECKING:
    from rerank_server.config import Config

RELOAD_TIMEOUT_MS = 600_000
# What to print, with and without --json.
Outcome = tuple[dict[str, Any], str]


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
    from rerank_trainer.cluster.releases import Releases

    if dry_run and (rollback or publish_only):
        raise RerankError(
            f"{'--rollback' if rollback else '--publish-only'} changes files, so it has no --dry-run."
        )
    releases = Releases(config)
    if rollback and (saved := releases.restore_previous()):
        note(f"Changes that were never deployed are kept in {saved}.")
    settings = load_config(config)
    if dry_run:
        return print_json(_planned(settings))
    if rollback:
        experiment = (
            f'the experiment "{settings.experiment.name}"' if settings.experiment else "no experiment"
        )
        note(f"Put back {config} and its models, with {experiment}. Another rollback would undo this.")
    if publish_only:
        result, text = _publish(settings)
    elif settings.pipeline.http_url:
        result, text = _deploy_stock(settings)
    else:
        result, text = _deploy_plugin(settings, access)
    try:
        releases.record(settings)
    except RerankError as error:
        note(f"There will be no going back to this deployment. {error}")
    print_json(result) if json else say(text)


def _planned(settings: "Config") -> dict[str, Any]:
    from rerank_trainer.cluster.pipeline import deployment, server_address
    from rerank_trainer.cluster.stock_pipeline import connector, stock_pipeline

    if settings.pipeline.http_url:
        return {"connector": connector(settings, None), "pipeline": stock_pipeline(settings, "MODEL_ID")}
    return deployment(settings, server_address(settings))


def _publish(settings: "Config") -> Outcome:
    from rerank_trainer.cluster.publishing import Publication

    (publication := Publication(settings)).announce()
    return {"release": publication.release.id}, f"Published {publication.title}."


def _deploy_stock(settings: "Config") -> Outcome:
    from rerank_trainer.cluster.connection import Cluster
    from rerank_trainer.cluster.stock_pipeline import deploy_stock

    if settings.releases:
        _publish(settings)
    model_id = deploy_stock(Cluster(settings), settings, server_settings(settings.path, {}).plain_token)
    note("If the config or a model changed, send the server SIGHUP.")
    ext = '{"ml_inference": {"params": {"query": "what the user typed"}}}'
    return _deployed(settings, str(settings.pipeline.http_url), ext, model_id=model_id)


def _deploy_plugin(settings: "Config", access: ServerAccess) -> Outcome:
    from rerank_trainer.cluster.connection import Cluster
    from rerank_trainer.cluster.pipeline import server_address, try_search
    from rerank_trainer.cluster.publishing import Publication
    from rerank_trainer.cluster.rollout import roll_out

    def reload(server: str) -> dict[str, str]:
        if publication:  # only now, when the pipeline sends the new features too
            publication.announce()
        with access.client(settings.path, server, RELOAD_TIMEOUT_MS) as client:
            return client.reload()

    publication = Publication(settings) if settings.releases else None
    cluster, address = Cluster(settings), server_address(settings)
    try:
        behind = roll_out(cluster, settings, reload)
    except RerankError:
        if publication:
            publication.take_back()
        raise
    for why in behind.values():
        note(f"Not reloaded: {why}")
    if behind:
        note("The pipeline keeps any old features too. Deploy again once every server has these files.")
    try:
        trial = try_search(cluster, settings)
    except RerankError as error:  # it is live all the same, and must be kept for a rollback
        trial = {"reranked": False, "reason": str(error)}
    if not trial["reranked"]:
        note(
            f"A trial search was not reranked ({trial.get('reason')}). "
            f"Check that `rerank serve` runs at {address}."
        )
    ext = '{"grpc_rerank": {"query": "what the user typed"}}'
    return _deployed(settings, address, ext, grpc=address, not_reloaded=list(behind), trial=trial)


def _deployed(settings: "Config", called: str, ext: str, **facts: Any) -> Outcome:
    name, index = settings.pipeline_name, settings.require("opensearch").index
    return {"pipeline": name, "index": index, **facts}, (
        f"Deployed {name}, which calls {called}. Search with:\n"
        f"  POST /{index}/_search?search_pipeline={name}\n"
        f'  {{"query": ..., "ext": {ext}}}'
    )
