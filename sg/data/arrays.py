"""The user's own arrays, from an .npz file."""

import math
import zipfile
from pathlib import Path
from tokenize import TokenError
from typing import Literal, get_args

import numpy as np
import torch
from einops import rearrange
from numpy.lib import format as npy
from torch import Tensor

from sg.data.array_targets import TaskChoice, as_floats, as_targets
from sg.data.augmentation import with_transforms
from sg.data.base import Data
from sg.data.checks import require_memory
from sg.data.files import PART_NAMES, Location, Patterns, existing_path, is_ignored, reading
from sg.data.in_memory import from_tensors
from sg.errors import UsageError, unknown

# The accepted names of arrays, and what each stands for.
ROLES = {"x": ("x", "train"), "y": ("y", "train")} | {
    key: (role, part)
    for part, names in PART_NAMES.items()
    for name in sorted(names)
    for role in "xy"
    for key in (f"{role}_{name}", f"{name}_{role}")
}
CHANNEL_COUNTS = (1, 3, 4)
ChannelChoice = Literal["auto", "first", "last", "by_dtype"]


def npz(
    path: Location,
    val_size: int | None = None,
    task: TaskChoice = "auto",
    channels: ChannelChoice = "auto",
    ignore: Patterns = None,
    crop: int = 0,
    flip: bool = False,
    normalize: bool = False,
) -> Data:
    """Arrays x and y, and optionally x_val, y_val, x_test and y_test."""
    for key, value, choices in (("task", task, TaskChoice), ("channels", channels, ChannelChoice)):
        if value not in get_args(choices):
            raise unknown(f"data.{key}", str(value), get_args(choices))
    source = existing_path(path)
    inputs, targets = _sort_arrays(source, read_npz(source), ignore)
    xs = {part: _as_inputs(f"The {part} inputs in {source}", x, channels) for part, x in inputs.items()}
    ys, num_outputs = as_targets(source, targets, task)
    parts = {part: (xs[part], ys[part]) for part in xs}
    for part, x in xs.items():
        if (x.shape[1:], x.dtype) != (xs["train"].shape[1:], xs["train"].dtype):
            raise UsageError(f"In {source}, x_{part} and x_train differ in shape or in type.")
    data = from_tensors(
        source.stem,
        parts["train"],
        val=parts.get("val"),
        test=parts.get("test"),
        val_size=val_size,
        num_outputs=num_outputs,
    )
    return with_transforms(data, crop, flip, normalize)


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Every array of the file. Nothing is unpickled, and sizes are checked before memory is taken."""
    arrays, size = {}, 0
    format_errors = (ValueError, RuntimeError, SyntaxError, TokenError)
    with reading(path, *format_errors), zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as file:
                is_first_version = npy.read_magic(file) == (1, 0)
                shape, _, dtype = (
                    npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
                )(file)
                if dtype.hasobject:
                    raise UsageError(f"{name} in {path} holds Python objects. Save numbers or strings.")
                size += math.prod(shape) * dtype.itemsize
                require_memory(f"By its header, {name} in {path}", size)
                file.seek(0)
                arrays[name.removesuffix(".npy")] = npy.read_array(file, allow_pickle=False)
                if file.read(1):
                    raise ValueError(f"{name} is longer than its header says")
    return arrays


def _sort_arrays(
    path: Path, arrays: dict[str, np.ndarray], ignore: Patterns
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    found: dict[str, dict[str, np.ndarray]] = {"x": {}, "y": {}}
    for key, array in arrays.items():
        if key.lower() in ROLES:
            role, part = ROLES[key.lower()]
            if found[role].setdefault(part, array) is not array:
                raise UsageError(f"{path} holds two arrays for {role}_{part}. Keep one.")
    inputs, targets = found["x"], found["y"]
    if "train" not in inputs or inputs.keys() != targets.keys():
        raise UsageError(
            f"{path} must hold x and y, and may hold the pairs x_val, y_val and x_test, y_test. "
            f"It holds: {', '.join(arrays) or 'nothing'}."
        )
    if unused := [key for key in arrays if key.lower() not in ROLES and not is_ignored(key, ignore)]:
        raise UsageError(
            f"{path} holds arrays with unknown names: {', '.join(unused)}. Name them x_val, y_val, x_test or "
            f"y_test, or leave them out with 'data.ignore=[{','.join(unused)}]'."
        )
    for part, x in inputs.items():
        y = targets[part]
        if not (x.ndim and x.size and y.size) or x.shape[:1] != y.shape[:1]:
            raise UsageError(
                f"In {path}, x_{part} {x.shape} and y_{part} {y.shape} need one row for each sample."
            )
    return inputs, targets


def _as_inputs(what: str, x: np.ndarray, channels: ChannelChoice) -> Tensor:
    if x.ndim == 4:
        if _has_channels_last(what, x, channels):
            x = rearrange(x, "n h w c -> n c h w")
    elif channels in ("first", "last"):
        raise UsageError(f"data.channels={channels} needs four axes. {what} have the shape {x.shape}.")
    elif x.ndim == 3 and x.dtype == np.uint8:
        x = rearrange(x, "n h w -> n 1 h w")
    return torch.from_numpy(x) if x.ndim == 4 and x.dtype == np.uint8 else as_floats(what, x)


def _has_channels_last(what: str, x: np.ndarray, channels: ChannelChoice) -> bool:
    _, first, middle, last = x.shape
    if channels == "by_dtype":
        return x.dtype == np.uint8 and last in CHANNEL_COUNTS and first not in CHANNEL_COUNTS
    if channels != "auto":
        return channels == "last"
    # An axis may be the channels if it has a usual number of them, or if it leaves a square image.
    may_be_first = first in CHANNEL_COUNTS or middle == last
    may_be_last = last in CHANNEL_COUNTS or first == middle
    if may_be_first == may_be_last:
        raise UsageError(
            f"{what} have the shape {x.shape}, which does not show the axis of their channels. "
            "Set data.channels=first (NCHW) or data.channels=last (NHWC)."
        )
    return may_be_last
