"""The `experiment` and `events` sections of rerank.yaml."""

import itertools
import re
import zoneinfo
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, SecretStr, Tag, model_validator

from rerank_server.core.cluster_settings import OpenSearchConfig
from rerank_server.core.errors import suggest
from rerank_server.core.settings import DAY_MS, Milliseconds, Name, Section, Weights
from rerank_server.core.weights import RELEVANCE, check_weights, spell_weights
from rerank_server.experiments.store import SECRET_CHARACTERS

USER_HISTORY = "user.history"
MAX_CHOICES, MAX_SIGNALS = 32, 8

Metric = Literal["reward", "ctr@1", "ctr@5", "conversion", "reciprocal_rank", "session_depth", "retention"]
Action = Literal["impression", "click", "cart", "purchase", "dwell"]
Reward = Annotated[
    dict[
        Literal["click", "reciprocal_rank", "dwell", "cart", "purchase"],
        Annotated[float, Field(ge=0, allow_inf_nan=False)],
    ],
    AfterValidator(check_weights),
]


def _as_texts(written: Any) -> Any:
    """A request's context spells booleans as JSON does."""
    values = written if isinstance(written, list) else [written]
    return [str(value).lower() if isinstance(value, bool) else value for value in values]


_Value = str | float | bool
Condition = Annotated[
    list[str], Field(min_length=1), BeforeValidator(_as_texts, json_schema_input_type=_Value | list[_Value])
]


def _known_zone(name: str) -> str:
    try:
        zoneinfo.ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError("expected a time zone such as Europe/Paris") from None
    return name


def _index_prefix(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,199}", name):
        raise ValueError(
            "expected lower-case letters, digits, dots, dashes and underscores, as in rerank-log"
        )
    return name


def _not_a_cluster(path: Path) -> Path:
    if str(path).lower() == "opensearch" or str(path).startswith(("http:", "https:")):
        raise ValueError("a text names a SQLite file. For OpenSearch, write {index: rerank-log}")
    return path


class SharedStoreConfig(OpenSearchConfig):
    """A log in OpenSearch. Without a `url`, it is on the config's cluster and has its credentials."""

    index: Annotated[str, AfterValidator(_index_prefix)] = Field(description="Begins its indexes' names.")
    shards: int = Field(1, ge=1, le=1024, description="Of each day's indexes.")
    spool: Path | None = Field(None, description="A file on a local disk; INDEX.spool by default.")
    max_spool_mb: float = Field(1000, ge=0.1, le=10**8)
    dead_after: Milliseconds = Field(30_000, description="How long the others wait for a silent replica.")
    key: SecretStr | None = Field(None, description="Hides users' ids. By default the cluster keeps one.")

    @model_validator(mode="after")
    def _is_safe(self) -> Self:
        if self.key is not None and len(self.key) < SECRET_CHARACTERS:
            raise ValueError(f"`key` needs at least {SECRET_CHARACTERS} characters")
        if self.dead_after < 2000:
            raise ValueError("`dead_after` must be at least 2s, since replicas report once a second")
        return self

    def cluster(self, default: OpenSearchConfig | None) -> OpenSearchConfig:
        """One cluster's credentials are never sent to another."""
        if "url" in self.model_fields_set or not default:
            return self
        own = self.model_fields_set & set(OpenSearchConfig.model_fields)
        return default.model_copy(update={key: getattr(self, key) for key in own})


AnyStore = Annotated[
    Annotated[Path, AfterValidator(_not_a_cluster), Tag("<path>")]
    | Annotated[SharedStoreConfig, Tag("<url>")],
    Discriminator(lambda value: "<url>" if isinstance(value, dict | SharedStoreConfig) else "<path>"),
]


class EventsConfig(Section):
    store: AnyStore = Field(Path("events.db"), description="A SQLite file, or indexes that replicas share.")
    retention: Milliseconds = 90 * DAY_MS
    reward: Reward = Field({"click": 1.0, "reciprocal_rank": 1.0}, description="What a search is worth.")
    long_dwell: Milliseconds = Field(30_000, description="The least dwell time that earns `reward.dwell`.")
    max_delay: Milliseconds = Field(DAY_MS, description="Reports leave out events later than this.")
    actions: dict[str, Action] = Field({}, description="What your own action names mean.")
    ubi_index: str | None = Field(None, min_length=1, description="An index of UBI events to follow.")
    ubi_poll_every: Milliseconds = 10_000


class Rule(Section):
    when: dict[str, Condition]
    weights: Weights

    @model_validator(mode="after")
    def _needs_no_learner(self) -> Self:
        if USER_HISTORY in self.when:
            raise ValueError(f"only a bandit knows {USER_HISTORY}. Send a rule's facts in the context")
        return self


class ContextualConfig(Section):
    rules: list[Rule] = Field([], description="The first whose conditions all hold gives the weights.")
    model: Path | None = Field(None, description="A weight model, for searches that no rule matches.")

    @model_validator(mode="after")
    def _is_not_empty(self) -> Self:
        if not (self.rules or self.model):
            raise ValueError("give `rules`, a `model`, or both")
        return self


class BanditConfig(Section):
    context: list[str] = Field([], max_length=MAX_SIGNALS)
    choices: dict[Name, Weights] | None = Field(None, min_length=2, max_length=MAX_CHOICES)
    reward_window: Milliseconds = Field(600_000, description="How long a search waits for its events.")
    update_every: Milliseconds = 60_000
    floor: float = Field(
        0.02, gt=0, le=1, description="The share of searches spread evenly over the choices."
    )
    half_life: Milliseconds = Field(14 * DAY_MS, description="The age at which evidence counts half.")
    trust_anonymous: bool = Field(False, description="Always learn from searches without a user id.")

    @model_validator(mode="after")
    def _has_distinct_parts(self) -> Self:
        spellings = [spell_weights(weights) for weights in (self.choices or {}).values()]
        if len(set(spellings)) < len(spellings) or len(set(self.context)) < len(self.context):
            raise ValueError("two choices have the same weights, or `context` has a key twice")
        return self

    def choices_over(self, objectives: Sequence[str]) -> dict[str, dict[str, float]]:
        return self.choices or default_choices(objectives)


def default_choices(objectives: Sequence[str]) -> dict[str, dict[str, float]]:
    """Return relevance alone, with each other objective at three strengths, and with each pair of them."""
    others = [name for name in objectives if name != RELEVANCE]
    grid = [{RELEVANCE: 1.0}]
    grid += [{RELEVANCE: 1 - share, name: share} for share in (0.25, 0.5, 0.75) for name in others]
    grid += [{RELEVANCE: 0.4, one: 0.3, other: 0.3} for one, other in itertools.combinations(others, 2)]
    return {spell_weights(weights): weights for weights in grid[:MAX_CHOICES]}


class ArmConfig(Section):
    share: float = Field(ge=0, le=1)
    model: Name | None = Field(None, description="The config's first model by default.")
    weights: Weights | None = Field(None, description="With `contextual`, for searches that it leaves open.")
    contextual: ContextualConfig | None = None
    bandit: BanditConfig | None = None
    interleave: tuple[Name, Name] | None = Field(None, description="Two other arms, mixed in one list.")

    @model_validator(mode="after")
    def _has_one_policy(self) -> Self:
        if sum(map(bool, (self.weights or self.contextual, self.bandit, self.interleave))) > 1:
            raise ValueError("give only one of `weights` or `contextual`, `bandit`, and `interleave`")
        if self.interleave and self.model:
            raise ValueError("an interleaving arm uses its two arms' models. Remove `model`")
        return self

    def written_weights(self) -> Iterator[tuple[str, dict[str, float]]]:
        """Yield all the weights in this arm, each after its key."""
        if self.weights:
            yield "weights", self.weights
        for at, rule in enumerate(self.contextual.rules if self.contextual else ()):
            yield f"contextual.rules.{at}.weights", rule.weights
        for name, weights in (self.bandit.choices or {}).items() if self.bandit else ():
            yield f"bandit.choices.{name}", weights


def _whole_traffic(arms: dict[str, ArmConfig]) -> dict[str, ArmConfig]:
    if abs((total := sum(arm.share for arm in arms.values())) - 1) > 0.002:
        raise ValueError(f"the shares add up to {total:g}; expected 1. Change an arm's `share`")
    plain = [name for name, arm in arms.items() if not (arm.bandit or arm.interleave)]
    for name, arm in arms.items():
        if arm.interleave and (len(set(arm.interleave)) < 2 or not set(arm.interleave) <= set(plain)):
            raise ValueError(f"{name}.interleave must name two fixed or contextual arms: {', '.join(plain)}")
    return arms


class ExperimentConfig(Section):
    name: Name = Field(description="Seeds the assignment. A new name starts a new experiment.")
    arms: Annotated[dict[Name, ArmConfig], Field(max_length=64), AfterValidator(_whole_traffic)]
    baseline: Name | None = Field(None, description="The first arm by default.")
    metric: Metric = Field("reward", description="What the verdict goes by.")
    anonymous: Literal["split", "leave_out"] = Field("split", description="For searches without a user id.")
    retraining: Literal["new_phase", "same_phase"] = Field("new_phase", description="What a new model does.")
    time_zone: Annotated[str, AfterValidator(_known_zone)] | None = Field(None, description="UTC by default.")

    @model_validator(mode="after")
    def _has_its_baseline(self) -> Self:
        if self.baseline not in (None, *self.arms):
            raise ValueError(f"the baseline is no arm. {suggest(str(self.baseline), self.arms)[:-1]}")
        return self
