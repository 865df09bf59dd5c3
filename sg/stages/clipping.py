"""Clipping by norm, with the arithmetic of `torch.nn.utils.clip_grad_norm_`, on gradients as values."""

from collections.abc import Sequence

import torch
from torch import Tensor


def norms(gradients: Sequence[Tensor | None]) -> list[Tensor]:
    dense = [each.coalesce().values() if each.is_sparse else each for each in gradients if each is not None]
    return list(torch._foreach_norm(dense)) if dense else []


def clip_factor(norms: Sequence[Tensor], limit: float) -> Tensor:
    return (limit / (torch.linalg.vector_norm(torch.stack(list(norms))) + 1e-6)).clamp(max=1.0)


def scaled(gradients: Sequence[Tensor | None], factor: Tensor) -> Sequence[Tensor | None]:
    """Never in place: a gradient may be a message too, or belong to several parameters."""
    present = [each for each in gradients if each is not None]
    if not present or (factor.is_cpu and factor.tolist() == 1):
        return gradients
    products = iter(torch._foreach_mul(present, factor))
    return [None if each is None else next(products) for each in gradients]


def clipped(gradients: Sequence[Tensor | None], limit: float) -> Sequence[Tensor | None]:
    found = norms(gradients)
    return scaled(gradients, clip_factor(found, limit)) if found else gradients
