"""Reads how much one label counts in a window's loss."""

import math
from typing import Any

import torch
from torch import Tensor

from sg.errors import UsageError
from sg.injection.loss_scale import LossScale


def read_term_weight(reader: LossScale, loss: Tensor, output: Tensor | None, labels: Any) -> float | None:
    """1 for a sum, 1/n for a mean of n labels, times any factor. None if this window does not show it."""
    gradient = None
    if output is not None and output.requires_grad and loss.requires_grad:
        (gradient,) = torch.autograd.grad(loss, output, retain_graph=True, allow_unused=True)
    if output is None or gradient is None:
        raise UsageError(
            "To match the loss's scale, the edge needs the `output` that the loss was computed from, "
            "or `term_weight`."
        )
    # Read from a copy, so that the real backward pass does not read it again.
    probe = output.detach().requires_grad_()
    reading = reader.watch(probe, labels)
    probe.backward(gradient)
    scale = reading.take()
    rows = output.shape[:-1].numel() if output.ndim > 1 else output.numel()
    return abs(float(scale)) / rows if scale and math.isfinite(scale) else None
