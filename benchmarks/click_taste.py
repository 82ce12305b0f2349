"""Features of a user's taste in ranklens, from that user's earlier lists alone.

Films are numbered from 0 in the column `film`. A likeness is a float32[n_films, n_films].
"""

import numpy as np
import polars as pl
from scipy.sparse import csr_array

GROUPS = ("genres", "tags", "actors", "director")
SCALES = ("release_date", "vote_cnt", "vote_avg", "budget")
_PRIOR_USERS = 20


def content_likenesses(rows: pl.DataFrame) -> dict[str, np.ndarray]:
    """Return the cosine of two films' genres and so on, and how close they rank by age and so on."""
    films, likenesses = rows.unique("film").sort("film"), {}
    for group in GROUPS:
        values = films.select("film", value=pl.concat_list(group)).explode("value").drop_nulls()
        weight = (films.height / pl.len().over("value")).log()
        values = values.with_columns(pl.col("value").rank("dense"), weight=weight)
        unit = values.select(pl.col("weight") / (pl.col("weight") ** 2).sum().over("film").sqrt())
        likenesses[group] = _products(unit.to_series(), values["value"], values["film"], films.height)
    for scale in SCALES:
        share = (films[scale].rank() / films[scale].count()).fill_null(0.5).cast(pl.Float32).to_numpy()
        likenesses[scale] = np.exp(-5 * abs(share[:, None] - share))
    return likenesses


def click_likenesses(known: pl.DataFrame, n_films: int) -> dict[str, np.ndarray]:
    """Return how far the users in `known` who clicked one film clicked the other."""
    click = pl.col("click").cast(pl.Float32)
    votes = known.with_columns(click, surprise=click - click.mean().over("film"), seen=1.0)
    users = votes["user"].rank("dense")
    seen, clicks, surprises = (
        _products(votes[name], users, votes["film"], n_films) for name in ("seen", "click", "surprise")
    )
    lengths = np.sqrt(clicks.diagonal() + 1)
    return {"co_click": clicks / np.outer(lengths, lengths), "agreement": surprises / (seen + _PRIOR_USERS)}


def with_taste(rows: pl.DataFrame, likenesses: dict[str, np.ndarray]) -> pl.DataFrame:
    """Add each film's likeness to the user's clicks in lists of a lower `turn`.

    `taste_like_*` is the mean over those clicks. `taste_lean_*` sums over all the films shown there, each
    times its click less its usual rate, so that films which the user passed over count against.
    """
    film, turn, click, rate = (rows[name].to_numpy() for name in ("film", "turn", "click", "rate_doc_id"))
    taste = np.full((rows.height, len(likenesses), 2), np.nan, np.float32)
    for own in rows.with_row_index().group_by("user").agg("index")["index"].to_numpy():
        for now in np.unique(turn[own])[1:]:
            shown, past = own[turn[own] == now], own[turn[own] < now]
            weights = np.c_[click[past] / max(click[past].sum(), 1), click[past] - rate[past]]
            cells = np.ix_(film[shown], film[past])
            taste[shown] = np.stack([each[cells] for each in likenesses.values()], axis=1) @ weights
    names = [f"taste_{kind}_{name}" for name in likenesses for kind in ("like", "lean")]
    return rows.hstack(pl.DataFrame(taste.reshape(rows.height, -1), names, orient="row"))


def _products(values: pl.Series, keys: pl.Series, films: pl.Series, n_films: int) -> np.ndarray:
    """Return the dot products of the films' vectors, which have `values` at `keys`."""
    places = keys.to_numpy()
    vectors = csr_array(
        (values.to_numpy(), (films.to_numpy(), places)), (n_films, places.max() + 1), "float32"
    )
    return (vectors @ vectors.T).toarray()
