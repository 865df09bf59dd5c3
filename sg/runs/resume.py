"""Whether a config may continue the run that a folder holds."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from sg.errors import UsageError
from sg.runs.config.schema import Config, flatten

# Keys, or whole sections, that leave the trained weights as they are.
FREE_TO_CHANGE = (
    "out_dir",
    "executor",
    "logger",
    "train.checkpoint_every",
    "train.log_every",
    "train.eval_every",
    "train.diagnose_every",
    "train.trace",
)
# Arguments anywhere under `data` that say where it is and how it is fetched. Its fingerprint stands for them.
DATA_ACCESS = ("root", "path", "mirror", "timeout", "num_workers")


def with_choices(config: Config, *, kernels: str, horizon: int) -> Config:
    """Fill in what the config leaves open."""
    train, rates = config.train, config.lr_schedule
    return replace(
        config,
        train=replace(train, kernels=kernels) if train.kernels == "auto" else train,
        lr_schedule=replace(rates, horizon=horizon) if rates.horizon is None else rates,
    )


def continuing(config: Config, record: dict[str, Any], folder: Path) -> Config:
    """The config with the recorded run's choices, unless it would give other results."""
    recorded = flatten(record["config"])
    config = with_choices(config, kernels=recorded["train.kernels"], horizon=recorded["lr_schedule.horizon"])
    wanted = flatten(json.loads(json.dumps(asdict(config))))
    wanted["train.steps"] = min(wanted["train.steps"], recorded["train.steps"])
    if lines := differences(recorded, wanted, "the run", "this config"):
        heading = f"{folder} holds a run with other settings. Restore them, or choose another out_dir."
        raise UsageError("\n".join([heading, *lines]))
    return config


def differences(
    first: dict[str, Any], second: dict[str, Any], first_name: str, second_name: str
) -> list[str]:
    """A line for each key of two flattened configs that would make their results differ."""
    first, second = (values | {"device": values["device"].partition(":")[0]} for values in (first, second))
    return [
        f"  {key}: {first_name} has {first.get(key, 'nothing')}, {second_name} {second.get(key, 'nothing')}"
        for key in first | second
        if first.get(key) != second.get(key) and _changes_results(key)
    ]


def require_same_data(fingerprint: str, record: dict[str, Any], folder: Path) -> None:
    if fingerprint != record["data_fingerprint"]:
        raise UsageError(
            f"{folder} holds a run on other data: the contents of 'data' have changed. "
            "Restore the data, or choose another out_dir."
        )


def _changes_results(key: str) -> bool:
    if key.startswith("data."):
        return key.rpartition(".")[2] not in DATA_ACCESS
    return not any(f"{key}.".startswith(f"{free}.") for free in FREE_TO_CHANGE)
