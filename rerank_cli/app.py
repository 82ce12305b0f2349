"""The verbs of `rerank`. Each is imported only when it runs, and so are its heavy libraries."""

import gc
import os
import signal
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cyclopts import App

ABOUT = "Learning to rank for OpenSearch."
VERBS = {
    "demo": ("demo:demo", "Run the whole job on a local OpenSearch."),
    "init": ("init:init", "Write a first rerank.yaml from an index."),
    "judgments": ("judgments:judgments_app", "Inspect and convert judgments, or make them from clicks."),
    "features": ("features:features", "Log the judged documents' features to a file."),
    "train": ("train:train", "Train a ranker, and measure it on held-out queries."),
    "tune": ("tune:tune", "Search for the best settings."),
    "evaluate": ("evaluate:evaluate", "Compare models with the first stage."),
    "text": ("text:text_app", "Export, fine-tune and distil text models."),
    "model": ("model:model_app", "Inspect and exchange models."),
    "search": ("search:search", "Try a query, with the rankers side by side."),
    "plugin": ("plugin:plugin_app", "Build the OpenSearch plugin."),
    "serve": ("serve:serve", "Serve models over gRPC and HTTP."),
    "deploy": ("deploy:deploy", "Put the config and its models live, or roll back."),
    "check": ("check:check", "Test each link from the config to a live score."),
    "experiment": ("experiment:experiment_app", "Read a live experiment, or rehearse one."),
}


def create_app() -> "App":
    from cyclopts import App

    app = App(name="rerank", help=ABOUT, help_format="plaintext", version=_version)
    for name, (place, _) in VERBS.items():
        app.command(f"rerank_cli.commands.{place}", name=name)
    app.register_install_completion_command()
    return app


def _version() -> str:
    from importlib.metadata import version

    return version("rerank-server")


def _overview() -> str:
    """Loading the parser would take ten times as long as printing this."""
    verbs = "\n".join(f"  {name:12}{summary}" for name, (_, summary) in VERBS.items())
    more = "`rerank COMMAND --help` lists a command's options. See also --version and --install-completion."
    return f"Usage: rerank COMMAND\n\n{ABOUT}\n\n{verbs}\n\n{more}"


def main() -> None:
    if sys.argv[1:] in ([], ["--help"], ["-h"]):
        return print(_overview())
    gc.set_threshold(50_000)  # imports make many objects and little garbage
    from rerank_cli.output import note
    from rerank_server.core.errors import RerankError

    # SIGTERM unwinds like Ctrl-C, so that both stop child processes and leave no half-written file.
    for number in (signal.SIGTERM, signal.SIGINT):  # a script's `&` would have SIGINT ignored
        signal.signal(number, signal.default_int_handler)
    try:
        create_app()()
    except RerankError as error:
        note(f"Error: {error}")
        sys.exit(1)
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()  # or exiting would search every library's objects for garbage
