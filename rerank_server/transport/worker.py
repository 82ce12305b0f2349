"""One serving process: its listeners, and its part in a reload."""

import gc
import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from rerank_server.core.errors import RerankError
from rerank_server.reranker import Reranker
from rerank_server.transport.grpc_server import grpc_listening
from rerank_server.transport.plan import Listening, Plan
from rerank_server.transport.service import Service
from rerank_server.transport.siblings import Siblings
from rerank_server.transport.telemetry import Counts

_log = logging.getLogger(__name__)


class Worker:
    def __init__(self, plan: Plan, siblings: Siblings | None = None, slot: int = 0) -> None:
        self._plan, self._siblings, self._slot = plan, siblings or Siblings(1), slot
        self._service = Service(self._load(), plan.settings)
        self._prepared: Reranker | None = None
        self._reloading = threading.Lock()

    @contextmanager
    def running(self) -> Iterator[Listening]:
        """Leaving drains the requests, and then flushes the event log."""
        service, url = self._service, None
        with ExitStack() as stack:
            stack.callback(self._close)
            stack.enter_context(service.pool)
            if self._siblings.count > 1:
                stack.enter_context(self._siblings.answering(self._slot, lambda name: getattr(self, name)()))
            if service.settings.http_port is not None:
                from rerank_server.transport.http_server import http_listening

                url = stack.enter_context(http_listening(service, self._all_counts))
            gc.freeze()  # or a full collection would walk every imported module in the middle of a request
            yield Listening(stack.enter_context(grpc_listening(service, self.reload)), url, service.versions)

    def reload(self) -> dict[str, str]:
        """Have all workers load the files again, or none of them. Return the models' versions."""
        if self._slot:  # one worker leads, so that two reloads cannot interleave
            return self._ask(0, "reload")
        slots = range(self._siblings.count)
        with self._reloading:
            try:
                versions = [self._ask(slot, "_prepare") for slot in slots]
                if any(each != versions[0] for each in versions):
                    raise RerankError("A model changed while it was being loaded. Reload again.")
            except RerankError as error:
                self._ask_each("_discard")
                _log.error("Kept the old models: %s", error)
                raise
            self._ask_each("_commit")
        _log.info("Reloaded", extra={"facts": {"models": versions[0]}})
        return versions[0]

    def versions(self) -> dict[str, str]:
        return self._service.versions

    def _load(self) -> Reranker:
        plan = self._plan
        reranker = Reranker(plan.model) if plan.model else Reranker.from_config(plan.config or "rerank.yaml")
        try:
            reranker.warm_up()
        except BaseException:
            reranker.close()
            raise
        return reranker

    def _prepare(self) -> dict[str, str]:
        self._discard()
        try:
            self._prepared = self._load()
        except RerankError:
            raise
        except Exception as error:
            _log.exception("Loading failed")
            raise RerankError("The server could not load its files. Its log has the cause.") from error
        return {name: scorer.version for name, scorer in self._prepared.models.items()}

    def _commit(self) -> None:
        if self._prepared:
            self._service.swap(self._prepared)
        self._prepared = None

    def _discard(self) -> None:
        if self._prepared:
            self._prepared.close()
        self._prepared = None

    def _close(self) -> None:
        with self._service.reranker() as reranker:
            reranker.close()

    def _counts(self) -> Counts:
        return self._service.counts()

    def _all_counts(self) -> dict[int, Counts]:
        return self._ask_each("_counts")

    def _ask(self, slot: int, method: str) -> Any:
        return getattr(self, method)() if slot == self._slot else self._siblings.ask(slot, method)

    def _ask_each(self, method: str) -> dict[int, Any]:
        """Skip a worker that is restarting."""
        replies = {}
        for slot in range(self._siblings.count):
            with suppress(RerankError):
                replies[slot] = self._ask(slot, method)
        return replies
