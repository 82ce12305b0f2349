"""Runs the installed `rerank` command, as a user would."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

RERANK = str(Path(sys.executable).with_name("rerank"))


def rerank(*args, cwd=None):
    """Return the JSON result of a command that must succeed."""
    done = subprocess.run([RERANK, *map(str, args), "--json"], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refusal(*args, cwd=None):
    """Return the one message of a command that must fail."""
    done = subprocess.run([RERANK, *map(str, args)], cwd=cwd, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "") and "Traceback" not in done.stderr, done.stderr
    (message,) = (line for line in done.stderr.splitlines() if line.startswith("Error: "))
    return message


@contextmanager
def running(*args, cwd=None, stop=signal.SIGTERM):
    """Yield the first line of a command that runs until it is told to stop, and must then exit cleanly."""
    with subprocess.Popen([RERANK, *map(str, args), "--json"], cwd=cwd, stdout=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stdout.readline())
        finally:
            process.send_signal(stop)
            try:
                assert process.wait(60) == 0
            finally:
                process.kill()
