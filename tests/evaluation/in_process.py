"""Runs `rerank` in this process."""

import io
import json
from contextlib import redirect_stdout

from rerank_cli.app import create_app


def run(*words):
    """Return the exit code and what was printed."""
    with redirect_stdout(io.StringIO()) as printed:
        try:
            create_app()(list(map(str, words)))
            code = 0
        except SystemExit as stop:
            code = stop.code
    return code, printed.getvalue()


def run_json(*words):
    code, printed = run(*words, "--json")
    assert code == 0
    return json.loads(printed)
