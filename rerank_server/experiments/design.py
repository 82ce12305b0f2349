"""All that decides what an experiment's users see. A change to any of it starts a phase."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
from pydantic import BaseModel

from rerank_server.experiments.arms import Arm
from rerank_server.experiments.assignment import stable_hash
from rerank_server.experiments.policies import ContextualPolicy
from rerank_server.experiments.settings import ExperimentConfig


def describe_design(
    config: ExperimentConfig,
    arms: Mapping[str, Arm],
    versions: Mapping[str, str],
    sections: Mapping[str, Any],
) -> dict[str, str]:
    """Return a hash for each part, shares apart, under its key in the config.

    Args:
        versions: By model.
        sections: The other parts of the config that the arms depend on.
    """
    parts = {**sections, "experiment.time_zone": config.time_zone, "experiment.anonymous": config.anonymous}
    # An arm that only a tester can reach may change freely.
    served = [each for name, arm in arms.items() if config.arms[name].share for each in (arm, *arm.teams)]
    for arm in served:
        key = f"experiment.arms.{arm.name}"
        parts[key] = [arm.model, config.arms[arm.name].model_copy(update={"share": 0, "model": None})]
        if config.retraining == "new_phase":
            parts[f"models.{arm.model}"] = versions[arm.model]
            if isinstance(arm.policy, ContextualPolicy) and arm.policy.model:
                parts[f"{key}.contextual.model"] = msgspec.structs.replace(arm.policy.model, facts={})
    return {
        key: f"{stable_hash(json.dumps(part, default=_as_json, sort_keys=True)):x}"
        for key, part in parts.items()
    }


def _as_json(part: Any) -> Any:
    """Settings at their defaults are left out, so that an upgrade starts no phase."""
    if isinstance(part, BaseModel):
        return part.model_dump(mode="json", exclude_defaults=True)
    return msgspec.to_builtins(part)
