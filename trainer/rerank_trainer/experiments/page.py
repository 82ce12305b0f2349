"""Writes an experiment's report as one HTML file that needs no network and runs no script."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from rerank_server.core.files import replacing
from rerank_trainer.experiments import wording
from rerank_trainer.experiments.statistics import Interval
from rerank_trainer.reports.scales import Scale

MOST_CONTEXTS_SHOWN = 30


def write_page(path: Path, report: Mapping[str, Any]) -> None:
    with replacing(path) as draft:
        draft.write_text(render_page(report), encoding="utf-8", errors="replace")


def render_page(report: Mapping[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [jinja2.PackageLoader(f"rerank_trainer.{each}") for each in ("experiments", "reports")]
        ),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(Scale=Scale, wording=wording, tone=_tone, most_contexts=MOST_CONTEXTS_SHOWN)
    return environment.get_template("experiment.html").render(report=report)


def _tone(change: Mapping[str, Any], metric: str = "") -> str:
    sign = Interval(change["value"], change["low"], change["high"]).sign
    return {1: "better", 0: "unclear", -1: "worse"}[-sign if metric == "fallback_rate" else sign]
