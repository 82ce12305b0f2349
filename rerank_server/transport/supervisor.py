"""Runs several workers on shared ports, and replaces any that dies."""

import logging
import multiprocessing
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from rerank_server.core.errors import RerankError
from rerank_server.transport.access import bind
from rerank_server.transport.logs import log_as_json
from rerank_server.transport.plan import Listening, Plan
from rerank_server.transport.siblings import Siblings

_RETRY_SECONDS, _STOP_SECONDS = 1, 20
_log = logging.getLogger(__name__)


class _Child(NamedTuple):
    """The worker says through `line` that it is ready, and stops when `line` closes."""

    process: BaseProcess
    line: Connection

    def listening(self) -> Listening:
        try:
            reply = self.line.recv()
        except (EOFError, OSError):
            raise RerankError("A worker ended while it was starting. The log above has the cause.") from None
        if isinstance(reply, RerankError):
            raise reply
        return reply


class Supervisor:
    def __init__(self, plan: Plan) -> None:
        if sys.platform != "linux":
            raise RerankError("Only Linux spreads connections over workers. Use one worker.")
        self._plan, self._siblings = plan, Siblings(plan.settings.workers)
        self._children: dict[int, _Child] = {}
        self._stopping, self._lock = threading.Event(), threading.Lock()

    @contextmanager
    def running(self) -> Iterator[Listening]:
        with ExitStack() as stack:
            self._reserve_ports(stack)
            stack.callback(self._stop)
            # The first one alone, so that the others find the kernels compiled and a hub's model exported.
            listening = self._start(0).listening()
            for child in [self._start(slot) for slot in range(1, self._siblings.count)]:
                child.listening()
            threading.Thread(target=self._replace_dead, daemon=True).start()
            yield listening

    def reload(self) -> dict[str, str]:
        return self._siblings.ask(0, "reload")

    def _reserve_ports(self, stack: ExitStack) -> None:
        """A shared port could be joined by accident, so it is first tried as an unshared one."""
        settings, ports = self._plan.settings, {}
        for name, flag in (("grpc_port", "--grpc-port"), ("http_port", "--http-port")):
            if (port := getattr(settings, name)) is not None:
                with bind(settings.host, port, flag) as trial:
                    ports[name] = trial.getsockname()[1]
                stack.enter_context(bind(settings.host, ports[name], flag, shared=True))
        self._plan = replace(self._plan, settings=settings.model_copy(update=ports))

    def _start(self, slot: int) -> _Child:
        context = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
        ours, theirs = context.Pipe()
        process = context.Process(target=_work, args=(self._plan, self._siblings, slot, theirs))
        with theirs:
            process.start()
        self._children[slot] = child = _Child(process, ours)
        return child

    def _replace_dead(self) -> None:
        while not self._stopping.is_set():
            slots = {child.process.sentinel: slot for slot, child in self._children.items()}
            slot = slots[wait(list(slots))[0]]  # type: ignore[index]
            with self._lock:
                if self._stopping.is_set():
                    return
                (dead := self._children[slot]).process.join()
                dead.line.close()
                _log.error("Worker %d ended with status %s; starting another", slot, dead.process.exitcode)
                child = self._start(slot)
            try:
                # It reads the files as they are now. All workers must serve the same ones.
                if child.listening().models != self._siblings.ask((slot + 1) % len(slots), "versions"):
                    self.reload()
            except RerankError as error:
                _log.error("%s", error)
                self._stopping.wait(_RETRY_SECONDS)

    def _stop(self) -> None:
        with self._lock:
            self._stopping.set()
        for child in self._children.values():
            child.process.terminate()
        for child in self._children.values():
            child.process.join(_STOP_SECONDS)
            child.process.kill()


def _work(plan: Plan, siblings: Siblings, slot: int, line: Connection) -> None:
    from rerank_server.transport.worker import Worker

    def begin_to_stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second one must not cut the drain short
        raise KeyboardInterrupt

    # A terminal sends these to the whole group, and the supervisor acts on them.
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, begin_to_stop)
    log_as_json()
    try:
        with (
            suppress(KeyboardInterrupt, BrokenPipeError),
            Worker(plan, siblings, slot).running() as listening,
        ):
            line.send(listening)
            while not line.poll(0.5):  # a signal that lands on another thread does not end an endless wait
                pass
    except RerankError as error:
        line.send(error)
