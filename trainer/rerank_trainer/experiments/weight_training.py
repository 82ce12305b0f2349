"""Fits a weight model: a ridge regression of reward on a search's tokens, for each choice of weights."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, lsqr

from rerank_server.config import Config
from rerank_server.core.errors import RerankError
from rerank_server.core.phrases import QUERY_TYPE, QueryTypes
from rerank_server.core.weights import spell_weights
from rerank_server.experiments.assignment import stable_hash
from rerank_server.experiments.attribution import CONTEXT_PREFIX
from rerank_server.experiments.posterior import kinship
from rerank_server.experiments.settings import USER_HISTORY, default_choices
from rerank_server.experiments.signals import QUERY_LENGTH, Signals
from rerank_server.experiments.weight_model import VERSION, WeightModel, tokens_of
from rerank_server.reranker import Reranker
from rerank_trainer.datasets.gains import Gain
from rerank_trainer.experiments.candidates import GradedSearch
from rerank_trainer.experiments.searches import bandit_searches, bandits_of, opened_log, read_searches

LEAST_SEARCHES, MOST_SEARCHES, MOST_TOKENS, LEAST_TOKEN_COUNT, CUTOFF = 50, 300_000, 2000, 5, 10
PENALTY = 16
# Words are many and each is rare, so they get a tighter prior than signals. Validation picks how tight.
_WORD_SCALES = (0, 0.25, 1)


@dataclass(frozen=True)
class Examples:
    """Searches, and what each earned under some of the choices.

    Attributes:
        rewards, chances: By search and choice. A choice that a search did not get has the chance 0.
        groups: Hashes that keep a user's searches, or a query's, on one side of a split.
    """

    choices: list[dict[str, float]]
    signals: list[str]
    tokens: list[list[str]]
    rewards: np.ndarray
    chances: np.ndarray
    groups: np.ndarray
    source: str


def examples_from_log(config: Config) -> Examples:
    """Read the first bandit arm's searches, since only it tries several weights on like searches."""
    if not (bandits := bandits_of(config) if config.experiment else {}):
        raise RerankError(f"{config.path} has no bandit arm to learn from. Add one, or give --judgments.")
    arm, bandit = next(iter(bandits.items()))
    choices = list(bandit.choices_over(config.objectives.names).values())
    with opened_log(config) as store:
        searches = read_searches(config, store, query=pl.String).searches
    in_arm = searches.filter(
        pl.col("experiment") == config.require("experiment").name, pl.col("arm") == arm, ~pl.col("left_out")
    )
    served = bandit_searches(in_arm, bandit, [spell_weights(each) for each in choices])
    served = served.filter(pl.int_range(pl.len()).over("user") < 100).tail(MOST_SEARCHES)
    signals = [key for key in bandit.context if key != USER_HISTORY]
    rows = served.select(
        pl.col("query").fill_null(""), *(CONTEXT_PREFIX + key for key in signals)
    ).iter_rows()
    got = np.eye(len(choices))[served["choice"].to_numpy()]
    return Examples(
        choices,
        signals,
        [tokens_of(query, dict(zip(signals, values, strict=True))) for query, *values in rows],
        got * served["reward"].to_numpy()[:, None],
        got * served["probability"].to_numpy()[:, None],
        served["user"].to_numpy(),
        f'the log of "{arm}"',
    )


def examples_from_judgments(
    config: Config, searches: Iterable[GradedSearch], gain: Gain, model: str | None
) -> Examples:
    """A choice earns the NDCG@10 of its order, against the best order of the same candidates."""
    bandits = list(bandits_of(config).values()) if config.experiment else []
    names = config.objectives.names
    choices = list((bandits[0].choices_over(names) if bandits else default_choices(names)).values())
    if len(choices) < 2:
        raise RerankError(f"{config.path} has no `objectives` to weigh. Add some.")
    plain = config.model_copy(update={"experiment": None, "events": None})
    reranker, reader = (
        Reranker(config.load_scorers() if config.models else {}, plain),
        Signals(QueryTypes(config.query_types)),
    )
    signals: dict[str, None] = dict.fromkeys([QUERY_TYPE, QUERY_LENGTH])
    tokens, rewards, groups = [], [], []
    for request, grades in searches:
        gains = gain(grades)
        discounts = 1 / np.log2(2 + np.arange(min(len(gains), CUTOFF)))
        if (ideal := np.sort(gains)[::-1][:CUTOFF] @ discounts) <= 0:
            continue
        orders = (reranker.rank(replace(request, model=model or "", weights=each)).order for each in choices)
        rewards.append([gains[order[:CUTOFF]] @ discounts / ideal for order in orders])
        signals |= dict.fromkeys(request.context)
        tokens.append(
            tokens_of(request.query, reader.read(request, [QUERY_TYPE, QUERY_LENGTH, *request.context]))
        )
        groups.append(stable_hash(request.query))
    table = np.array(rewards).reshape(-1, len(choices))
    return Examples(choices, list(signals), tokens, table, np.ones_like(table), np.array(groups), "judgments")


def train_weight_model(examples: Examples) -> WeightModel:
    """Its facts compare it, on a fifth of the examples that it has not seen, with the best single choice."""
    if (n := len(examples.tokens)) < LEAST_SEARCHES:
        raise RerankError(
            f"There are {n} usable searches in {examples.source}; at least {LEAST_SEARCHES} are needed."
        )
    counts = Counter(token for tokens in examples.tokens for token in tokens)
    vocabulary = [token for token, count in counts.most_common(MOST_TOKENS) if count >= LEAST_TOKEN_COUNT]
    features, is_word = (
        _features(examples.tokens, vocabulary),
        np.array([False, *("=" not in each for each in vocabulary)]),
    )
    fold, basis = examples.groups % 5, np.linalg.cholesky(kinship(examples.choices) + 4)

    def fit(word_scale: float, rows: np.ndarray) -> np.ndarray:
        scales = np.where(is_word, word_scale, 1.0)
        return scales[:, None] * _ridge(
            features[rows] @ sparse.diags_array(scales),
            examples.rewards[rows],
            examples.chances[rows] > 0,
            basis,
        )

    def error(coefficients: np.ndarray, rows: np.ndarray) -> float:
        return float(
            np.square(
                (features[rows] @ coefficients - examples.rewards[rows]) * (examples.chances[rows] > 0)
            ).sum()
        )

    word_scale = min(_WORD_SCALES, key=lambda scale: error(fit(scale, fold > 1), fold == 1))
    predicted = features @ fit(word_scale, fold > 0)
    single = int(predicted[fold > 0].sum(0).argmax())
    facts: dict[str, Any] = {
        "source": examples.source,
        "n_searches": n,
        "held_out": {
            "n_searches": int((fold == 0).sum()),
            "model": _earned(examples, fold == 0, predicted.argmax(1)),
            "best_single_choice": _earned(examples, fold == 0, np.full(n, single)),
        },
        "best_single_choice": examples.choices[single],
    }
    intercepts, *rows = fit(word_scale, fold >= 0).round(6).tolist()
    coefficients = {token: row for token, row in zip(vocabulary, rows, strict=True) if any(row)}
    return WeightModel(VERSION, examples.choices, examples.signals, intercepts, coefficients, facts)


def _features(tokens: Sequence[Sequence[str]], vocabulary: Sequence[str]) -> sparse.csr_array:
    """Column 0 is the intercept."""
    column: Mapping[str, int] = {token: at for at, token in enumerate(vocabulary, 1)}
    rows = [[0, *(column[token] for token in each if token in column)] for each in tokens]
    offsets = np.cumsum([0, *map(len, rows)])
    return sparse.csr_array(
        (np.ones(offsets[-1]), np.concatenate(rows), offsets), (len(rows), len(column) + 1)
    )


def _ridge(
    features: sparse.csr_array, rewards: np.ndarray, known: np.ndarray, basis: np.ndarray
) -> np.ndarray:
    """Return coefficients by feature and choice. Through the basis, like choices get like coefficients."""
    shape, level = (features.shape[1], len(basis)), rewards.sum() / max(known.sum(), 1)
    operator = LinearOperator(
        (known.size, shape[0] * shape[1]),
        matvec=lambda flat: (features @ (flat.reshape(shape) @ basis.T) * known).ravel(),
        rmatvec=lambda flat: (features.T @ (flat.reshape(known.shape) * known) @ basis).ravel(),
        dtype=float,
    )
    solved = lsqr(operator, ((rewards - level) * known).ravel(), damp=PENALTY**0.5, iter_lim=200)[0]
    coefficients = solved.reshape(shape) @ basis.T
    coefficients[0] += level
    return coefficients


def _earned(examples: Examples, rows: np.ndarray, picks: np.ndarray) -> float | None:
    """The SNIPS estimate, which is the plain mean where every choice's reward is known."""
    at = (np.flatnonzero(rows), picks[rows])
    weights = np.divide(1, chances := examples.chances[at], out=np.zeros(len(chances)), where=chances > 0)
    return float(weights @ examples.rewards[at] / weights.sum()) if weights.any() else None
