"""The user's own arrays, from an .npz file."""

import math
import zipfile
from pathlib import Path
from tokenize import TokenError

import numpy as np
import torch
from einops import rearrange
from numpy.lib import format as npy
from torch import Tensor

from sg.data.base import Data
from sg.data.checks import MAX_CLASSES, require_memory
from sg.data.files import PART_NAMES, Location, existing_path, reading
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


def npz(path: Location, val_size: int | None = None) -> Data:
    """Arrays x and y, and optionally x_val, y_val, x_test and y_test. Float targets mean regression."""
    source = existing_path(path)
    inputs, targets = _sort_arrays(source, read_npz(source))
    xs = {part: _as_inputs(f"The {part} inputs in {source}", x) for part, x in inputs.items()}
    ys, num_outputs = _as_targets(source, targets)
    parts = {part: (xs[part], ys[part]) for part in xs}
    for part, samples in parts.items():
        for role, tensor, reference in zip("xy", samples, parts["train"], strict=True):
            if (tensor.shape[1:], tensor.dtype) != (reference.shape[1:], reference.dtype):
                raise UsageError(f"In {source}, {role}_{part} and {role}_train differ in shape or in type.")
    return from_tensors(
        source.stem,
        parts["train"],
        val=parts.get("val"),
        test=parts.get("test"),
        val_size=val_size,
        num_outputs=num_outputs,
    )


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
    path: Path, arrays: dict[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    found: dict[str, dict[str, np.ndarray]] = {"x": {}, "y": {}}
    for key, array in arrays.items():
        if key.lower() in ROLES:
            role, part = ROLES[key.lower()]
            if found[role].setdefault(part, array) is not array:
                raise UsageError(f"{path} holds two arrays for {role}_{part}. Keep one.")
        elif key.lower().startswith(("x_", "y_")):
            raise unknown(f"array in {path}:", key, ROLES)
    inputs, targets = found["x"], found["y"]
    if "train" not in inputs or inputs.keys() != targets.keys():
        raise UsageError(
            f"{path} must hold x and y, and may hold the pairs x_val, y_val and x_test, y_test. "
            f"It holds: {', '.join(arrays) or 'nothing'}."
        )
    for part, x in inputs.items():
        y = targets[part]
        if not (x.ndim and x.size and y.size) or x.shape[:1] != y.shape[:1]:
            raise UsageError(
                f"In {path}, x_{part} {x.shape} and y_{part} {y.shape} need one row for each sample."
            )
    return inputs, targets


def _as_floats(what: str, array: np.ndarray) -> Tensor:
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{what} must be real numbers, not {array.dtype}.")
    values = torch.from_numpy(np.ascontiguousarray(array, dtype=np.float32))
    if not values.isfinite().all():
        raise UsageError(
            f"{what} hold NaN or infinity, first in row {int((~values.isfinite()).nonzero()[0, 0])}."
        )
    return rearrange(values, "n -> n 1") if values.ndim == 1 else values


def _as_inputs(what: str, x: np.ndarray) -> Tensor:
    if x.dtype != np.uint8 or x.ndim not in (3, 4):
        return _as_floats(what, x)
    if x.ndim == 3:
        x = rearrange(x, "n h w -> n 1 h w")
    elif x.shape[3] in CHANNEL_COUNTS and x.shape[1] not in CHANNEL_COUNTS:
        x = rearrange(x, "n h w c -> n c h w")
    return torch.from_numpy(x)


def _as_targets(path: Path, targets: dict[str, np.ndarray]) -> tuple[dict[str, Tensor], int]:
    kinds = {"i" if y.dtype.kind in "biu" else y.dtype.kind for y in targets.values()}
    if len(kinds) > 1 or not kinds <= set("ifUS"):
        raise UsageError(f"The targets in {path} must be all whole numbers, all strings or all floats.")
    if kinds == {"f"}:
        ys = {part: _as_floats(f"The {part} targets in {path}", y).flatten(1) for part, y in targets.items()}
        return ys, ys["train"].shape[1]
    if any(y.size != len(y) for y in targets.values()):
        raise UsageError(f"{path} must hold one class label for each sample, or floats for regression.")
    labels = np.concatenate([y.ravel() for y in targets.values()])
    if kinds != {"i"}:
        labels = np.unique(labels, return_inverse=True)[1]
    if labels.min() < 0 or labels.max() >= MAX_CLASSES:
        raise UsageError(
            f"The class labels in {path} run from {labels.min()} to {labels.max()}, but must be from 0 to "
            f"{MAX_CLASSES - 1:,}. For regression, save them as floats."
        )
    pieces = torch.from_numpy(labels.astype(np.int64)).split([len(y) for y in targets.values()])
    return dict(zip(targets, pieces, strict=True)), int(labels.max()) + 1
