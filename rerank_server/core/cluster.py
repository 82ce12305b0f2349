"""An OpenSearch client on which no failure passes silently."""

import logging
import ssl
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import msgspec
import opensearchpy
from opensearchpy import exceptions

from rerank_server.core.cluster_settings import OpenSearchConfig
from rerank_server.core.errors import RerankError

RETRY_PAUSES_SECONDS = (0.25, 0.5, 1, 2, 4, 8)
TOO_MANY_REQUESTS, _UNAVAILABLE = 429, (502, 503, 504)
_READS = ("/_search", "/_msearch", "/_mget", "/_count")

# Failures reach the user as one message; without a handler, the library would print each with its traceback.
logging.getLogger("opensearch").addHandler(logging.NullHandler())


class _Serializer(opensearchpy.JSONSerializer):
    def loads(self, s: str) -> Any:
        try:
            return msgspec.json.decode(s)
        except msgspec.DecodeError:  # it is twice as fast, but refuses half of a surrogate pair
            return super().loads(s)


class Connection:
    """The cluster and index that a config names. Safe to share between threads."""

    def __init__(
        self, settings: OpenSearchConfig, config_path: Path, *, timeout_s: float = 120, retries: bool = True
    ) -> None:
        address = urlsplit(settings.url)
        self._pauses = RETRY_PAUSES_SECONDS if retries else ()
        self.index, self.config_path = settings.index, config_path
        self.url = f"{address.scheme}://{address.netloc.rpartition('@')[2]}"  # without any password
        files = {
            "ca_certs": settings.ca_cert,
            "client_cert": settings.client_cert,
            "client_key": settings.client_key,
        }
        paths = {name: config_path.parent / path.expanduser() for name, path in files.items() if path}
        options: dict[str, Any] = {name: str(path) for name, path in paths.items()}
        for path in paths.values():
            if not path.is_file():
                raise RerankError(f"{config_path}, opensearch: there is no file {path}.")
        options.setdefault("ca_certs", ssl.get_default_verify_paths().cafile)  # or it would take certifi's
        if settings.username:  # the library would send Latin-1, where OpenSearch reads UTF-8
            credentials = f"{settings.username}:{settings.password.get_secret_value()}"
            options["http_auth"] = credentials.encode().decode("latin-1")
        if settings.aws:
            options["http_auth"] = _aws_signer(settings.aws.region, settings.aws.service)
        try:
            if not address.port and address.scheme == "http":
                self.url += ":9200"  # where the library dials, which a message must show
            # Its own retries have no pause, and repeat writes too. One is left, for a connection gone stale.
            options |= {"retry_on_status": (), "max_retries": 1, "serializer": _Serializer()}
            self.client = opensearchpy.OpenSearch(settings.url, timeout=timeout_s, pool_maxsize=8, **options)
        except ValueError as error:
            raise RerankError(
                f"{config_path}, opensearch.url: expected an address such as http://localhost:9200."
            ) from error

    @property
    def index_path(self) -> str:
        return "/" + quote(self.index, safe=",*")

    def call(self, method: str, path: str, body: Any = None, **params: str | int) -> Any:
        """Send one request, pausing and repeating while the cluster is too busy."""
        headers = {"content-type": "application/x-ndjson"} if isinstance(body, str) else None
        passing = (TOO_MANY_REQUESTS, *(_UNAVAILABLE if method == "GET" or path.endswith(_READS) else ()))
        for pause in (*self._pauses, None):
            try:
                return self.client.transport.perform_request(
                    method, path, params=dict(params), body=body, headers=headers
                )
            except exceptions.TransportError as error:
                if error.status_code not in passing or pause is None:
                    raise RerankError(self._describe(error)) from error
                time.sleep(pause)
            except exceptions.OpenSearchException as error:
                raise RerankError(
                    f"{self.url} does not answer as OpenSearch does. Check opensearch.url."
                ) from error

    def check_whole(self, reply: dict[str, Any]) -> None:
        """The engine answers a search that partly failed as it does any other."""
        shards = reply.get("_shards", {})
        if "error" in reply:
            raise RerankError(
                f'A search of "{self.index}" failed: {reason_of(reply)}. '
                f"Check the queries in {self.config_path}, and the cluster."
            )
        if shards.get("failed") or shards.get("successful", 0) < shards.get("total", 0):
            cause = reason_of(shards["failures"][0]) if shards.get("failures") else "it is not available"
            raise RerankError(
                f'A shard of "{self.index}" failed, so results would be partial: {cause}. '
                "Mend it, and run again."
            )
        if reply.get("timed_out") or reply.get("terminated_early"):
            raise RerankError(
                f'A search of "{self.index}" stopped early, so its results are partial. '
                "Run again when the cluster is less busy."
            )

    def _describe(self, error: exceptions.TransportError) -> str:
        if isinstance(error, exceptions.ConnectionError):
            cause = str(getattr(error.info, "__cause__", None) or error.info)[:200]
            key = "opensearch.url and ca_cert" if isinstance(error, exceptions.SSLError) else "opensearch.url"
            return (
                f"Cannot reach OpenSearch at {self.url}: {cause}. "
                f"Check that it runs, and {key} in {self.config_path}."
            )
        if error.status_code in (401, 403):
            return (
                f"OpenSearch at {self.url} refused access ({error.status_code}): {reason_of(error.info)}. "
                f"Check the credentials under `opensearch` in {self.config_path}."
            )
        if error.error == "index_not_found_exception":
            name = (
                error.info["error"].get("index", self.index) if isinstance(error.info, dict) else self.index
            )
            is_configured = name in self.index and self.config_path.exists()
            place = f"opensearch.index in {self.config_path}" if is_configured else "the name"
            return f'{self.url} has no index "{name}". Check {place}.'
        return (
            f"OpenSearch at {self.url} answered {error.status_code}: {reason_of(error.info or error.error)}."
        )


def reason_of(error: Any) -> str:
    """Return the outermost and the innermost cause of an OpenSearch error."""
    reasons = []
    while isinstance(error, dict):
        reasons += [error[key] for key in ("reason", "message") if isinstance(error.get(key), str)]
        inner = [
            error.get("error"),
            *error.get("failed_shards", ()),
            error.get("caused_by"),
            error.get("reason"),
        ]
        error = next(filter(None, inner), None if reasons else error.get("type"))
    reasons = [" ".join(str(reason).split())[:300].rstrip(".") for reason in (*reasons, error) if reason]
    first, last = (reasons[0], reasons[-1]) if reasons else ("no reason was given", "")
    return first if last in first else f"{first}: {last}"


def _aws_signer(region: str, service: str) -> Any:
    try:
        import botocore.session
    except ImportError as error:
        raise RerankError("Signing for AWS needs botocore. Run: pip install botocore") from error
    if (credentials := botocore.session.get_session().get_credentials()) is None:
        raise RerankError("No AWS credentials were found. Set AWS_PROFILE, or the AWS_* key variables.")
    return opensearchpy.Urllib3AWSV4SignerAuth(credentials, region, service)
