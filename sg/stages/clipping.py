"""Clipping by norm, with the formula of `torch.nn.utils.clip_grad_norm_`, on gradients as values."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sg.torch_internals import for_each

_EPSILON = 1e-6


def total_norm(gradients: Sequence[Tensor | None], on_gpu: bool) -> Tensor | float | None:
    """On a CPU it is a number, since Python's arithmetic costs far less than that of small tensors."""
    dense = [each.coalesce().values() if each.is_sparse else each for each in gradients if each is not None]
    if not dense:
        return None
    norms = for_each("norm", dense)
    if on_gpu:
        return torch.linalg.vector_norm(torch.stack(list(norms)))
    numbers: list[Any] = [each.tolist() for each in norms]  # unlike item, tolist keeps the GIL
    return math.hypot(*numbers)


def clipped(
    gradients: Sequence[Tensor | None], limit: float, norm: Tensor | float | None
) -> Sequence[Tensor | None]:
    """Never in place: a gradient may be a message too, or belong to several parameters."""
    present = [each for each in gradients if each is not None]
    if norm is None or not present:
        return gradients
    if isinstance(norm, Tensor):
        factor = (limit / (norm + _EPSILON)).clamp_(max=1.0)
    elif norm + _EPSILON <= limit:
        return gradients
    else:
        factor = torch.scalar_tensor(limit / (norm + _EPSILON), dtype=present[0].dtype)
    products = iter(for_each("mul", present, factor))
    return [None if each is None else next(products) for each in gradients]
