"""The training loop of every text model."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch

from rerank_server.core.errors import RerankError
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.gains import choose_gain
from rerank_trainer.datasets.splits import hold_out, query_keys
from rerank_trainer.evaluation.offline import mean_metrics, rank_rows
from rerank_trainer.text.candidates import Candidates, Pairs
from rerank_trainer.text.lessons import Lesson, Lessons
from rerank_trainer.text.recipe import Recipe
from rerank_trainer.text.trainable import Trainable

MOST_VALIDATION_ROWS = 12_000
# About this many tokens keep their activations at once. A larger step adds up its gradient in parts.
_TOKENS_IN_MEMORY = 8192
_WARM_UP, _SCALE_RATE = 0.1, 0.02


class _Logits(torch.nn.Module):
    """Stretches a bi-encoder's similarities into logits, so the model need not bend to a loss's scale."""

    def __init__(self, sample: np.ndarray) -> None:
        super().__init__()
        self._centre, self._spread = float(sample.mean()), float(sample.std()) or 1.0
        self.log_scale, self.shift = (torch.nn.Parameter(torch.tensor(start)) for start in (0.7, 0.0))

    def forward(self, similarities: torch.Tensor) -> torch.Tensor:
        return (similarities - self._centre) / self._spread * self.log_scale.exp() + self.shift


def fit(
    model: Trainable,
    lessons: Lessons,
    valid: RankingDataset | None,
    texts: Mapping[str, str],
    recipe: Recipe,
    progress: Callable[[int], None] = lambda n_queries: None,
) -> list[float]:
    """Train in place, and keep the epoch that is best on `valid`, which may be the start.

    Dropout stays off: on a CPU it is a large part of a step's cost.

    Returns:
        NDCG@10 on `valid` before training and after each epoch.
    """
    if not len(lessons.queries):
        raise RerankError(
            "No training query has a relevant document with text. Check the fields and the grades."
        )
    random = np.random.default_rng(recipe.random_state)
    model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
    model.freeze(recipe.frozen_layers)
    learner = _Learner(model, lessons, recipe, random)
    history, best = [], {}
    for epoch in range(recipe.epochs + 1):
        if epoch:
            learner.run_epoch(progress)
        if valid is not None and (quality := _validate(model, valid, texts)) is not None:
            history.append(quality)
            if quality >= max(history):
                best = {
                    name: each.detach().clone()
                    for name, each in model.named_parameters()
                    if each.requires_grad
                }
    model.load_state_dict(best, strict=False)
    return history


class _Learner:
    def __init__(
        self, model: Trainable, lessons: Lessons, recipe: Recipe, random: np.random.Generator
    ) -> None:
        self._model, self._lessons, self._recipe, self._random = model, lessons, recipe, random
        self._logits: torch.nn.Module = torch.nn.Identity()
        if model.reading.kind == "bi-encoder":
            sample = [lessons.draw(query, random) for query in random.permutation(lessons.queries)[:16]]
            self._logits = _Logits(predict(model, _pairs_of(sample))).to(model.device)
        self._weights = [each for each in model.parameters() if each.requires_grad]
        self._optimiser = torch.optim.AdamW(
            [
                {"params": self._weights, "lr": recipe.learning_rate or model.learning_rate},
                {"params": list(self._logits.parameters()), "lr": _SCALE_RATE, "weight_decay": 0},
            ],
            fused=True,
        )
        n_steps = recipe.epochs * math.ceil(len(lessons.queries) / recipe.batch_queries)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self._optimiser, lambda step: min((step + 1) / (_WARM_UP * n_steps), 1 - step / n_steps)
        )
        self._is_first_block = True

    def run_epoch(self, progress: Callable[[int], None]) -> None:
        size, every = self._recipe.batch_queries, self._recipe.refresh_every
        order = self._random.permutation(self._lessons.queries)
        # An epoch has at least two blocks, so that a short run mines too.
        block = size * math.ceil(min(every, len(order) / 2) / size)
        for first in range(0, len(order), size):
            if block and not first % block:
                if not self._is_first_block:
                    self._lessons.refresh(order[first : first + block], partial(predict, self._model))
                self._is_first_block = False
            self._step([self._lessons.draw(query, self._random) for query in order[first : first + size]])
            progress(len(order[first : first + size]))

    def _step(self, batch: list[Lesson]) -> None:
        for part in _parts(batch, self._model.reading.max_tokens):
            with _fast_arithmetic(self._model):
                scores = self._model.score_pairs(_pairs_of(part))
            if not (loss := self._lessons.loss(part, self._logits(scores))).isfinite():
                raise RerankError("Training diverged. Lower the learning rate.")
            (loss / len(batch)).backward()
        torch.nn.utils.clip_grad_norm_(self._weights, 1.0)
        self._optimiser.step()
        self._optimiser.zero_grad()
        self._schedule.step()


def predict(model: Trainable, pairs: Pairs) -> np.ndarray:
    with _fast_arithmetic(model):
        return model.predict(pairs)


def _fast_arithmetic(model: Trainable) -> torch.autocast:
    """bfloat16 products over float32 weights, where the hardware has them."""
    if (device := model.device.type) == "cuda":
        return torch.autocast(device, torch.bfloat16, enabled=torch.cuda.is_bf16_supported(False))
    return torch.autocast(
        device, torch.bfloat16, enabled=bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    )


def _pairs_of(lessons: Sequence[Lesson]) -> Pairs:
    return [pair for lesson in lessons for pair in lesson.pairs]


def _parts(batch: list[Lesson], max_tokens: int) -> Iterator[list[Lesson]]:
    sizes = [sum(min(len(query + text) / 4, max_tokens) for query, text in each.pairs) for each in batch]
    numbers = np.cumsum(sizes) // _TOKENS_IN_MEMORY
    for number in np.unique(numbers):
        yield [batch[at] for at in np.flatnonzero(numbers == number)]


def _validate(model: Trainable, valid: RankingDataset, texts: Mapping[str, str]) -> float | None:
    if valid.n_rows > MOST_VALIDATION_ROWS and valid.n_queries > 1:
        valid = valid.take(hold_out(query_keys(valid), MOST_VALIDATION_ROWS / valid.n_rows, seed=0))
    candidates, scores = Candidates(valid, texts), np.full(valid.n_rows, -np.inf)
    if pairs := [
        pair for query, rows in enumerate(candidates.rows) for pair in candidates.pairs(query, rows)
    ]:
        scores[np.concatenate(candidates.rows)] = predict(model, pairs)
    return mean_metrics(rank_rows(valid, scores, choose_gain(valid.labels)))["ndcg@10"]
