"""`rerank init`."""

import datetime
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from rerank_cli.commands.judgments import DEFAULT_CONFIG
from rerank_cli.output import JsonFlag, print_json, say
from rerank_server.core.errors import RerankError, suggest

PASSWORD_VARIABLE = "OPENSEARCH_PASSWORD"


def init(
    *,
    url: str = "http://localhost:9200",
    index: str | None = None,
    config: Path = DEFAULT_CONFIG,
    username: str | None = None,
    ca_cert: Path | None = None,
    aws_region: str | None = None,
    feature_set: Path | None = None,
    query_parameter: str | None = None,
    force: Annotated[bool, Parameter(negative="")] = False,
    json: JsonFlag = False,
) -> None:
    """Write a first rerank.yaml, from an index's mapping and a sample of its documents.

    Args:
        url: The cluster.
        index: An index, alias or pattern. It may be left out if the cluster has only one index.
        config: The file to write. Its JSON Schema goes beside it, for editors.
        username: For basic authentication. The password is read from OPENSEARCH_PASSWORD.
        ca_cert: Certificates to trust, in place of the system's.
        aws_region: Sign requests with AWS SigV4.
        feature_set: A feature set of the LTR plugin, as JSON, whose features to take.
        query_parameter: Which of that set's parameters holds the query, if it is not plain.
        force: Replace the file if it exists.
    """
    from pydantic import TypeAdapter

    from rerank_server.config import load_config
    from rerank_server.core.cluster import Connection
    from rerank_server.core.cluster_settings import OpenSearchConfig
    from rerank_server.core.files import replacing
    from rerank_server.core.validation import validated
    from rerank_trainer.setup.ltr_features import read_feature_set
    from rerank_trainer.setup.profile import profile_index
    from rerank_trainer.setup.suggesting import suggest_config
    from rerank_trainer.setup.writing import SCHEMA_FILE, config_schema, config_text

    if config.exists() and not force:
        raise RerankError(
            f"{config} exists already. Add --force to replace it, or name another with --config."
        )
    if "@" in url:
        raise RerankError(
            f"The URL's password would be written to the file. Use --username and {PASSWORD_VARIABLE}."
        )
    if username and PASSWORD_VARIABLE not in os.environ:
        raise RerankError(f"Set {PASSWORD_VARIABLE} to the password of {username}.")
    imported = feature_set and read_feature_set(feature_set, query_parameter)
    given = {"url": url if "://" in url else f"http://{url}", "index": index or "*", "username": username}
    more = {"ca_cert": ca_cert and str(ca_cert.resolve()), "aws": aws_region and {"region": aws_region}}
    written: dict[str, Any] = {key: value for key, value in (given | more).items() if value}

    def connect() -> Connection:
        secret = {"password": os.environ[PASSWORD_VARIABLE]} if username else {}
        return Connection(validated(TypeAdapter(OpenSearchConfig), written | secret, "The options"), config)

    if not index:
        names = sorted(name for name in connect().call("GET", "/*/_settings/index.uuid") if name[0] != ".")
        if len(names) != 1:
            raise RerankError(f"Name the index with --index. {suggest('', names)}")
        written["index"] = names[0]
    suggestion = suggest_config(
        profile_index(connect()), written["index"], datetime.datetime.now(datetime.UTC)
    )
    if imported:
        suggestion = replace(
            suggestion, features={"From the LTR plugin's feature set, in its order.": imported}
        )
    with replacing(config) as draft:
        secret = {"password": f"${{{PASSWORD_VARIABLE}}}"} if username else {}
        draft.write_text(config_text(written | secret, suggestion), "utf-8")
        try:
            features = list(load_config(draft).features)
        except RerankError as error:
            raise RerankError(str(error).replace(str(draft), str(feature_set or config))) from None
    with replacing(config.with_name(SCHEMA_FILE)) as draft:
        draft.write_text(config_schema(), "utf-8")
    if json:
        chosen = {"features": features, "objectives": list(suggestion.objectives)}
        print_json({"config": str(config), "index": written["index"], **chosen})
    else:
        say(f'Wrote {config}, with {len(features)} features for "{written["index"]}". Look it over, and run:')
        say("  rerank train --judgments FILE")
