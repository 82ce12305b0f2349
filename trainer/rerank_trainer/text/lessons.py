"""What a text model learns from at each step: judgments with mined negatives, or a teacher's scores."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.gains import choose_gain
from rerank_trainer.neural.losses import RankingLoss
from rerank_trainer.text.candidates import Candidates, Pairs
from rerank_trainer.text.recipe import Recipe

MOST_POSITIVES = 4
# Mining scores this many times as many candidates as it keeps.
_POOL = 4


class Lesson(NamedTuple):
    """One query's pairs, with a gain or a teacher's score for each."""

    pairs: Pairs
    targets: np.ndarray
    weights: np.ndarray


class Lessons(Protocol):
    @property
    def queries(self) -> np.ndarray:
        """The positions of the queries that have something to teach."""

    def refresh(self, queries: np.ndarray, predict: Callable[[Pairs], np.ndarray]) -> None:
        """Prepare the queries that come next, given the model as it now is."""

    def draw(self, query: int, random: np.random.Generator) -> Lesson: ...

    def loss(self, lessons: Sequence[Lesson], logits: torch.Tensor) -> torch.Tensor:
        """Return the sum over the lessons, whose logits lie end to end."""


class Judged:
    """A few of a query's relevant documents, beside hard and random negatives.

    The hard ones are its other candidates that score highest: at first by the first stage, and after a
    refresh by the model in training. The random ones come from the whole collection.
    """

    def __init__(self, dataset: RankingDataset, texts: Mapping[str, str], recipe: Recipe) -> None:
        self._candidates, self._recipe = Candidates(dataset, texts), recipe
        self._gains = choose_gain(dataset.labels)(dataset.labels)
        self._weights = np.ones(dataset.n_rows) if dataset.weights is None else dataset.weights
        self._collection = list(dict.fromkeys(filter(None, self._candidates.texts)))
        self._n_hard = round(recipe.hard_share * recipe.n_negatives)
        self._positives = [rows[self._gains[rows] > 0] for rows in self._candidates.rows]
        self._negatives = [
            rows[self._gains[rows] == 0][: _POOL * self._n_hard] for rows in self._candidates.rows
        ]
        self.queries = np.flatnonzero(list(map(len, self._positives)))

    def refresh(self, queries: np.ndarray, predict: Callable[[Pairs], np.ndarray]) -> None:
        mined = [query for query in queries if len(self._negatives[query]) > self._n_hard]
        if not mined:
            return
        scores = predict(
            [pair for query in mined for pair in self._candidates.pairs(query, self._negatives[query])]
        )
        ends = np.cumsum([len(self._negatives[query]) for query in mined])
        for query, own in zip(mined, np.split(scores, ends[:-1]), strict=True):
            self._negatives[query] = self._negatives[query][np.argsort(-own, kind="stable")]

    def draw(self, query: int, random: np.random.Generator) -> Lesson:
        positives, texts = self._positives[query], self._candidates.texts
        rows = np.r_[random.permutation(positives)[:MOST_POSITIVES], self._negatives[query][: self._n_hard]]
        taken, n_random = {texts[row] for row in (*positives, *rows)}, self._recipe.n_negatives - self._n_hard
        drawn = random.choice(
            len(self._collection), min(n_random + len(taken), len(self._collection)), replace=False
        )
        others = [text for at in drawn if (text := self._collection[at]) not in taken][:n_random]
        return Lesson(
            self._candidates.pairs(query, rows, *others),
            np.r_[self._gains[rows], np.zeros(len(others))],
            np.r_[self._weights[rows], np.ones(len(others))],
        )

    def loss(self, lessons: Sequence[Lesson], logits: torch.Tensor) -> torch.Tensor:
        offsets = np.cumsum([0, *(len(each.pairs) for each in lessons)])
        gains, weights = (
            np.concatenate([each.targets for each in lessons]),
            np.concatenate([each.weights for each in lessons]),
        )
        return RankingLoss(self._recipe.loss_name, gains, offsets, weights).of_tensor(logits)


class Taught:
    """Every candidate that a teacher has given a logit; the others have NaN. No judgment is read."""

    def __init__(self, dataset: RankingDataset, texts: Mapping[str, str], scores: np.ndarray) -> None:
        self._candidates = Candidates(dataset, texts)
        self._rows = [rows[~np.isnan(scores[rows])] for rows in self._candidates.rows]
        self.queries = np.flatnonzero([len(rows) > 1 for rows in self._rows])
        self._scores = scores

    def refresh(self, queries: np.ndarray, predict: Callable[[Pairs], np.ndarray]) -> None:
        pass

    def draw(self, query: int, random: np.random.Generator) -> Lesson:
        rows = self._rows[query]
        return Lesson(self._candidates.pairs(query, rows), self._scores[rows], np.ones(len(rows)))

    def loss(self, lessons: Sequence[Lesson], logits: torch.Tensor) -> torch.Tensor:
        """Divergence of the softmaxes (Hinton et al., 2015) for the top, and squared margins for the rest."""
        total = logits.new_zeros(())
        for lesson, own in zip(lessons, logits.split([len(each.pairs) for each in lessons]), strict=True):
            wanted = own.new_tensor(lesson.targets)
            divergence = (wanted.softmax(0) * (wanted.log_softmax(0) - own.log_softmax(0))).sum()
            total = total + divergence + 0.5 * (own - wanted).var(correction=0)
        return total
