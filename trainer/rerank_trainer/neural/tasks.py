"""What each head of a network learns, and how it is judged."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rerank_server.core.errors import RerankError, suggest
from rerank_trainer.evaluation.judge import Judge
from rerank_trainer.fitting import Fit, nothing_to_learn, nothing_to_validate
from rerank_trainer.neural.balancing import Balancer
from rerank_trainer.neural.losses import LossName, RankingLoss
from rerank_trainer.neural.params import MultiTaskParams, NetworkParams, NeuralParams
from rerank_trainer.tradeoffs.mixer import Mixer
from rerank_trainer.tradeoffs.settings import RELEVANCE

_MULTIPLIER_STEP = 20.0


@dataclass(frozen=True)
class Tasks:
    """`validate` takes the validation rows' scores by head, and returns the value to stop by."""

    losses: list[RankingLoss | Mixer]
    balancer: Balancer
    validate: Callable[[np.ndarray], float] | None
    mixer: Mixer | None = None


def tasks_of(fit: Fit, params: NetworkParams) -> Tasks:
    if isinstance(params, MultiTaskParams):
        return _several(fit, params)
    assert isinstance(params, NeuralParams)
    loss: RankingLoss | Mixer
    judge: Callable[[np.ndarray], float] | None
    mixer, options, metric = None, params.loss_options, params.stopping_metric
    if params.tradeoff:
        loss = mixer = Mixer(params.tradeoff, fit, params.loss, options, metric, _MULTIPLIER_STEP)
        judge = None if fit.valid is None else mixer.validate
    else:
        loss, judge = fit.loss(RELEVANCE, params.loss, options), fit.judge(RELEVANCE, metric)
    return Tasks([loss], Balancer([1.0], 1), judge and (lambda scores: judge(scores[:, 0])), mixer)


def _several(fit: Fit, params: MultiTaskParams) -> Tasks:
    names, given = params.label_names, params.task_weights or {}
    for name in () if isinstance(given, str) else set(given) - set(names):
        raise RerankError(f'task_weights: no task is named "{name}". {suggest(name, names)}')
    weights = [1.0 if isinstance(given, str) else given.get(name, 1.0) for name in names]
    losses: list[RankingLoss | Mixer] = []
    judges: list[tuple[int, Judge]] = []
    for head, name in enumerate(names):
        gains = fit.gains(name)
        if len(np.unique(gains[0][~np.isnan(gains[0])])) < 2:
            raise nothing_to_learn(name)
        losses.append(fit.loss(name, params.loss or _suited_loss(fit, gains[0]), params.loss_options))
        if (
            fit.valid
            and weights[head]
            and (judge := Judge(fit.valid, gains[1], params.stopping_metric)).can_tell
        ):
            judges.append((head, judge))
    if not any(weights):
        raise RerankError("task_weights: give some task a weight above 0.")
    if fit.valid and not judges:
        raise nothing_to_validate()

    def validate(scores: np.ndarray) -> float:
        """A task that is measured on few queries has less say, since its value is mostly noise."""
        shares = [weights[head] * judge.n_queries**0.5 for head, judge in judges]
        return float(np.average([judge(scores[:, head]) for head, judge in judges], weights=shares))

    balancer = Balancer(given if isinstance(given, str) else weights, len(names))
    return Tasks(losses, balancer, validate if fit.valid else None)


def _suited_loss(fit: Fit, gains: np.ndarray) -> LossName:
    """Where most labels have no different one in their list, a ranking loss would leave them unread."""
    is_compared = np.repeat(fit.train.varies(gains), fit.train.sizes)[~np.isnan(gains)]
    return "lambdarank" if is_compared.mean() >= 0.5 else "pointwise"
