"""The verbs of `rerank`. Each imports its heavy libraries only when it runs, so that `--help` is quick."""

import signal
import sys

from cyclopts import App

from rerank_cli.output import note
from rerank_server.core.errors import RerankError

app = App(name="rerank", help="Learning to rank for OpenSearch.")


def main() -> None:
    # SIGTERM unwinds like Ctrl-C, so that both stop child processes and leave no half-written file.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app()
    except RerankError as error:
        note(f"Error: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
