"""The failure after which a run is worth resuming."""

from rerank_server.core.errors import RerankError


class WorkerError(RerankError):
    """Workers have failed, or there is no room for them."""
