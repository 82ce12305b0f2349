"""`rerank train`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from rerank_cli.commands.data import DEFAULT_DATA, DataOptions
from rerank_cli.commands.evaluate import print_metrics
from rerank_cli.output import JsonFlag, note, print_json, progress_bar, say
from rerank_server.core.errors import RerankError, suggest

if TYPE_CHECKING:
    from rerank_server.core.model import Model
    from rerank_trainer.holdout import Parts
    from rerank_trainer.lambdamart.params import Params


@Parameter(name="*", group="LambdaMART (the defaults follow the data's size)")
@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of `LambdaMARTRanker`.

    Attributes:
        n_estimators: Number of trees; with validation queries, the most.
        learning_rate: Share of each tree's step that is taken.
        max_leaves: Most leaves in a tree.
        max_depth: Most splits above a leaf.
        min_samples_leaf: Fewest rows in a leaf.
        l2: Shrinks the values of small leaves.
        subsample: Share of the queries that each tree learns from.
        max_features: Share of the features that each split tries.
        n_thresholds: About how many thresholds a split tries for a feature.
        max_bins: Most bins of a feature.
        noise: Deviation of the noise that shuffles ranks before lambdas are taken.
        objective: ndcg, err or map, with or without a cutoff such as @10.
        gain: exponential, linear, or a table such as "0=0,1=1,2=10".
        monotone: Features that may only raise or only lower a score, as in "rating=1,price=-1".
        patience: Trees without a better validation metric, before stopping.
        random_state: The seed.
    """

    n_estimators: int | None = None
    learning_rate: float | None = None
    max_leaves: int | None = None
    max_depth: int | None = None
    min_samples_leaf: int | None = None
    l2: float | None = None
    subsample: float | None = None
    max_features: float | None = None
    n_thresholds: int | None = None
    max_bins: int | None = None
    noise: float | None = None
    objective: str | None = None
    gain: str | None = None
    monotone: str | None = None
    patience: int | None = None
    random_state: Annotated[int | None, Parameter(alias="--seed")] = None

    def params(self) -> "Params":
        from rerank_trainer.datasets.gains import parse_gain
        from rerank_trainer.lambdamart.params import Params

        pairs = [pair.strip().partition("=") for pair in self.monotone.split(",")] if self.monotone else []
        signs = {
            name.strip(): {"1": 1, "+1": 1, "-1": -1, "0": 0}.get(sign.strip()) for name, _, sign in pairs
        }
        return Params.checked(**{**vars(self), "gain": parse_gain(self.gain), "monotone": signs or None})


DEFAULT_SETTINGS = Settings()


def train(
    *,
    out: Path | None = None,
    source: DataOptions = DEFAULT_DATA,
    valid: Path | None = None,
    test_share: float | None = None,
    categorical: Annotated[list[str] | None, Parameter(negative="", consume_multiple=True)] = None,
    init_model: Path | None = None,
    n_jobs: Annotated[int | None, Parameter(alias="--threads")] = None,
    settings: Settings = DEFAULT_SETTINGS,
    json: JsonFlag = False,
) -> None:
    """Train LambdaMART, and measure it on held-out queries. After Ctrl-C, the same command resumes.

    Args:
        out: The model's folder; by default the config's first model.
        valid: A feature file of other queries, to stop early on.
        test_share: Share of the queries to keep out of training: 0.2 of judgments, 0 of other tools' files.
        categorical: Columns of a feature file that hold category numbers.
        init_model: A model to add trees to.
        n_jobs: Threads. The model is the same with any number.
    """
    from rerank_server.core.model_store import check_replaceable, load_model
    from rerank_trainer.holdout import divide

    if out is None:
        if not source.config.exists() or not (config := source.load_config()).models:
            raise RerankError("Name the model's folder with --out, or under `models` in the config.")
        out = config.resolve(next(iter(config.models.values())))
    check_replaceable(out)
    params, start = settings.params(), load_model(init_model) if init_model else None
    dataset, account = source.load()
    for name in set(categorical or ()) - set(dataset.feature_names):
        raise RerankError(
            f'--categorical: no feature is named "{name}". {suggest(name, dataset.feature_names)}'
        )
    dataset = replace(dataset, categorical=tuple(dict.fromkeys([*dataset.categorical, *(categorical or ())])))
    parts = divide(dataset, test_share, params.random_state)
    if valid:
        parts = parts._replace(valid=source.read_features(valid))
    model = train_and_save(parts, params, out, n_jobs=n_jobs, init_model=start)

    facts = model.facts
    if json:
        print_json(
            {
                **account,
                "out": str(out),
                "n_trees": model.forest.n_trees,
                "gain": facts["gain"],
                "metrics": facts["metrics"],
            }
        )
        return
    say(f"Saved {model.forest.n_trees:,} trees to {out}. Gain: {facts['gain']}.")
    for metric, value in facts["metrics"].get("validation", {}).items():
        say(f"Validation {metric}, on which training stopped: {value:.4f}")
    if test := facts["metrics"].get("test"):
        say(f"On {test['n_queries']:,} held-out queries:")
        print_metrics(test["rankers"])


def train_and_save(parts: "Parts", params: "Params", out: Path, **options: Any) -> "Model":
    from rerank_server.core.model_store import save_model
    from rerank_trainer.holdout import measure_held_out
    from rerank_trainer.lambdamart.training import RunOptions, train_lambdamart

    checkpoint = out.resolve().with_name(f"{out.resolve().name}.checkpoint")
    try:
        with progress_bar("Growing trees", params.n_estimators) as advance:
            model = train_lambdamart(
                parts.train,
                parts.valid,
                params,
                RunOptions(checkpoint=checkpoint, progress=advance, **options),
            )
    except KeyboardInterrupt:
        if checkpoint.exists():
            note(f"Interrupted. The same command resumes from {checkpoint}.")
        raise
    if parts.test and (measured := measure_held_out(parts.test, model)):
        model.facts["metrics"]["test"] = measured
    save_model(model, out)
    return model
