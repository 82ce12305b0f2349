"""An experiment's arms, ready to serve."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rerank_server.experiments.policies import BanditPolicy, ContextualPolicy, FixedPolicy, WeightPolicy
from rerank_server.experiments.settings import ArmConfig
from rerank_server.experiments.signals import Signals
from rerank_server.experiments.weight_model import load_weight_model


@dataclass(frozen=True)
class Arm:
    """An interleaving arm has two `teams`, whose models and policies stand for its own."""

    name: str
    model: str
    policy: WeightPolicy
    teams: tuple["Arm", ...] = ()


def build_arms(
    configs: dict[str, ArmConfig],
    default_model: str,
    objectives: Sequence[str],
    signals: Signals,
    resolve: Callable[[Path], Path],
) -> dict[str, Arm]:
    def policy(config: ArmConfig) -> WeightPolicy:
        if bandit := config.bandit:
            return BanditPolicy(bandit, list(bandit.choices_over(objectives).values()), signals)
        if contextual := config.contextual:
            model = load_weight_model(resolve(contextual.model)) if contextual.model else None
            return ContextualPolicy(contextual.rules, model, config.weights, signals)
        return FixedPolicy(config.weights)

    arms = {name: Arm(name, each.model or default_model, policy(each)) for name, each in configs.items()}
    for name, each in configs.items():
        if each.interleave:
            teams = tuple(arms[team] for team in each.interleave)
            arms[name] = Arm(name, teams[0].model, FixedPolicy(None), teams)
    return arms
