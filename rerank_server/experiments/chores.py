"""Work that a worker repeats in the background."""

import logging
import random
import threading
from collections.abc import Callable
from typing import NamedTuple

from rerank_server.core.errors import RerankError

LEAST_PAUSE_SECONDS = 0.02

_log = logging.getLogger(__name__)


class Chore(NamedTuple):
    """`step` returns whether it should run again at once."""

    step: Callable[[], bool | None]
    every_ms: int


def keep_doing(chore: Chore, stopping: threading.Event) -> None:
    """A failure is logged when it first appears, and never ends the chore."""
    last_failure = ""
    while not stopping.is_set():
        try:
            has_more, last_failure = chore.step(), ""
        except Exception as error:
            if str(error) != last_failure:
                _log.error("%s", error, exc_info=not isinstance(error, RerankError))
            has_more, last_failure = False, str(error)
        if not has_more:  # the jitter keeps workers that started together from doing the same work
            stopping.wait(max(chore.every_ms / 1000 * random.uniform(0.9, 1.1), LEAST_PAUSE_SECONDS))
