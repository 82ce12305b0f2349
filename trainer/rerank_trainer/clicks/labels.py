"""From impressions to a grade, a weight and further labels for each query and document."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from rerank_server.core.errors import RerankError
from rerank_trainer.clicks.impressions import count_impressions
from rerank_trainer.clicks.ledger import Ledger
from rerank_trainer.clicks.log import ClickLog
from rerank_trainer.clicks.position_bias import PositionBias, estimate_bias
from rerank_trainer.clicks.shown import COUNTS
from rerank_trainer.datasets.gains import LARGEST_GRADE
from rerank_trainer.judgments import Dropped

# Chosen on the validation queries of benchmarks/click_debiasing.py. Rare pairs shrink toward 0: pulled toward
# the mean, they outrank the documents that users saw and passed over, and trained worse than raw clicks.
STRAY_SHARE, SMOOTHING_CLICKS, HALF_WEIGHT_CLICKS = 0.5, 0.2, 2
# Smoothing holds down the lower positions, which offsets a curve that overstates the bias. One measured from
# moves needs less, and a sparse log would otherwise keep much of its bias.
MOVES_STRAY_SHARE, MOVES_SMOOTHING_CLICKS = 0.75, 0.1
PRIOR_OBSERVATIONS = 2
_DECIMALS = 4


@dataclass(frozen=True)
class ClickLabels:
    """`n_read` equals `n_used` plus all the dropped records. Noted records are among the used.

    Attributes:
        table: A judgment table, sorted by query and document. docs/clicks.md describes its columns.
        positions: The `impressions`, `clicks` and `examination` at each `position`, counted from 1.
        bias_method: A key of `position_bias.METHODS`.
    """

    table: pl.DataFrame
    positions: pl.DataFrame
    bias_method: str
    n_read: int
    dropped: dict[str, Dropped]
    noted: dict[str, Dropped]

    @property
    def n_used(self) -> int:
        return self.n_read - sum(records.count for records in self.dropped.values())


def label_clicks(
    log: ClickLog,
    *,
    actions: Mapping[str, str] | None = None,
    max_delay_minutes: float | None = None,
    votes_per_user: int = 1,
    bias_exponent: float | None = None,
) -> ClickLabels:
    """Make judgments from a log. docs/clicks.md gives the method.

    Args:
        actions: What the log's own action names mean, as in {"product_open": "click"}.
        max_delay_minutes: Leave out responses that come this long after their search.
        votes_per_user: How many impressions one user's searches are worth, at most, for a query and document.
        bias_exponent: Take examination to be 1 / position ** this, and do not estimate it.
    """
    ledger, n_read = Ledger(log.records), log.records.height
    parts = count_impressions(log, ledger, actions or {}, max_delay_minutes, votes_per_user)
    del log  # unless the caller keeps it, its memory is then free for the sorting and the fit
    pairs, cells = _gathered(parts)
    if not cells["clicks"].sum():
        lost = "".join(f"\n  {n.count:,}: {reason} ({n.examples[0]})" for reason, n in ledger.dropped.items())
        raise RerankError(
            f"Found no click on a shown result in {n_read:,} records. Labels need clicks, and "
            "impression events or the queries' hit lists. Name the queries and the events, and any action "
            f"of your own with --action NAME=click.{lost and ' Left out:'}{lost}"
        )
    bias = estimate_bias(cells) if bias_exponent is None else PositionBias.power_law(bias_exponent)
    cells = cells.with_columns(examination=bias(cells["position"].to_numpy()))
    looks = np.bincount(cells["pair"], cells["impressions"] * cells["examination"])
    positions = cells.group_by(pl.col("position") + 1).agg(
        pl.col("impressions", "clicks").sum(), pl.col("examination").first()
    )
    return ClickLabels(
        _judgments(pairs.with_columns(looks=looks), measured=bias.method == "moves"),
        positions.sort("position"),
        bias.method,
        n_read,
        ledger.dropped,
        ledger.noted,
    )


def _gathered(parts: Iterable[pl.DataFrame]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the sums by query and document, and each such `pair`'s impressions and clicks by position.

    Both are sorted by text and position, so that the log's order cannot change even the rounding of a sum.
    """
    pair, all_pairs, all_cells, n_pairs = pl.col("pair"), [], [], 0
    key = pl.col("query").to_physical().cast(pl.UInt64) * 2**32 + pl.col("doc").to_physical()
    for part in parts:
        cells = part.sort(key, "position").with_columns(pair=key.rle_id() + n_pairs)
        sums = pl.col("query", "doc").first(), pl.col("nameless").any(), pl.col(COUNTS).sum()
        all_pairs.append(cells.group_by(pair).agg(sums))
        all_cells.append(cells.select(pair, "position", "impressions", "clicks"))
        n_pairs += all_pairs[-1].height
    pairs = pl.concat(all_pairs).sort("query", "doc")
    cells = pl.concat(all_cells).with_columns(pl.lit(pairs["pair"].arg_sort()).gather(pair))
    return pairs, cells.sort(pair.cast(pl.Int64) * 2**32 + pl.col("position"))


def _judgments(pairs: pl.DataFrame, *, measured: bool) -> pl.DataFrame:
    clicks, query = pl.col("clicks"), pl.col("query").cast(pl.String)
    attraction = clicks.sum() / pl.col("looks").sum()
    expected = pl.col("looks") * attraction  # the clicks that an average document would get in these places
    stray, smoothing = (
        (MOVES_STRAY_SHARE, MOVES_SMOOTHING_CLICKS) if measured else (STRAY_SHARE, SMOOTHING_CLICKS)
    )
    gain = (clicks - stray * expected).clip(0) / (expected + smoothing)
    further = {
        "label.click": (attraction * (clicks + 1) / (expected + 1)).clip(0, 1),
        "label.cart": _smoothed_mean("carts", "clicks"),
        "label.purchase": _smoothed_mean("purchases", "clicks"),
        "label.dwell_s": _smoothed_mean("log_dwell", "dwells").exp() - 1,
    }
    table = pairs.select(
        query_id=query,
        query=pl.when(~pl.col("nameless")).then(query),
        doc_id=pl.col("doc").cast(pl.String),
        grade=(1 + gain).log(2).clip(0, LARGEST_GRADE),  # so that the default gain, 2^grade - 1, is `gain`
        weight=(expected / (expected + HALF_WEIGHT_CLICKS)).clip(10**-_DECIMALS),
        **further,
        impressions="impressions",
        clicks=clicks,
        where=pl.lit("the click log"),
    )
    unknown = [name for name in further if not table[name].count()]
    return table.drop(unknown).with_columns(pl.col(pl.Float64).round(_DECIMALS))


def _smoothed_mean(total: str, count: str) -> pl.Expr:
    """Add a few observations at the log's mean. Null with none, or if the whole log has only zeros."""
    mean = pl.col(total).sum() / pl.col(count).sum()
    smoothed = (pl.col(total) + PRIOR_OBSERVATIONS * mean) / (pl.col(count) + PRIOR_OBSERVATIONS)
    return pl.when(pl.col(count) > 0, mean > 0).then(smoothed)
