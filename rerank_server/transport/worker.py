"""One serving process: its listeners, and its part in a reload."""

import gc
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from rerank_server.config import load_config
from rerank_server.core.errors import RerankError
from rerank_server.experiments.chores import Chore, keep_doing
from rerank_server.reranker import Reranker
from rerank_server.transport.grpc_server import grpc_listening
from rerank_server.transport.plan import Listening, Plan
from rerank_server.transport.service import Service
from rerank_server.transport.siblings import Siblings
from rerank_server.transport.telemetry import Counts

POLL_EVERY_MS, RETRY_SECONDS = 5000, 60

_log = logging.getLogger(__name__)


class Worker:
    def __init__(self, plan: Plan, siblings: Siblings | None = None, slot: int = 0) -> None:
        self._plan, self._siblings, self._slot = plan, siblings or Siblings(1), slot
        self._config, reranker = self._first_load()
        self._service = Service(reranker, plan.settings)
        self._tried: tuple[Path | None, float] = None, 0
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
                stack.enter_context(self._siblings.answering(self._slot, partial(self._ask, self._slot)))
            if service.settings.http_port is not None:
                from rerank_server.transport.http_server import http_listening

                url = stack.enter_context(http_listening(service, self._all_counts))
            if self._plan.mirror and not self._slot:
                stack.callback((stopping := threading.Event()).set)
                following = Chore(self._follow, POLL_EVERY_MS), stopping
                threading.Thread(target=keep_doing, args=following, name="releases", daemon=True).start()
            gc.freeze()  # or a full collection would walk every imported module in the middle of a request
            yield Listening(stack.enter_context(grpc_listening(service, self.reload)), url, service.versions)

    def reload(self) -> dict[str, str]:
        """Have all workers load the files again, or none of them. Return the models' versions."""
        if self._slot:  # one worker leads, so that two reloads cannot interleave
            return self._ask(0, "reload")
        slots, mirror = range(self._siblings.count), self._plan.mirror
        with self._reloading:
            try:
                config = mirror.fetch() if mirror else self._config
                versions = [self._ask(slot, "_prepare", config) for slot in slots]
                if any(each != versions[0] for each in versions):
                    raise RerankError("A model changed while it was being loaded. Reload again.")
                if mirror:
                    mirror.accept(config)
            except RerankError as error:
                self._ask_each("_discard")
                _log.error("Kept the old models: %s", error)
                raise
            self._ask_each("_commit")
            self._config = config
        _log.info("Reloaded", extra={"facts": {"models": versions[0]}})
        return versions[0]

    def versions(self) -> dict[str, str]:
        return self._service.versions

    def _follow(self) -> None:
        """Catch up with a release that `rerank deploy` could not tell this replica of."""
        assert self._plan.mirror
        published, (tried, tried_at) = self._plan.mirror.published(), self._tried
        with self._reloading:  # it may be on its way
            is_new = published not in (None, self._config)
        if is_new and (published != tried or time.monotonic() > tried_at + RETRY_SECONDS):
            self._tried = published, time.monotonic()
            with suppress(RerankError):  # the log has it
                self.reload()

    def _first_load(self) -> tuple[Path, Reranker]:
        mirror = self._plan.mirror
        if mirror and not self._slot:
            config, reranker = mirror.first_usable(self._load)
            mirror.accept(config)
            return config, reranker
        config = (mirror.last_good() if mirror else self._plan.config) or Path("rerank.yaml")
        return config, self._load(config)

    def _load(self, config: Path) -> Reranker:
        model, mirror = self._plan.model, self._plan.mirror
        site = mirror.site if mirror else None
        reranker = Reranker(model) if model else Reranker.from_config(load_config(config, site))
        try:
            reranker.warm_up()
        except BaseException:
            reranker.close()
            raise
        return reranker

    def _prepare(self, config: Path) -> dict[str, str]:
        self._discard()
        try:
            self._prepared = self._load(config)
        except RerankError:
            raise
        except Exception as error:
            _log.exception("Loading failed")
            raise RerankError("The server could not load its files. Its log has the cause.") from error
        return self._prepared.versions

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

    def _ask(self, slot: int, method: str, *arguments: object) -> Any:
        if slot == self._slot:
            return getattr(self, method)(*arguments)
        return self._siblings.ask(slot, method, *arguments)

    def _ask_each(self, method: str) -> dict[int, Any]:
        """Skip a worker that is restarting."""
        replies = {}
        for slot in range(self._siblings.count):
            with suppress(RerankError):
                replies[slot] = self._ask(slot, method)
        return replies
