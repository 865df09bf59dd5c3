"""How much the corrected rule trusts an SG and a late residual, from running means of inner products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sg.methods.base import Gradients

MEAN_RATE = 0.02
"""The newest batch's share of a running mean."""
LEAST_PERSISTENCE = 0.05

State = dict[str, Tensor]
"""Changed only in place and never read in Python, so that a graph can replay each function here."""


def scale_state(like: Tensor) -> State:
    return {"scale": like.new_ones(()), "products": like.new_zeros(2)}


def fit_scale(state: State, products: Tensor) -> None:
    """The factor from 0 to 1 that leaves the smallest residual. `products` are <SG, true> and <SG, SG>."""
    agreement, size = state["products"].lerp_(products, MEAN_RATE)
    state["scale"].copy_(torch.where(size > 0, agreement / size, 1).clamp(0, 1))


def persistence_state(residual: Tensor, lateness: int) -> State:
    return {
        "history": residual.new_zeros(lateness + 1, len(residual)),
        # The rows of the oldest residual and of the newest.
        "rows": torch.tensor([0, lateness], device=residual.device),
        "products": residual.new_zeros(2),
    }


def persistence(state: State, residual: Tensor) -> Tensor:
    """The share of a residual that still holds `lateness` residuals later.

    Its product with the one before it measures its size without the batch's noise, which two batches do not
    share. Its product with the one that is `lateness` older still measures how much of that has lasted.
    """
    history, rows = state["history"], state["rows"]
    lasting, size = state["products"].lerp_(history.index_select(0, rows) @ residual, MEAN_RATE)
    history.index_copy_(0, rows[:1], residual.unsqueeze(0))
    rows.add_(1).remainder_(len(history))
    return torch.where(size > 0, lasting / size, 0).clamp(LEAST_PERSISTENCE, 1)


def flattened(gradients: Gradients, parameters: Sequence[Tensor], device: torch.device) -> Tensor:
    """One real vector of at least single precision, with zeros for a parameter that has no gradient."""
    pieces = [torch.zeros(0, dtype=torch.float32, device=device)]
    for gradient, parameter in zip(gradients, parameters, strict=True):
        dense = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
        pieces.append((torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).flatten())
    return torch.cat(pieces)


def scaled(gradients: Gradients, factor: Tensor | float) -> Gradients:
    return [None if each is None else each * factor for each in gradients]


def added(first: Gradients, second: Gradients, sign: int = 1) -> Gradients:
    return [
        one if other is None else sign * other if one is None else torch.add(one, other, alpha=sign)
        for one, other in zip(first, second, strict=True)
    ]
