"""The keys of a run, their types and their ranges. The defaults are in conf/config.yaml."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import InitVar, dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import OmegaConf

from sg.errors import UsageError, unknown
from sg.limits import MAX_DELAY

Node = dict[str, Any]

# Groups whose node is a `_target_` with its arguments.
COMPONENTS = ("data", "model", "method", "predictor", "optim", "executor", "logger")
GROUPS = (*COMPONENTS, "injection")
CUT_RULES = ("after", "every", "stages")
BUILT_IN_METRICS = ("loss", "error", "perplexity", "bits_per_character", "bits_per_token", "bits_per_word")


@dataclass
class Injection:
    tied: str
    skips: bool
    count_predictors: bool
    after: list[str] | None = None
    every: int | None = None
    stages: int | None = None


@dataclass
class ScheduleSettings:
    delay: int
    free_running: bool
    replay: str | None


@dataclass
class Train:
    steps: int
    batch_size: int
    clip: float | None
    accumulate: int
    codec: str | None
    shard: bool | None
    precision: str
    kernels: str
    log_every: int
    eval_every: int
    select_by: str | None
    patience: int | None
    diagnose_every: int
    checkpoint_every: int
    trace: bool

    @property
    def criterion(self) -> str | None:
        """What chooses the best step. Early stopping needs one."""
        return self.select_by or ("auto" if self.patience else None)


@dataclass
class RateSchedule:
    kind: str
    horizon: int | None
    warmup: int
    drops: list[float]
    factor: float


@dataclass(frozen=True)
class Command:
    """What a config was composed from, so that it can be composed again with a stored run's defaults."""

    overrides: tuple[str, ...]
    config_dir: Path | None
    revision: int


@dataclass
class Config:
    seed: int
    device: str
    out_dir: str | None
    data: Node
    model: Node
    method: Node
    predictor: Node
    predictor_at: Node
    injection: Injection
    schedule: ScheduleSettings
    train: Train
    optim: Node
    groups: Node
    lr_schedule: RateSchedule
    loss: Any
    metrics: Node
    executor: Node
    logger: Node
    if TYPE_CHECKING:  # mypy does not let an InitVar be an attribute
        command: Command | None = None
    else:
        command: InitVar[Command | None] = None  # no setting: `replace` keeps it, and `asdict` leaves it out

        def __post_init__(self, command: Command | None) -> None:
            self.command = command


RANGES = {
    "schedule.delay": (0, MAX_DELAY),
    "injection.every": (1, math.inf),
    "injection.stages": (1, math.inf),
    "train.steps": (1, math.inf),
    "train.batch_size": (1, math.inf),
    "train.accumulate": (1, math.inf),
    "train.log_every": (1, math.inf),
    "train.eval_every": (0, math.inf),
    "train.patience": (1, math.inf),
    "train.diagnose_every": (0, math.inf),
    "train.checkpoint_every": (0, math.inf),
    "lr_schedule.horizon": (1, math.inf),
    "lr_schedule.warmup": (0, math.inf),
    "lr_schedule.drops": (0, 1),
    "lr_schedule.factor": (0, 1),
}
CHOICES = {
    "train.precision": ("fp32", "bf16"),
    "train.kernels": ("auto", "default", "onednn"),
    "lr_schedule.kind": ("constant", "step", "cosine"),
}


def flatten(node: Mapping[Any, Any], prefix: str = "") -> Node:
    """Nested mappings as one mapping with dotted keys."""
    flat = {}
    for key, value in node.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def to_config(values: Node, command: Command | None = None) -> Config:
    """Check plain values against the schema."""
    arguments = flatten({group: values[group] for group in COMPONENTS if group in values})
    _check_keys(Config, values, "", [*_keys(Config), *arguments])
    if isinstance(values["injection"].get("after"), str | int):
        values["injection"]["after"] = [values["injection"]["after"]]
    typed = OmegaConf.merge(OmegaConf.structured(Config), values)
    config = OmegaConf.to_object(typed)
    assert isinstance(config, Config)
    for key, choices in CHOICES.items():
        if (choice := OmegaConf.select(typed, key)) not in choices:
            raise unknown(key, choice, choices)
    for key, (low, high) in RANGES.items():
        value = OmegaConf.select(typed, key)
        for number in value if OmegaConf.is_list(value) else [value]:
            if number is not None and not low <= number <= high:
                limit = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise UsageError(f"{key} must be {limit}, not {number}.")
    if sum(getattr(config.injection, rule) is not None for rule in CUT_RULES) != 1:
        raise UsageError("Set exactly one of injection.after, injection.every and injection.stages.")
    if taken := [name for name in config.metrics if name in BUILT_IN_METRICS]:
        raise UsageError(f"metrics.{taken[0]} has the name of a built-in metric. Give it another.")
    _check_selection(config)
    if config.out_dir == "":
        raise UsageError("out_dir is empty. Name a folder, or leave it out to get a new one.")
    return replace(config, command=command)


def _check_selection(config: Config) -> None:
    train = config.train
    if train.patience and not train.eval_every:
        raise UsageError("train.patience counts validations, so train.eval_every must be above 0.")
    own = [f"val_{name}" for name in config.metrics]
    if train.select_by in own:
        raise UsageError(
            f"Say which way is better: train.select_by=max:{train.select_by} or min:{train.select_by}."
        )
    built_in = [f"val_{name}" for name in BUILT_IN_METRICS]
    valid = ["auto", *built_in, *(f"{way}:{name}" for name in (*own, *built_in) for way in ("min", "max"))]
    if train.select_by is not None and train.select_by not in valid:
        raise unknown("train.select_by", train.select_by, [*valid, "null"])


def _keys(schema: Any, prefix: str = "") -> Iterator[str]:
    for field in fields(schema):
        yield prefix + field.name
        if is_dataclass(field.type):
            yield from _keys(field.type, f"{field.name}.")


def _check_keys(schema: Any, values: Node, prefix: str, suggestions: list[str]) -> None:
    types = {field.name: field.type for field in fields(schema)}
    for key, value in values.items():
        name = f"{prefix}{key}"
        if "." in str(key):
            raise UsageError(f"A file cannot hold the dotted key '{name}'. Nest it, one level for each part.")
        if key not in types:
            leaf = next(iter(flatten({name: value})), name)
            if meant := [valid for valid in suggestions if valid.endswith(f".{key}")]:
                raise UsageError(f"Unknown key '{leaf}'. Did you mean: {', '.join(meant)}?")
            raise unknown("key", leaf, [*suggestions, "experiment", "defaults"])
        if (is_dataclass(types[key]) or types[key] == Node) and not isinstance(value, dict):
            raise UsageError(f"'{name}' is a section and needs keys under it, not the value {value!r}.")
        if is_dataclass(types[key]):
            _check_keys(types[key], value, f"{name}.", suggestions)
