"""The learners' settings as flags."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from rerank_server.core.errors import RerankError

if TYPE_CHECKING:
    from rerank_trainer.settings import LearnerParams


@Parameter(name="*", group="Trees (the defaults follow the data's size)")
@dataclass(frozen=True, kw_only=True)
class TreeSettings:
    """The settings of `LambdaMARTRanker`.

    Attributes:
        n_estimators: Number of trees; with validation queries, the most.
        max_leaves: Most leaves in a tree.
        max_depth: Most splits above a leaf.
        min_samples_leaf: Fewest rows in a leaf.
        l2: Shrinks the values of small leaves.
        subsample: Share of the queries that each tree learns from.
        max_features: Share of the features that each split tries.
        n_thresholds: About how many thresholds a split tries for a feature.
        max_bins: Most bins of a feature.
        monotone: Features that may only raise or only lower a score, as in "rating=1,price=-1".
    """

    n_estimators: int | None = None
    max_leaves: int | None = None
    max_depth: int | None = None
    min_samples_leaf: int | None = None
    l2: float | None = None
    subsample: float | None = None
    max_features: float | None = None
    n_thresholds: int | None = None
    max_bins: int | None = None
    monotone: str | None = None


@Parameter(name="*", group="Networks")
@dataclass(frozen=True, kw_only=True)
class NetworkSettings:
    """The settings of `NeuralRanker` and `MultiTaskRanker`.

    Attributes:
        loss: lambdarank, ranknet, ranknet_l, listnet, listmle, hinge, irsvm or pointwise.
        hidden: Widths of the layers, as in "64,32"; "none" for a linear model.
        attention: Let each document's score depend on the others in its list.
        input_transform: quantile, piecewise, log1p or standard.
        noise: Deviation of the noise added to the inputs in training.
        weight_decay: Shrinks the weights.
        max_grad_norm: Longer gradients are cut to this length.
        batch_queries: Queries in a step.
        epochs: Passes over the data; with validation queries, the most.
        top_k: How many ranks ListNet or ListMLE explains.
        pointwise_weight: The pointwise part's share of ranknet_l.
        tasks: A multi-task model's heads, as in "relevance,click"; by default all label columns.
        task_weights: uncertainty, gradnorm, or a table such as "relevance=2,click=1".
        network_learning_rate: Of a hybrid's network.
        device: cpu, cuda or another of torch's; by default a GPU if there is one.
    """

    loss: str | None = None
    hidden: str | None = None
    attention: Annotated[bool | None, Parameter(negative="")] = None
    input_transform: str | None = None
    noise: float | None = None
    weight_decay: float | None = None
    max_grad_norm: float | None = None
    batch_queries: int | None = None
    epochs: int | None = None
    top_k: int | None = None
    pointwise_weight: float | None = None
    tasks: str | None = None
    task_weights: str | None = None
    network_learning_rate: float | None = None
    device: str | None = None


@Parameter(name="*", group="Method")
@dataclass(frozen=True, kw_only=True)
class Settings:
    """What is learned, and how.

    Attributes:
        method: The kind of model.
        objective: ndcg, err or map, with or without a cutoff such as @10.
        tradeoff: Several objectives in one score: "mix:relevance=0.7,click=0.3", "pareto:relevance,click",
            "at_least:click=0.6" or "tiers:click=3,relevance=10".
        gain: exponential, linear, or a table such as "0=0,1=1,2=10".
        learning_rate: The size of each step.
        patience: Trees or epochs without a better validation metric, before stopping.
        random_state: The seed.
    """

    method: Literal["lambdamart", "neural", "multitask", "hybrid", "rankboost"] = "lambdamart"
    objective: str | None = None
    tradeoff: str | None = None
    gain: str | None = None
    learning_rate: float | None = None
    patience: int | None = None
    random_state: Annotated[int | None, Parameter(alias="--seed")] = None
    trees: TreeSettings = TreeSettings()
    network: NetworkSettings = NetworkSettings()

    def params(self) -> "LearnerParams":
        from rerank_trainer.datasets.gains import parse_gain
        from rerank_trainer.learners import params_class
        from rerank_trainer.tradeoffs.settings import parse_pairs

        flags = vars(self) | vars(self.trees) | vars(self.network) | {"gain": parse_gain(self.gain)}
        given = {name: value for name, value in flags.items() if value is not None}
        del given["method"], given["trees"], given["network"]
        if self.trees.monotone:
            signs = {"1": 1, "+1": 1, "-1": -1, "0": 0}
            given["monotone"] = {
                name: signs.get(sign) for name, sign in parse_pairs(self.trees.monotone).items()
            }
        kind = params_class(self.method)
        for name in given.keys() - kind.model_fields.keys():
            raise RerankError(
                f"--{name.replace('_', '-')} is no setting of {self.method}. Drop it, or change --method."
            )
        return kind.checked(**given)


DEFAULT_SETTINGS = Settings()
