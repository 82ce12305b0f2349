"""Runs a worker in this process, and calls it over HTTP."""

from contextlib import contextmanager
from types import SimpleNamespace

import httpx
from prometheus_client.parser import text_string_to_metric_families

from rerank_server.core.model_store import save_model
from rerank_server.core.server_settings import ServerConfig
from rerank_server.transport.plan import Plan
from rerank_server.transport.worker import Worker


@contextmanager
def worker_for(model, folder, **settings):
    save_model(model, folder / "ltr")
    worker = Worker(Plan(None, str(folder / "ltr"), ServerConfig(grpc_port=0, http_port=0, **settings)))
    with (
        worker.running() as listening,
        httpx.Client(base_url=listening.http, trust_env=False, timeout=60) as http,
    ):
        yield SimpleNamespace(grpc=listening.grpc, url=listening.http, http=http, reload=worker.reload)


def samples(http, name, **labels):
    """Return a metric's samples that have these labels, as Prometheus' own parser reads them."""
    families = text_string_to_metric_families(http.get("/metrics").text)
    return [
        sample
        for family in families
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]
