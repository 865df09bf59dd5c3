"""Whether an array of targets holds classes or quantities, and the tensors for either."""

from pathlib import Path
from typing import Literal

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from sg.data.checks import MAX_CLASSES
from sg.errors import UsageError

TaskChoice = Literal["auto", "classification", "regression", "by_dtype"]
FEW_VALUES = 10
LEAST_SHARE_OF_CLASSES_SEEN = 0.9


def as_floats(what: str, array: np.ndarray) -> Tensor:
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{what} must be real numbers, not {array.dtype}.")
    values = torch.from_numpy(np.ascontiguousarray(array, dtype=np.float32))
    if not values.isfinite().all():
        raise UsageError(
            f"{what} hold NaN or infinity, first in row {int((~values.isfinite()).nonzero()[0, 0])}."
        )
    return rearrange(values, "n -> n 1") if values.ndim == 1 else values


def as_targets(path: Path, targets: dict[str, np.ndarray], task: TaskChoice) -> tuple[dict[str, Tensor], int]:
    """Each part's targets, and the number of outputs that they need."""
    kinds = {"i" if y.dtype.kind in "biu" else y.dtype.kind for y in targets.values()}
    if len(kinds) > 1 or not kinds <= set("ifUS"):
        raise UsageError(f"The targets in {path} must be all whole numbers, all strings or all floats.")
    rows = {part: y.reshape(len(y), -1) for part, y in targets.items()}
    if len({y.shape[1] for y in rows.values()}) > 1:
        raise UsageError(f"The parts' targets in {path} differ in shape.")
    every = np.concatenate(list(rows.values()))
    if task == "auto" and (doubt := _doubt(every)):
        raise UsageError(
            f"The targets in {path} {doubt}, so they could be classes or quantities. "
            "Set data.task=classification or data.task=regression."
        )
    if task == "regression" or (task != "classification" and kinds == {"f"}):
        return {part: as_floats(f"The {part} targets in {path}", y) for part, y in rows.items()}, every.shape[
            1
        ]
    labels = _labels(path, every)
    pieces = torch.from_numpy(labels).split([len(y) for y in rows.values()])
    return dict(zip(rows, pieces, strict=True)), max(int(labels.max()) + 1, every.shape[1])


def _doubt(rows: np.ndarray) -> str | None:
    """What in the values speaks against the task that their type suggests."""
    if rows.dtype.kind in "USb" and rows.shape[1] == 1:
        return None
    if rows.shape[1] > 1:
        return "are one-hot rows" if _is_one_hot(rows) else None
    if not _are_whole(rows):
        return None
    values = np.unique(rows)
    low, high = int(values[0]), int(values[-1])
    found = f"{len(values):,} different whole numbers from {low:,} to {high:,}"
    are_numbered = low in (0, 1) and len(values) >= LEAST_SHARE_OF_CLASSES_SEEN * (high - low + 1)
    if rows.dtype.kind == "f":
        could_be_classes = (are_numbered or len(values) <= FEW_VALUES) and 2 * len(values) <= len(rows)
        return f"are floats, but only {found}" if could_be_classes else None
    return None if are_numbered and len(values) < len(rows) else f"are {found}"


def _labels(path: Path, rows: np.ndarray) -> np.ndarray:
    if rows.shape[1] > 1 and _is_one_hot(rows):
        return rows.argmax(1)
    if rows.shape[1] > 1:
        raise UsageError(f"{path} must hold one class label for each sample. Or set data.task=regression.")
    labels = rows.ravel()
    if labels.dtype.kind in "US":
        labels = np.unique(labels, return_inverse=True)[1]
    if not _are_whole(labels) or labels.min() < 0 or labels.max() >= MAX_CLASSES:
        raise UsageError(
            f"The class labels in {path} run from {labels.min()} to {labels.max()}, but must be whole "
            f"numbers from 0 to {MAX_CLASSES - 1:,}. Number them so, or set data.task=regression."
        )
    return labels.astype(np.int64)


def _are_whole(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or bool((np.isfinite(values) & (values == values.round())).all())


def _is_one_hot(rows: np.ndarray) -> bool:
    return rows.dtype.kind in "biuf" and bool(np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all())
