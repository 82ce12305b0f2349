"""The verbs of `rerank`. Each imports its heavy libraries only when it runs, so that `--help` is quick."""

import os
import signal
import sys
from collections.abc import Callable

from cyclopts import App

from rerank_cli.commands.check import check
from rerank_cli.commands.demo import demo
from rerank_cli.commands.deploy import deploy
from rerank_cli.commands.evaluate import evaluate
from rerank_cli.commands.experiment import experiment_app
from rerank_cli.commands.features import features
from rerank_cli.commands.init import init
from rerank_cli.commands.judgments import judgments_app
from rerank_cli.commands.model import model_app
from rerank_cli.commands.plugin import plugin_app
from rerank_cli.commands.search import search
from rerank_cli.commands.serve import serve
from rerank_cli.commands.text import text_app
from rerank_cli.commands.train import train
from rerank_cli.commands.tune import tune
from rerank_cli.output import note
from rerank_server.core.errors import RerankError

app = App(name="rerank", help="Learning to rank for OpenSearch.", help_format="plaintext")
VERBS: tuple[Callable[..., None], ...] = (
    demo,
    init,
    features,
    train,
    tune,
    evaluate,
    search,
    serve,
    deploy,
    check,
)
for position, verb in enumerate(VERBS):
    app.command(verb, sort_key=position)
for group in (experiment_app, judgments_app, model_app, plugin_app, text_app):
    app.command(group)
app.register_install_completion_command()


def main() -> None:
    # SIGTERM unwinds like Ctrl-C, so that both stop child processes and leave no half-written file.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app()
    except RerankError as error:
        note(f"Error: {error}")
        sys.exit(1)
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
