"""Calls between the worker processes of one server, over private sockets."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

from rerank_server.core.errors import RerankError


@dataclass(frozen=True)
class Siblings:
    """The sockets have abstract names, so they need no writable folder. The key keeps other processes out."""

    count: int
    name: str = field(default_factory=lambda: f"\0rerank-{os.urandom(8).hex()}")
    key: bytes = field(default_factory=lambda: os.urandom(32), repr=False)

    def ask(self, slot: int, method: str, *arguments: object) -> Any:
        """Return what a worker's method returns, or raise what it raises."""
        try:
            with Client(f"{self.name}-{slot}", authkey=self.key) as connection:
                connection.send((method, *arguments))
                reply = connection.recv()
        except (OSError, EOFError) as error:
            raise RerankError(f"Worker {slot} is restarting. Try again in a moment.") from error
        if isinstance(reply, RerankError):
            raise reply
        return reply

    @contextmanager
    def answering(self, slot: int, call: Callable[..., Any]) -> Iterator[None]:
        def answer(connection: Connection) -> None:
            with connection, suppress(OSError, EOFError):
                try:
                    connection.send(call(*connection.recv()))
                except RerankError as error:
                    connection.send(error)

        def accept() -> None:
            while not closed.is_set():
                with suppress(OSError, EOFError, AuthenticationError):
                    threading.Thread(target=answer, args=(listener.accept(),), daemon=True).start()

        closed = threading.Event()
        with Listener(f"{self.name}-{slot}", backlog=64, authkey=self.key) as listener:
            threading.Thread(target=accept, daemon=True).start()
            try:
                yield
            finally:
                closed.set()
