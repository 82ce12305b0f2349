"""A blend of LambdaMART and a network, weighed on queries that neither learned from."""

from typing import Any, ClassVar, Self

import numpy as np
from pydantic import Field

from rerank_server.core.blend import BlendModel
from rerank_server.core.errors import RerankError
from rerank_server.core.model import Model
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.effects import mean_effects
from rerank_trainer.evaluation.judge import Judge
from rerank_trainer.evaluation.offline import score_rows
from rerank_trainer.fitting import Fit, RunOptions
from rerank_trainer.lambdamart.params import Params
from rerank_trainer.learners import train_model
from rerank_trainer.neural.params import NeuralParams
from rerank_trainer.settings import LearnerParams
from rerank_trainer.tradeoffs.settings import RELEVANCE

_SHARES = np.linspace(0, 1, 11)
# Before any evidence, the network's best share is taken to lie about this far from a half.
_PRIOR_SPREAD = 0.25


class HybridParams(Params, NeuralParams):
    """The settings of both parents. `learning_rate` and `patience` are the trees'."""

    method: ClassVar = "hybrid"
    title: ClassVar = "Hybrid"
    unit: ClassVar = "rounds"
    steps: ClassVar = NeuralParams.steps | Params.steps

    network_learning_rate: float | None = Field(None, gt=0)
    tradeoff: None = None

    @property
    def parents(self) -> tuple[Params, NeuralParams]:
        given = dict(self)
        trees = Params(**{name: given[name] for name in Params.model_fields})
        given |= {"learning_rate": self.network_learning_rate, "patience": None}
        return trees, NeuralParams(**{name: given[name] for name in NeuralParams.model_fields})

    def resolved(self, n_rows: int, n_queries: int) -> Self:
        trees, network = (dict(each.resolved(n_rows, n_queries)) for each in self.parents)
        defaults: dict[str, Any] = network | trees | {"network_learning_rate": network["learning_rate"]}
        # Each parent keeps its own default for these.
        return self._with_defaults(defaults | {"objective": None, "epochs": None})

    def best_round(self, history: list[float]) -> int:
        return LearnerParams.best_round(self, history)


def train_hybrid(
    train: RankingDataset,
    valid: RankingDataset | None,
    params: HybridParams,
    options: RunOptions | None = None,
) -> BlendModel:
    """Without `valid`, a trial pair sets the weights on held-out queries, and the last learns from all."""
    fit = Fit.of(train, valid, params, options)
    if fit.options.init_model:
        raise RerankError("A hybrid cannot go on from another model. Train it from the start.")
    trial = fit.with_validation(params.random_state)
    settings = list[LearnerParams](params.parents)
    parents = [train_model(trial.train, trial.valid, each, options) for each in settings]
    share, history = 0.5, []
    if trial.valid and (judge := trial.judge(RELEVANCE, params.stopping_metric)):
        trees, network = (_scaled(parent, trial.valid)[1] for parent in parents)
        share = _network_share(trees, network, judge)
        history = [judge((1 - share) * trees + share * network)]
    if trial.valid is not fit.valid:
        # Resolved first, since a count of trees would itself change the other defaults.
        tried = settings[0].resolved(trial.train.n_rows, trial.train.n_queries)
        settings[0] = tried.model_copy(update={"n_estimators": parents[0].facts["kept"]["trees"]})
        parents = [train_model(fit.train, None, each, options) for each in settings]
    sample = fit.valid or fit.train
    parts = [
        (weight * _scaled(parent, sample)[0], parent)
        for weight, parent in zip((1 - share, share), parents, strict=True)
    ]
    facts = fit.facts(params.resolved(train.n_rows, train.n_queries), history, 1)
    facts |= {"kept": parents[0].facts["kept"] | parents[1].facts["kept"], "network_share": share}
    model = BlendModel(parts, fit.features, facts)
    model.facts["effects"] = mean_effects(model, fit.train)
    return model


def _scaled(model: Model, dataset: RankingDataset) -> tuple[float, np.ndarray]:
    """Return the factor that gives scores a spread of 1 within lists, and the scores times it."""
    scores = score_rows(dataset, model).astype(np.float64)
    means = np.add.reduceat(scores, dataset.offsets[:-1]) / dataset.sizes
    factor = 1 / (float(np.std(scores - np.repeat(means, dataset.sizes))) or 1)
    return factor, factor * scores


def _network_share(trees: np.ndarray, network: np.ndarray, judge: Judge) -> float:
    """Average the shares, each by the chance that it is the best. The very best would follow the noise."""
    values = np.array([judge.by_query((1 - share) * trees + share * network) for share in _SHARES])
    best = max(values, key=lambda each: judge.mean_and_error(each)[0])
    deficits, errors = np.array([judge.mean_and_error(best - each) for each in values]).T
    log_odds = -((deficits / max(errors.mean(), 1e-9)) ** 2) / 2 - ((_SHARES - 0.5) / _PRIOR_SPREAD) ** 2 / 2
    return round(float(np.average(_SHARES, weights=np.exp(log_odds))), 3)
