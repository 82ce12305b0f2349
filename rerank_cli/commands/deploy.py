"""`rerank deploy`."""

from rerank_cli.commands.judgments import DEFAULT_CONFIG, ConfigPath
from rerank_cli.output import JsonFlag, note, print_json, say


def deploy(*, config: ConfigPath = DEFAULT_CONFIG, dry_run: bool = False, json: JsonFlag = False) -> None:
    """Create or replace the search pipeline, and try one search through it.

    Args:
        dry_run: Print the cluster setting and the pipeline, and change nothing.
    """
    from rerank_server.config import load_config
    from rerank_trainer.cluster import pipeline
    from rerank_trainer.cluster.connection import Cluster

    settings = load_config(config)
    name, address = settings.pipeline_name, pipeline.server_address(settings)
    if dry_run:
        print_json(pipeline.deployment(settings, address))
        return
    cluster = Cluster(settings)
    pipeline.deploy(cluster, settings, address)
    outcome = pipeline.try_search(cluster, settings)
    if not outcome["reranked"]:
        note(
            f"A trial search was not reranked ({outcome.get('reason')}). "
            f"Check that `rerank serve` runs at {address}."
        )
    if json:
        print_json({"pipeline": name, "index": cluster.index, "grpc": address, "trial": outcome})
    else:
        say(f"Deployed {name}, which calls {address}. Search with:")
        say(f"  POST /{cluster.index}/_search?search_pipeline={name}")
        say('  {"query": ..., "ext": {"grpc_rerank": {"query": "what the user typed"}}}')
