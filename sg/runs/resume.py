"""Whether a config may continue the run that a folder holds."""

import json
import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from sg.errors import UsageError
from sg.runs.config.loader import compose_command
from sg.runs.config.schema import Config, flatten, to_config
from sg.runs.folder import RunFolder
from sg.runs.migrations import ABSENT

log = logging.getLogger(__name__)

# Keys, or whole sections, that leave the trained weights as they are. But see `_changes_results`.
FREE_TO_CHANGE = (
    "out_dir",
    "executor",
    "logger",
    "train.checkpoint_every",
    "train.log_every",
    "train.eval_every",
    "train.diagnose_every",
    "train.trace",
    "train.shard",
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


def with_earlier_defaults(config: Config, revision: int) -> Config:
    """What the config's command gave at that revision. A value set on the config afterwards stays."""
    if config.command is None or config.command.revision == revision:
        return config
    command = replace(config.command, revision=revision)
    now, then = (asdict(compose_command(each)) for each in (config.command, command))
    earlier = to_config(_merged(asdict(config), now, then), command)
    if lines := differences(flatten(asdict(earlier)), flatten(asdict(config)), "the run", "a new run"):
        log.info("\n".join(["The run keeps the defaults that it started with.", *lines]))
    return earlier


def _merged(given: Any, now: Any, then: Any) -> Any:
    """`then`, with what `given` changes in `now`. The arguments of two `_target_`s are never mixed."""
    if given == now:
        return then
    nodes = given, now, then
    if not all(isinstance(node, dict) and node.get("_target_") == given.get("_target_") for node in nodes):
        return given
    merged = {key: _merged(*(node.get(key, ABSENT) for node in nodes)) for key in given | then}
    return {key: value for key, value in merged.items() if value is not ABSENT}


def continuing(config: Config, record: dict[str, Any], folder: Path) -> Config:
    """The config with the recorded run's choices, unless it would give other results."""
    recorded = flatten(record["config"])
    steps, run = config.train.steps, RunFolder(folder)
    reached, finishes = max(run.checkpoints(), default=0), run.finishes()
    # A new run of fewer steps than the horizon would have had another schedule.
    nearest = max(reached, 0 if config.lr_schedule.horizon else recorded["lr_schedule.horizon"])
    config = with_choices(config, kernels=recorded["train.kernels"], horizon=recorded["lr_schedule.horizon"])
    wanted = flatten(json.loads(json.dumps(asdict(config))))
    if steps in finishes or steps >= min(nearest, max(reached, recorded["train.steps"])):
        wanted["train.steps"] = recorded["train.steps"]
    elif steps >= recorded["train.steps"]:  # it went back from an extension that had come further
        recorded["train.steps"] = reached
    if lines := differences(recorded, wanted, "the run", "this config"):
        heading = f"{folder} holds a run with other settings. Restore them, or choose another out_dir."
        if wanted["train.steps"] != recorded["train.steps"]:
            earlier = "".join(f"{each}, or " for each in finishes if each < nearest)
            heading += f" train.steps can be {earlier}at least {nearest}."
        raise UsageError("\n".join([heading, *lines]))
    return config


def differences(
    first: dict[str, Any], second: dict[str, Any], first_name: str, second_name: str
) -> list[str]:
    """A line for each key of two flattened configs that would make their results differ."""
    first, second = (
        {"executor.replicas": 1} | values | {"device": values["device"].partition(":")[0]}
        for values in (first, second)
    )
    return [
        f"  {key}: {first_name} has {first.get(key, 'nothing')}, {second_name} {second.get(key, 'nothing')}"
        for key in first | second
        if first.get(key) != second.get(key) and _changes_results(key, first)
    ]


def require_same_data(fingerprint: str, record: dict[str, Any], folder: Path) -> None:
    if not fingerprint.endswith(record["data_fingerprint"]):  # 0.1.0 stored only the end of a Dataset's
        raise UsageError(
            f"{folder} holds a run on other data: the contents of 'data' have changed. "
            "Restore the data, or choose another out_dir."
        )


def _changes_results(key: str, settings: dict[str, Any]) -> bool:
    if key == "train.eval_every":  # it decides which steps can be the best
        return bool(settings.get("train.select_by") or settings.get("train.patience"))
    if key == "executor.replicas":
        return True
    if key.startswith("data."):
        return key.rpartition(".")[2] not in DATA_ACCESS
    return not any(f"{key}.".startswith(f"{free}.") for free in FREE_TO_CHANGE)
