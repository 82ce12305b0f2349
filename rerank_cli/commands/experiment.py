"""`rerank experiment`."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import App, Parameter
from cyclopts.validators import Number

from rerank_cli.commands.clicks import Repeated
from rerank_cli.commands.judgments import (
    DEFAULT_CONFIG,
    DEFAULT_OPTIONS,
    ConfigPath,
    JudgmentOptions,
    note_dropped,
)
from rerank_cli.output import JsonFlag, note, print_json, print_table, progress_bar, say

if TYPE_CHECKING:
    from rerank_trainer.cluster.searches import JudgedQuery

MOST_CONTEXTS_SHOWN, MOST_QUERIES_REHEARSED = 12, 300

SIMULATED_END_MS = 1_750_000_000_000  # fixed, so that a seed repeats its result

experiment_app = App(name="experiment", help="Read a live experiment, or rehearse one.")
PagePath = Annotated[Path | None, Parameter(name="--report", help="Also write an HTML page here.")]


@experiment_app.command
def report(
    *,
    config: ConfigPath = DEFAULT_CONFIG,
    phase: int | None = None,
    weights: Repeated = None,
    html: PagePath = None,
    json: JsonFlag = False,
) -> None:
    """Compare the arms, and give a verdict. It is safe to look as often as you like.

    Args:
        phase: By default the latest. A change to the shares, arms, models or objectives starts one.
        weights: Untried weights to estimate from a bandit's log, as in relevance=0.6,freshness=0.4.
    """
    from rerank_server.config import load_config
    from rerank_server.core.weights import read_weights
    from rerank_trainer.experiments.analysis import analyse

    untried = [read_weights(each) for each in weights or ()]
    _present(analyse(load_config(config), phase=phase, untried=untried), html, json)


@experiment_app.command
def simulate(
    *,
    config: ConfigPath = DEFAULT_CONFIG,
    searches: Annotated[int, Parameter(validator=Number(gte=1, lte=10**7))] = 40_000,
    users: Annotated[int, Parameter(validator=Number(gte=1, lte=10**7))] = 25_000,
    days: Annotated[float, Parameter(validator=Number(gt=0, lte=3650))] = 14,
    judgments: Path | None = None,
    seed: Annotated[int, Parameter(validator=Number(gte=0))] = 0,
    html: PagePath = None,
    options: JudgmentOptions = DEFAULT_OPTIONS,
    json: JsonFlag = False,
) -> None:
    """Rehearse the config's experiment with simulated users, and report on it. The real log is not touched.

    Args:
        searches: How many searches to simulate.
        users: How many users share them.
        days: The time that they span.
        judgments: Rank the cluster's hits for these queries, in place of generated candidates.
        seed: Of the users and the generated candidates.
    """
    import numpy as np

    from rerank_server.config import load_config
    from rerank_server.core.errors import RerankError
    from rerank_server.experiments.sqlite_store import key_path
    from rerank_trainer.experiments.analysis import analyse
    from rerank_trainer.experiments.candidates import fetch_searches, generate_searches
    from rerank_trainer.experiments.rehearsal import StandIn, audience_for, rehearse

    settings, rng = load_config(config), np.random.default_rng(seed)
    settings.require("experiment")
    models = settings.load_scorers()
    if judgments:
        queries = _judged_queries(judgments, options, config)
        chosen = [queries[at] for at in rng.permutation(len(queries))[:MOST_QUERIES_REHEARSED]]
        if not (graded := list(fetch_searches(settings, chosen))):
            raise RerankError(f"No query of {judgments} has a hit. Check first_stage in {config}.")
    else:
        note(
            "The candidates are generated, and every model and head gives their generated score. "
            "To tell models apart, add --judgments."
        )
        graded = generate_searches(settings, rng, SIMULATED_END_MS)
        models = {name: StandIn(scorer.heads) for name, scorer in models.items()}
    with tempfile.TemporaryDirectory() as folder, progress_bar("Simulating searches", searches) as advance:
        events = settings.log.model_copy(update={"store": (log := Path(folder) / "events.db")})
        settings = settings.model_copy(update={"events": events})
        key_path(log).write_text(f"{seed:032}")  # the bandit's draws depend on it
        audience = audience_for(settings, graded, users, rng)
        rehearse(
            settings,
            models,
            audience,
            n_searches=searches,
            days=days,
            end_ms=SIMULATED_END_MS,
            progress=advance,
        )
        found = analyse(settings)
    _present(found | {"simulated": True}, html, json)


@experiment_app.command
def migrate(log: Path, *, config: ConfigPath = DEFAULT_CONFIG, json: JsonFlag = False) -> None:
    """Copy a SQLite log to the config's store in OpenSearch. Running it again adds only what is new.

    Args:
        log: The SQLite file, with its key beside it. It is kept.
    """
    from rerank_server.config import load_config
    from rerank_trainer.experiments.migration import migrate_log

    with progress_bar("Copying records", None) as advance:
        done = migrate_log(log, load_config(config), advance)
    if json:
        print_json(done)
        return
    print_table(
        ("", "Read", "New"),
        [(kind, f"{n['n_read']:,}", f"{n['n_new']:,}") for kind, n in done["copied"].items()],
    )
    say(f"The event log {done['store']} now holds all of {log}.")


@experiment_app.command
def train(
    *,
    out: Path,
    config: ConfigPath = DEFAULT_CONFIG,
    judgments: Path | None = None,
    model: str | None = None,
    options: JudgmentOptions = DEFAULT_OPTIONS,
    json: JsonFlag = False,
) -> None:
    """Train a weight model for a contextual arm, from the bandit arm's log or from judgments.

    Args:
        out: Folder to write.
        judgments: Learn which weights give each kind of query the best NDCG@10. Needs the cluster.
        model: With --judgments, the model whose scores are blended; by default the first.
    """
    import numpy as np

    from rerank_server.config import load_config
    from rerank_server.core.files import check_writable
    from rerank_server.core.weights import spell_weights
    from rerank_server.experiments.weight_model import FILE_NAME
    from rerank_trainer.datasets.gains import choose_gain
    from rerank_trainer.experiments import weight_training
    from rerank_trainer.experiments.candidates import fetch_searches
    from rerank_trainer.experiments.wording import number

    settings = load_config(config)
    check_writable(out / FILE_NAME)
    if judgments:
        queries = _judged_queries(judgments, options, config)
        gain = choose_gain(np.array([grade for query in queries for grade in query.grades.values()]))
        examples = weight_training.examples_from_judgments(
            settings, fetch_searches(settings, queries), gain, model
        )
    else:
        examples = weight_training.examples_from_log(settings)
    (trained := weight_training.train_weight_model(examples)).save(out)
    facts, held_out = trained.facts, trained.facts["held_out"]
    if json:
        print_json({**facts, "out": str(out)})
        return
    say(f"Wrote {out}, from {facts['n_searches']:,} searches in {facts['source']}.")
    say(
        f"On {held_out['n_searches']:,} held-out searches it earns {number('', held_out['model'])}. "
        f"The best single choice, {spell_weights(facts['best_single_choice'])}, "
        f"earns {number('', held_out['best_single_choice'])}."
    )


def _judged_queries(path: Path, options: JudgmentOptions, config: Path) -> list["JudgedQuery"]:
    from rerank_server.core.clock import now_ms
    from rerank_server.core.errors import RerankError
    from rerank_trainer.cluster.searches import judged_queries

    judgments = options.read([path], config)
    note_dropped(judgments.dropped)
    if judgments.table["query"].has_nulls():
        raise RerankError(f"{path} lacks some queries' text. Give it with --queries.")
    return judged_queries(judgments.table, now_ms())


def _present(found: dict[str, Any], html: Path | None, json: bool) -> None:
    if html:
        from rerank_trainer.experiments.page import write_page

        write_page(html, found)
        note(f"Wrote {html}.")
    if json:
        print_json(found)
    else:
        print_report(found)


def print_report(found: Mapping[str, Any], *, brief: bool = False) -> None:
    """A brief report has one metric beside the verdict's own, and no off-policy estimates."""
    from rerank_trainer.experiments import wording

    arms = found["arms"]
    say(f"Experiment {found['experiment']}. {wording.scope(found)}")
    print_table(
        ("Arm", "Share", "Users", "Searches", "p50 / p95 / p99 ms"),
        [
            (
                name,
                f"{arm['share']:.1%}",
                f"{arm['n_users']:,}",
                f"{arm['n_searches']:,}",
                wording.latency(arm),
            )
            for name, arm in arms.items()
        ],
    )
    rows = []
    for metric, title in wording.TITLES.items():
        if brief and metric not in (found["metric"], "ild"):
            continue
        for at, name in enumerate(name for name, arm in arms.items() if metric in arm["metrics"]):
            value, change = arms[name]["metrics"][metric], arms[name]["change"].get(metric)
            interval = wording.span(metric, change) if change else ""
            rows.append(("" if at else title, name, wording.number(metric, value), interval))
    say("")
    change = f"Change from {found['baseline']}" if any(row[-1] for row in rows) else ""
    print_table(("Metric", "Arm", "Value", change), rows, numeric_from=2)
    say(f"{wording.INTERVALS}\n{wording.accounts(found)}")
    for remark in wording.replicas(found):
        say(remark)
    for name, duel in found["interleaving"].items():
        (first, second), wins = duel["arms"], duel["wins"]
        say(f"\n{name}: {first} won {wins[0]:,} searches, and {second} won {wins[1]:,}.")
        if duel["preference"]["low"] is not None:
            say(f"Net wins a search for {first}: {wording.span('', duel['preference'])}.")
    for name, bandit in found["bandits"].items():
        _print_bandit(name, {**bandit, "off_policy": []} if brief else bandit)
    say(f"\n{found['verdict']['text']}")


def _print_bandit(name: str, bandit: Mapping[str, Any]) -> None:
    from rerank_trainer.experiments import wording

    say(f"\nWhat the bandit of {name} prefers, after {bandit['n_searches']:,} searches:")
    rows = [
        (
            wording.context(cell),
            best := cell["best"],
            f"{cell['probability'][best]:.0%}",
            f"{cell['reward'][best]:.4f}",
        )
        for cell in bandit["contexts"][:MOST_CONTEXTS_SHOWN]
    ]
    print_table(("Context", "Best choice", "Served", "Reward"), rows, numeric_from=2)
    if bandit["n_anonymous"] or bandit["n_late"]:
        say(wording.unlearned(bandit))
    if bandit["off_policy"]:
        say(f"\n{wording.OFF_POLICY}")
        estimates = [
            (
                row["name"].replace(",", ", "),
                *(
                    f"{each['value']:.3f} ({each['low']:.3f} to {each['high']:.3f})"
                    for each in (row["snips"], row["doubly_robust"])
                ),
            )
            for row in bandit["off_policy"]
        ]
        print_table(("Choice", "SNIPS", "Doubly robust"), estimates)
