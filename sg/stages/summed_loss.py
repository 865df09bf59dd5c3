"""Follows a loss that is a sum, and so grows with the batch."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sg.losses import Loss, labelled_share, main_output
from sg.partition.probe import fresh_copy
from sg.trees import map_tensors


@dataclass(frozen=True)
class SummedLoss:
    axes: tuple[int, ...]
    """The labels' axes that are summed: the batch, the tokens, or both."""
    factor: float = 1.0

    def scale(self, labels: Tensor) -> Tensor | float:
        """The loss over its batch mean."""
        return self.factor * math.prod(labels.shape[axis] for axis in self.axes) * labelled_share(labels)


def find_sum(loss: Loss, output: Any, labels: Any, scale: float) -> SummedLoss | None:
    """`scale` is the loss over its batch mean for this output."""
    if not isinstance(labels, Tensor):
        return None
    shared = range(min(labels.ndim, 2 if main_output(output).ndim == 3 else 1))
    axes = tuple(axis for axis in shared if _doubles(loss, output, labels, axis))
    return SummedLoss(axes, scale / float(SummedLoss(axes).scale(labels))) if axes else None


@torch.no_grad()
def _doubles(loss: Loss, output: Any, labels: Tensor, axis: int) -> bool:
    def twice(tensor: Tensor) -> Tensor:
        fits = tensor.shape[: axis + 1] == labels.shape[: axis + 1]
        return torch.cat([tensor, tensor], axis) if fits else tensor

    once = loss(*fresh_copy((output, labels))).item()
    try:
        doubled = loss(*map_tensors(twice, (output, labels))).item()
    except Exception:
        return False  # a loss for one size only, whose scale cannot change
    return once != 0 and math.isclose(doubled, 2 * once, rel_tol=1e-2)
