"""The changes to conf/ since 0.1.0, so that a stored run or sweep keeps the behaviour that it started with.

A revision is the number of entries in `CHANGES`, and a run or a sweep records the one at its first start.
Its stored config is read with today's keys, and its command is composed with the defaults of its revision.

When you edit a file of conf/, append an entry for each key. It names the file, and the key within it:

    Added("config", "train.clip", old=None, new=1.0)     # `old` must behave as runs did without the key
    Added("method/dni", "damping", old=0.0, new=0.0)
    Changed("optim/adam", "lr", old=1e-3, new=3e-4)
    Changed("predictor/mlp", "depth", old=1, new=2, in_python=True)  # its signature's default too
    Changed("config", "defaults.predictor", old="auto", new="critic")
    Changed("experiment/quickstart", "train.clip", old=ABSENT, new=0.5)
    Renamed("model/cnn", "channels", to="width")         # also for each experiment that sets it
    Removed("method/local", "grid", old=4)               # `old` is the behaviour that remains

A new file needs no entry. A key of the schema needs its default in conf/config.yaml. To change what a value
does, add a key whose `old` keeps the former code. Never edit or reorder entries, or reuse a key's name.
tests/runs/test_migrations.py fails until the entries lead from each release's conf/ to today's.
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf

from sg.errors import UsageError
from sg.runs.config.files import BUILT_IN, is_experiment
from sg.runs.config.schema import Node

ABSENT: Any = ...  # the value of a key that a file does not set


@dataclass(frozen=True)
class ConfigEdit:
    file: str
    key: str

    def undo(self, content: Node) -> None:
        """Make the file's content what it was before."""
        raise NotImplementedError

    def upgrade(self, settings: Node) -> None:
        """Give earlier settings the new keys, with the same behaviour. Doing it twice changes nothing."""


@dataclass(frozen=True)
class Changed(ConfigEdit):
    old: Any
    new: Any
    in_python: bool | None = None  # whether the default in the `_target_`'s signature changed with it

    def undo(self, content: Node) -> None:
        _put(content, self.key, self.old)

    def upgrade(self, settings: Node) -> None:
        if self.in_python:  # the user's own file for that target may leave the argument out
            Added(self.file, self.key, self.old, self.new).upgrade(settings)


@dataclass(frozen=True)
class Added(ConfigEdit):
    old: Any
    new: Any

    def undo(self, content: Node) -> None:
        _put(content, self.key, ABSENT)

    def upgrade(self, settings: Node) -> None:
        if value_at(settings, self.key) is ABSENT:
            _put(settings, self.key, self.old)


@dataclass(frozen=True)
class Renamed(ConfigEdit):
    to: str

    def undo(self, content: Node) -> None:
        _move(content, self.to, self.key)

    def upgrade(self, settings: Node) -> None:
        _move(settings, self.key, self.to)


@dataclass(frozen=True)
class Removed(ConfigEdit):
    old: Any

    def undo(self, content: Node) -> None:
        _put(content, self.key, self.old)

    def upgrade(self, settings: Node) -> None:
        # Another value stays, so that its run is refused and does not go on with other behaviour.
        if value_at(settings, self.key) == self.old:
            _put(settings, self.key, ABSENT)


CHANGES: list[ConfigEdit] = [
    *(
        Added(f"data/{file}", key, old=off, new=off)
        for file in ("digits", "mnist", "fashion_mnist", "cifar10", "cifar10_jpeg", "npz", "image_folder")
        for key, off in (("crop", 0), ("flip", False), ("normalize", False))
    ),
    *(
        Added(f"data/{file}", "ignore", old="*", new=None)
        for file in ("npz", "image_folder", "text", "text_stream")
    ),
    Added("data/npz", "task", old="by_dtype", new="auto"),
    Added("data/npz", "channels", old="by_dtype", new="auto"),
    Added("data/image_folder", "background", old=None, new="white"),
    Added("data/image_folder", "bit_depth", old=16, new=None),
    Added("data/dataset", "val_from", old="train", new=None),
    Added("config", "injection.skips", old=False, new=True),
    Added("config", "train.select_by", old=None, new="auto"),
    Added("config", "train.patience", old=None, new=None),
    Changed("experiment/char_dni", "train.select_by", old=ABSENT, new=None),
    Changed("experiment/copy_dni", "train.select_by", old=ABSENT, new=None),
    Changed("experiment/mnist_cdni", "train.select_by", old=ABSENT, new=None),
    Changed("experiment/quickstart", "train.select_by", old=ABSENT, new=None),
    Changed("experiment/repeat_copy_dni", "train.select_by", old=ABSENT, new=None),
    Changed("experiment/rows_dni", "train.select_by", old=ABSENT, new=None),
    Changed("experiment/two_networks", "train.select_by", old=ABSENT, new=None),
    Added("config", "train.clip", old=None, new=None),
    Added("method/delayed", "constant", old=False, new=False),
    Added("method/delayed", "compensation", old="none", new="none"),
    Added("config", "train.accumulate", old=1, new=1),
    Added("config", "groups", old={}, new={}),
    *(
        Added(file, key, old=off, new=off)
        for file in ("method/local", "predictor/critic")
        for key, off in (("blocks", 0), ("causal", None), ("side_inputs", []))
    ),
    Added("predictor/critic", "share_readout", old=False, new=None),
    Changed("method/local", "share_readout", old=False, new=None, in_python=True),
    *(Added(f"method/{name}", "refresh", old=1, new=1) for name in ("dni", "sg_prop", "sparse", "unlocked")),
    Added("config", "injection.count_predictors", old=False, new=False),
    Added("config", "train.codec", old=None, new=None),
    Added("config", "train.shard", old=False, new=None),
    Added("executor/distributed", "replicas", old=1, new=1),
    Added("executor/distributed", "link.latency_ms", old=0.0, new=0.0),
    Added("executor/distributed", "link.megabits", old=None, new=None),
]


def latest_revision() -> int:
    return len(CHANGES)


def stored_revision(stored: Node, path: Path) -> int:
    revision = stored.get("revision", 0)  # 0.1.0 wrote none
    if revision > latest_revision():
        raise UsageError(f"{path} was written by a newer sg, whose settings this one lacks. Upgrade sg.")
    return revision


def upgraded(config: Node, revision: int) -> Node:
    """A whole config of that revision, with today's keys."""
    config = deepcopy(config)
    for index, change in _since(revision):
        for settings in _settings_from(change.file, index, config):
            change.upgrade(settings)
    return config


def with_defaults_of(revision: int, file: str, content: Node) -> Node:
    """Today's content of a built-in file, with today's keys and that revision's values."""
    content = reverted(revision, file, content)
    for index, change in _since(revision):
        if change.file == file and content.get("_target_") == _target(file, index):
            change.upgrade(content)
    return content


def reverted(revision: int, file: str, content: Node) -> Node:
    """Today's content of a built-in file, as it was at that revision."""
    content = deepcopy(content)
    for change in reversed(CHANGES[revision:]):
        if change.file == file:
            change.undo(content)
    return content


def new_names(config: Node, revision: int) -> dict[str, str]:
    """The overrides of this config that were renamed since that revision: each key then, and now."""
    names: dict[str, str] = {}
    for index, change in _since(revision):
        if isinstance(change, Renamed) and _settings_from(change.file, index, config):
            group = change.file.rpartition("/")[0]
            old, new = (f"{group}.{key}".lstrip(".") for key in (change.key, change.to))
            names[next((first for first, last in names.items() if last == old), old)] = new
    return names


def value_at(content: Node, key: str) -> Any:
    holder, name = _holder(deepcopy(content), key)
    return holder.get(name, ABSENT)


@cache
def built_in(file: str) -> Node:
    return cast(Node, OmegaConf.to_container(OmegaConf.load(BUILT_IN / f"{file}.yaml")))


def _since(revision: int) -> Iterator[tuple[int, ConfigEdit]]:
    return enumerate(CHANGES[revision:], revision)


def _target(file: str, revision: int) -> str | None:
    return reverted(revision, file, built_in(file)).get("_target_")


def _settings_from(file: str, revision: int, config: Node) -> list[Node]:
    """The parts of a config that have a file's keys. A config names its options only by their `_target_`."""
    if is_experiment(file):
        return []
    group = file.rpartition("/")[0]
    if not group:
        return [config]
    nodes = [config[group], *(config["predictor_at"].values() if group == "predictor" else ())]
    return [node for node in nodes if node.get("_target_") == _target(file, revision)]


def _holder(content: Node, key: str) -> tuple[Node, str]:
    """The mapping for a dotted key's last part, made if need be. In a defaults list, the group's item."""
    *sections, name = key.split(".")
    holder: Any = content
    for section in sections:
        holder = holder.setdefault(section, {})
    if isinstance(holder, list):
        holder = next(item for item in holder if isinstance(item, dict) and name in item)
    return holder, name


def _put(content: Node, key: str, value: Any) -> None:
    holder, name = _holder(content, key)
    if value is ABSENT:
        holder.pop(name, None)
    else:
        holder[name] = deepcopy(value)


def _move(content: Node, key: str, to: str) -> None:
    if (value := value_at(content, key)) is not ABSENT:
        _put(content, key, ABSENT)
        _put(content, to, value)
