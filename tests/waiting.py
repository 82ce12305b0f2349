"""Waiting, ports and processes, for tests that run on a slow and busy machine."""

import itertools
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

# Below the range from which the system hands out ports, so that nothing takes one before its server does.
_PORTS = itertools.count(20_000 + os.getpid() % 100 * 100)


def eventually(condition):
    """The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + 90
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.03)
    return found


def free_port():
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def is_running(pid):
    try:
        os.kill(int(pid), 0)
        return not Path("/proc/self").exists() or ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False
