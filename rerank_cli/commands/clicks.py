"""`rerank judgments from-clicks`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter
from cyclopts.validators import Number

from rerank_cli.commands.judgments import (
    DEFAULT_CONFIG,
    ConfigPath,
    OutputFormat,
    note_dropped,
    refuse_to_overwrite,
)
from rerank_cli.output import JsonFlag, note, print_json, print_table, progress_bar, say
from rerank_server.core.errors import RerankError

if TYPE_CHECKING:
    from rerank_trainer.clicks import ClickLabels, ClickLog

UBI_INDEXES = ("ubi_queries", "ubi_events")
SHOWN_POSITIONS = (1, 2, 3, 4, 5, 7, 10, 15, 20, 30, 50, 100)

Repeated = Annotated[list[str] | None, Parameter(negative="")]


def from_clicks(
    *files: Path,
    out: Path,
    to: OutputFormat = None,
    config: ConfigPath = DEFAULT_CONFIG,
    index: Repeated = None,
    action: Repeated = None,
    max_delay_minutes: Annotated[float | None, Parameter(validator=Number(gt=0))] = None,
    votes_per_user: Annotated[int, Parameter(validator=Number(gte=1, lte=10**9))] = 1,
    bias_exponent: Annotated[float | None, Parameter(validator=Number(gte=0, lte=5))] = None,
    json: JsonFlag = False,
) -> None:
    """Make judgments from a log of searches and clicks, with position bias removed.

    Args:
        files: UBI's queries and events, or Metarank's events. With none, the config's event log is
            read, or its cluster if it keeps no log.
        out: Judgment file to write. Only CSV and Parquet hold the weights and the further labels.
        index: Index or pattern to read, in place of ubi_queries and ubi_events. Repeat it for each.
        action: What one of the log's actions means, as in product_open=click. Repeat it for each.
        max_delay_minutes: Leave out clicks, carts and purchases that come this long after their search.
        votes_per_user: How many of one user's searches count, at most, for one query and document.
        bias_exponent: Do not estimate the bias, but take position k to be seen 1/k^EXPONENT of the time.
    """
    from rerank_trainer.clicks import label_clicks
    from rerank_trainer.clicks.position_bias import METHODS
    from rerank_trainer.judgments import Judgments
    from rerank_trainer.judgments.export import format_for, write_judgments

    to = format_for(out, to)
    refuse_to_overwrite(out, files)
    if files and index:
        raise RerankError("Give either files or --index, not both.")
    actions = {name: meaning for name, _, meaning in (pair.partition("=") for pair in action or ())}
    log, configured = (_read_files(files), {}) if files else _read_configured(config, index)
    labels = label_clicks(
        log,
        actions={**configured, **actions},
        max_delay_minutes=max_delay_minutes,
        votes_per_user=votes_per_user,
        bias_exponent=bias_exponent,
    )
    note_dropped(labels.dropped)
    for remark, records in labels.noted.items():
        note(f"Used all the same, {records.count:,} {remark} (first: {records.examples[0]})")
    for remark in write_judgments(Judgments(labels.table, labels.table.height, {}), out, to):
        note(remark)
    if to in ("workbench", "trec"):
        note("This format has no weights, so rare results count as much as common ones. Train from a .csv.")
    summary = _summary(labels)
    if json:
        print_json({**summary, "out": str(out)})
        return
    say("Records read: {n_read:,}. Used: {n_used:,}. Left out: {n_dropped:,}.".format_map(summary))
    say(f"Position bias is {METHODS[labels.bias_method]}.")
    print_table(
        ("Position", "Impressions", "Click rate", "Examination"),
        [
            (position, f"{shown:,.0f}", f"{clicks / shown:.3f}", f"{examination:.3f}")
            for position, shown, clicks, examination in labels.positions.rows()
            if position in SHOWN_POSITIONS
        ],
    )
    say(f"Wrote {summary['n_judgments']:,} judgments for {summary['n_queries']:,} queries to {out}.")


def _read_files(files: Sequence[Path]) -> "ClickLog":
    from rerank_trainer.clicks import read_click_files

    with progress_bar(
        "Reading bytes", sum(path.stat().st_size for path in files if path.exists())
    ) as advance:
        return read_click_files(files, advance)


def _read_configured(config: Path, indexes: Sequence[str] | None) -> tuple["ClickLog", Mapping[str, str]]:
    """Return the log, and what the config says its actions mean."""
    from rerank_server.config import load_config
    from rerank_trainer.clicks import read_click_indexes, read_click_store
    from rerank_trainer.cluster.connection import Cluster
    from rerank_trainer.experiments.searches import opened_log

    settings = load_config(config)
    if indexes or not (settings.events or settings.experiment):
        return read_click_indexes(Cluster(settings), indexes or UBI_INDEXES), settings.log.actions
    with opened_log(settings) as store:
        return read_click_store(store), settings.log.actions


def _summary(labels: "ClickLabels") -> dict[str, Any]:
    return {
        "n_queries": labels.table["query_id"].n_unique(),
        "n_judgments": labels.table.height,
        "further_labels": [name for name in labels.table.columns if name.startswith("label.")],
        "bias": {"method": labels.bias_method, "positions": labels.positions.to_dicts()},
        "n_read": labels.n_read,
        "n_used": labels.n_used,
        "n_dropped": labels.n_read - labels.n_used,
        "dropped": {reason: vars(records) for reason, records in labels.dropped.items()},
        "noted": {remark: vars(records) for remark, records in labels.noted.items()},
    }
