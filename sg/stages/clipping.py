"""Clipping by norm, with the arithmetic of `torch.nn.utils.clip_grad_norm_`, on gradients as values."""

from collections.abc import Sequence

import torch
from torch import Tensor


def total_norm(gradients: Sequence[Tensor | None]) -> Tensor | None:
    dense = [each.coalesce().values() if each.is_sparse else each for each in gradients if each is not None]
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(dense))) if dense else None


def clipped(gradients: Sequence[Tensor | None], limit: float, norm: Tensor | None) -> Sequence[Tensor | None]:
    """Never in place: a gradient may be a message too, or belong to several parameters."""
    present = [each for each in gradients if each is not None]
    if norm is None or not present:
        return gradients
    products = iter(torch._foreach_mul(present, (limit / (norm + 1e-6)).clamp_(max=1.0)))
    return [None if each is None else next(products) for each in gradients]
