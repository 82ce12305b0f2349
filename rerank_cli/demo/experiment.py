"""The demo's three-arm experiment: fixed, context-aware and bandit-learned weights."""

from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML

from rerank_cli.output import progress_bar
from rerank_server.config import Config, load_config
from rerank_server.core.clock import now_ms
from rerank_trainer.cluster.searches import JudgedQuery
from rerank_trainer.experiments.analysis import analyse
from rerank_trainer.experiments.candidates import fetch_searches
from rerank_trainer.experiments.rehearsal import audience_for, rehearse

N_SEARCHES, N_USERS, N_QUERIES, N_DAYS = 15_000, 20_000, 60, 14


def _design() -> dict[str, Any]:
    rules = [
        {"when": {"device": "mobile"}, "weights": {"relevance": 0.25, "freshness": 0.75}},
        {"when": {"device": "tablet"}, "weights": {"relevance": 0.5, "diversity": 0.5}},
    ]
    arms = {
        "baseline": {"share": 0.34, "weights": {"relevance": 0.7, "diversity": 0.2, "freshness": 0.1}},
        "contextual": {"share": 0.33, "weights": {"relevance": 1.0}, "contextual": {"rules": rules}},
        "learned": {"share": 0.33, "bandit": {"context": ["device"]}},
    }
    return {"name": "weights", "anonymous": "leave_out", "arms": arms}


def add_experiment(path: Path, objectives: dict[str, Any]) -> Config:
    written = YAML().load(path)
    YAML().dump(
        {**written, "objectives": objectives, "events": {"store": "events.db"}, "experiment": _design()}, path
    )
    return load_config(path)


def run_on_simulated_users(config: Config, queries: list[JudgedQuery]) -> dict[str, Any]:
    """Fill the config's own log as if for the last N_DAYS, so that the server starts out taught."""
    searches = list(fetch_searches(config, queries[:: -(-len(queries) // N_QUERIES)]))
    audience = audience_for(config, searches, N_USERS, np.random.default_rng(0))
    with progress_bar("Searching as simulated users", N_SEARCHES) as advance:
        rehearse(
            config,
            config.load_scorers(),
            audience,
            n_searches=N_SEARCHES,
            days=N_DAYS,
            end_ms=now_ms(),
            progress=advance,
        )
    return analyse(config) | {"simulated": True}
